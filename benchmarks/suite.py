"""The tables and train/test splits of the quality suite."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.model_selection import train_test_split

REPORTED_SEEDS = (0, 1, 2)
"""These seeds are for reporting only. Design decisions use `DEVELOPMENT_SEEDS`."""
DEVELOPMENT_SEEDS = (10, 11)
HELD_OUT_TABLES = ("credit_data", "lending_club", "mammography", "online_shoppers", "splice")
"""No default of the built-in network was tuned on these tables."""
MULTICLASS_TABLES = {"page_blocks": {"target": "Class", "drop": []}, "hpc_jobs": {"target": "class", "drop": []}}


@dataclass(frozen=True)
class Case:
    name: str
    seed: int
    target: str
    positive: str | None
    train: pd.DataFrame = field(compare=False)
    test: pd.DataFrame = field(compare=False)

    def split_features_and_labels(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
        """Return numeric or categorical features and integer labels, for code that does not parse files itself."""
        features = frame.drop(columns=self.target).replace(["?", " "], None)
        for name in features.select_dtypes(exclude=["number", "bool"]):
            numbers = pd.to_numeric(features[name], errors="coerce")
            features[name] = numbers if numbers.count() == features[name].count() else features[name].astype("category")
        if self.positive is None:
            return features, frame[self.target].astype(str).map(self.classes.index)
        return features, (frame[self.target].astype(str) == self.positive).astype(int)

    @property
    def classes(self) -> list[str]:
        return sorted(self.train[self.target].astype(str).unique())


def iter_cases(data_directory: Path, seeds: tuple[int, ...], tables: dict[str, Any] | None = None) -> Iterator[Case]:
    for name, metadata in (tables or json.loads((data_directory / "suite.json").read_text())["sets"]).items():
        frame = pd.read_csv(data_directory / "tables" / f"{name}.csv").drop(columns=metadata["drop"])
        for seed in seeds:
            train, test = train_test_split(frame, test_size=0.2, stratify=frame[metadata["target"]], random_state=seed)
            yield Case(
                name,
                seed,
                metadata["target"],
                metadata.get("positive"),
                _binarize_labels(train, metadata),
                _binarize_labels(test, metadata),
            )


def _binarize_labels(frame: pd.DataFrame, metadata: dict[str, Any]) -> pd.DataFrame:
    """Merge the other classes into `rest` if `metadata` names a positive class of a multiclass table."""
    labels = frame[metadata["target"]]
    if "positive" not in metadata or labels.nunique() == 2:
        return frame
    return frame.assign(**{metadata["target"]: labels.where(labels == metadata["positive"], "rest")})
