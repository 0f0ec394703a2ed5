"""Runs a `Model`: raw rows in, predictions out."""

from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .collation import Collator
from .members import load_member
from .model import CODE_DIRECTORY, DecisionRule, Model
from .network import Array, softmax
from .preprocessors import iter_member_inputs, iter_typed_chunks
from .schema import Label


class Predictor:
    """A model with its members loaded."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.map_chunks: Callable[..., Iterable[Array]] = map
        """Applies a function to the chunks of the rows, in order."""
        self._logit_functions = [load_member(member.kind, member.parameters) for member in model.members]
        self._collator = model.collate_fn and Collator(model.schema.inputs, model.collate_fn)

    @classmethod
    def from_directory(cls, directory: Path) -> "Predictor":
        return cls(Model.from_files(read_files(directory)))

    def predict(self, rows: Any) -> pd.DataFrame:
        """Return a `prediction` column with the user's labels, and a `probability_<label>` column for each class."""
        model = self.model
        predictions = build_prediction_frame(self.predict_logits(rows), model.decision_rule, model.schema.classes)
        return predictions.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else predictions

    def predict_logits(self, rows: Any) -> Array:
        """Return the weighted mean of the members' logits, `[row, class]`."""
        schema = self.model.schema
        chunks = [np.zeros((0, len(schema.classes)), np.float32)]
        if self._collator:
            chunks += self._collator.compute_logits(self._compute_mean_logits, rows)
        else:
            chunks += self.map_chunks(self._compute_mean_logits, iter_typed_chunks(schema, rows))
        logits = np.concatenate(chunks, dtype=np.float32)
        if len(invalid_rows := np.flatnonzero(~np.isfinite(logits).all(axis=1))):
            raise ValueError(f"The model's logits for row {invalid_rows[0]} are not finite. Check it for NaN values.")
        return logits

    def _compute_mean_logits(self, chunk: Any) -> Array:
        logits: list[Array] = []
        preprocessors = (member.preprocessor for member in self.model.members)
        for _, group in groupby(preprocessors, key=lambda preprocessor: id(preprocessor.config)):
            for inputs in iter_member_inputs(self.model.schema, list(group), chunk):
                logits.append(self._logit_functions[len(logits)](inputs))
        weights = np.array([member.weight for member in self.model.members], np.float32)
        return np.asarray(np.average(logits, axis=0, weights=weights))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # the loaded members are closures, which cannot be pickled


def read_files(directory: Path) -> dict[str, bytes]:
    paths = [*directory.iterdir(), *directory.glob(f"{CODE_DIRECTORY}/*.py")]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def build_prediction_frame(logits: Array, decision_rule: DecisionRule, classes: list[Label]) -> pd.DataFrame:
    labels = pd.Series([label["value"] for label in classes])
    columns = {"prediction": labels.array.take(decision_rule.predict_classes(logits))}
    for label, probabilities in zip(classes, softmax(logits).T, strict=True):
        columns[f"probability_{label['text']}"] = probabilities
    return pd.DataFrame(columns)
