"""Measure which table transforms the guard detects, and its false match rate. Nothing is trained."""

import itertools
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif

from harness import print_heading, print_row, run_parts
from sealtune import RefusedError
from sealtune.data.table import Origin, Table, load_table
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import History, build_index_entry, load_history, match_rows
from sealtune.guard.ledger import Ledger
from sealtune.guard.ranks import compute_ranks
from sealtune.guard.records import Partition, SplitRecord
from sealtune.guard.sealing import allocate_partitions, seal_table
from sealtune.settings import Settings
from sealtune.splits.splitter import Splitter
from sealtune.storage.claims import Claim

Transform = Callable[[pd.DataFrame], pd.DataFrame]
TARGET = "target"


def encode_one_hot(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.get_dummies(frame, dtype=float)


def encode_ordinal(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(**{name: pd.factorize(frame[name])[0] for name in frame.select_dtypes("str")})


def standardize_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    numbers = frame.select_dtypes("number")
    return frame.assign(**(numbers - numbers.mean()) / numbers.std().replace(0, 1))


def impute_means(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.fillna(frame.select_dtypes("number").mean())


def preprocess_fully(frame: pd.DataFrame) -> pd.DataFrame:
    return standardize_numbers(encode_one_hot(impute_means(frame))).round(2)


def project_pca(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(PCA(4, random_state=0).fit_transform(preprocess_fully(frame)), frame.index).add_prefix("pc")


def embed_features(frame: pd.DataFrame) -> pd.DataFrame:
    inputs = preprocess_fully(frame).astype(float)
    weights = np.random.default_rng(0).normal(size=(inputs.shape[1], 16)) / np.sqrt(inputs.shape[1])
    return np.tanh(inputs @ weights).add_prefix("e")


def shuffle_rows(frame: pd.DataFrame, fraction: float = 1.0) -> pd.DataFrame:
    return frame.sample(frac=fraction, random_state=1)


def drop_random_rows(frame: pd.DataFrame) -> pd.DataFrame:
    return shuffle_rows(frame, 0.9).sort_index()


def number_columns(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis([f"x{index}" for index in range(frame.shape[1])], axis=1)


def select_best_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the five features with the highest ANOVA F-value."""
    features = frame.drop(columns=TARGET)
    features = features.loc[:, features.nunique() > 1]
    scores = f_classif(impute_means(encode_ordinal(features)), frame[TARGET])[0]
    return features.iloc[:, np.sort(np.argsort(-scores)[:5])]


TRANSFORMS: dict[str, Transform] = {
    "One-hot encoded": encode_one_hot,
    "Label encoded": encode_ordinal,
    "Standardized": standardize_numbers,
    "Imputed and rounded to whole numbers": lambda frame: impute_means(frame).round(),
    "All: imputed, one-hot, standardized, rounded to 2 decimals": preprocess_fully,
    "All, first row removed": lambda frame: preprocess_fully(frame[1:]),
    "All, a tenth of the rows removed": lambda frame: preprocess_fully(drop_random_rows(frame)),
    "All, a tenth removed, shuffled": lambda frame: preprocess_fully(shuffle_rows(frame, 0.9)),
    "Label encoded, standardized, rounded to 1 decimal, a tenth removed": lambda frame: standardize_numbers(
        encode_ordinal(drop_random_rows(frame))
    ).round(1),
    "Label encoded, standardized, 30% removed, shuffled": lambda frame: standardize_numbers(
        encode_ordinal(shuffle_rows(frame, 0.7))
    ),
    "Four principal components": project_pca,
    "A random embedding in 16 dimensions": embed_features,
    "Text columns removed, shuffled": lambda frame: shuffle_rows(
        frame.select_dtypes("number") if frame.select_dtypes("number").shape[1] else frame
    ),
}
BEST_COLUMN_TRANSFORMS: dict[str, Transform] = {
    "Five best columns, shuffled": shuffle_rows,
    "Five best, standardized, a tenth removed, shuffled": lambda frame: standardize_numbers(shuffle_rows(frame, 0.9)),
    "Five best, standardized, renamed, shuffled": lambda frame: number_columns(
        standardize_numbers(shuffle_rows(frame))
    ),
    "Five best, standardized, renamed, a tenth removed, shuffled": lambda frame: number_columns(
        standardize_numbers(shuffle_rows(frame, 0.9))
    ),
}


def iter_suite_tables(data_directory: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    for name, metadata in json.loads((data_directory / "suite.json").read_text())["sets"].items():
        frame = pd.read_csv(data_directory / "tables" / f"{name}.csv", na_values=[" "]).drop(columns=metadata["drop"])
        labels = frame.pop(metadata["target"]).astype(str) == metadata["positive"]
        yield name, frame.assign(**{TARGET: labels})


def load_frame(frame: pd.DataFrame) -> tuple[Table, Settings]:
    return load_table({Origin.MAIN: frame}, Settings(target=TARGET))


def compute_fingerprint(frame: pd.DataFrame) -> TableFingerprint:
    table, settings = load_frame(frame)
    return TableFingerprint(Splitter(table, settings))


def seal_and_spend(frame: pd.DataFrame, ledger: Ledger) -> str:
    study = ledger.directory / "study"
    with seal_table(*load_frame(frame), ledger, study) as seal:
        pass
    shutil.rmtree(study)
    spend_split(seal.split_name, ledger)
    return seal.split_name


def spend_split(name: str, ledger: Ledger) -> None:
    metadata = {"table_digest": "", "model_digest": "", "study": "", "study_id": "", "trial": 0, "user": ""}
    claim = {"id": uuid.uuid4().hex, "split": name, "ledger": ledger.id, "time": datetime.now(UTC)}
    ledger.write_claim(Claim.model_validate(claim | metadata))


def is_test_available(table: Table, settings: Settings, history: History, fresh_test: bool) -> bool:
    splitter = Splitter(table, settings.model_copy(update={"fresh_test": fresh_test}))
    try:
        return allocate_partitions(splitter, history)[0].spent_by is None
    except RefusedError:
        return False


def compute_matched_fraction(record: SplitRecord, table: TableFingerprint) -> float:
    """Compare `record` in full, without the index's filters."""
    return float(np.mean(match_rows(record, table, np.full(len(table), -1)) >= 0))


def build_record(frame: pd.DataFrame) -> SplitRecord:
    table = compute_fingerprint(frame)
    partitions = np.full(len(table), Partition.DEVELOPMENT, np.uint8)
    return table.build_record(table.compute_row_ids(), partitions, compute_ranks(table))


def benchmark_changes(data_directory: Path) -> None:
    results = []
    for name, frame in iter_suite_tables(data_directory):
        with tempfile.TemporaryDirectory() as directory:
            ledger = Ledger(Path(directory))
            partitions = ledger.read_split(seal_and_spend(frame, ledger)).sides
            for change, transform in (TRANSFORMS | BEST_COLUMN_TRANSFORMS).items():
                features = frame.drop(columns=TARGET) if change in TRANSFORMS else select_best_columns(frame)
                transformed = transform(features).join(frame[TARGET])
                loaded = load_frame(transformed)
                history = load_history(TableFingerprint(Splitter(*loaded)), ledger)
                is_refused = not any(is_test_available(*loaded, history, fresh_test) for fresh_test in (False, True))
                actual = history.partitions
                results.append(
                    (
                        change,
                        name,
                        is_refused,
                        np.mean(actual != Partition.NEW),
                        np.mean(actual == partitions[transformed.index]),
                    )
                )
    table = pd.DataFrame(results, columns=["change", "table", "refused", "known", "same_partition"])
    print_heading("Change", "Refused", "Rows matched, worst table", "Same partition, median", "Same partition, worst")
    for change, rows in table.groupby("change", sort=False):
        missed = "".join(f", not {name}" for name in rows.table[~rows.refused])
        fractions = (rows.known.min(), rows.same_partition.median(), rows.same_partition.min())
        print_row(
            change, f"{rows.refused.sum()} of {len(rows)}{missed}", *(f"{fraction:.1%}" for fraction in fractions)
        )


def benchmark_pairs(data_directory: Path) -> None:
    random = np.random.default_rng(0)
    records: dict[tuple[str, int], SplitRecord] = {}
    draws: dict[tuple[str, int], list[TableFingerprint]] = {}
    for (name, frame), draw in itertools.product(iter_suite_tables(data_directory), range(10)):
        # Disjoint samples, in the file's order, of 20% to 50% of the table each.
        rows = np.split(random.permutation(len(frame)), (len(frame) * random.uniform(0.2, 0.5, 2).cumsum()).astype(int))
        old, new = (frame.iloc[np.sort(part)] for part in rows[:2])
        records[name, draw] = build_record(old)
        features = new.drop(columns=TARGET)
        forms = (
            features,
            standardize_numbers(encode_ordinal(features)),
            preprocess_fully(features),
            project_pca(features),
            select_best_columns(new),
            number_columns(standardize_numbers(select_best_columns(new))),
        )
        draws[name, draw] = [compute_fingerprint(form.join(new[TARGET])) for form in forms]
    same_source = [(records[key], table) for key in records for table in draws[key]]
    others = [(old, new) for old in records for new in records if old[0] != new[0]]
    chosen = random.choice(len(others), 400, replace=False)
    unrelated = [(records[others[i][0]], draws[others[i][1]][i % len(forms)]) for i in chosen]
    print_heading("Pairs", "Number", "With any false match")
    for kind, actual in (("Other rows of the same table", same_source), ("Different tables", unrelated)):
        false_matches = sum(compute_matched_fraction(record, table) > 0 for record, table in actual)
        print_row(kind, len(actual), false_matches)


def generate_table(seed: int, n_rows: int, prefix: str) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n_rows, 8)).round(3)).assign(
        count=random.poisson(3, n_rows), plan=random.choice(list("abcd"), n_rows)
    )
    return frame.add_prefix(prefix).assign(**{TARGET: frame[0] + random.logistic(size=n_rows) > 2})


def benchmark_index(_: Path) -> None:
    """Measure the CPU time of sealing against 1,000 splits: five of each of 200 tables of 2,000 to 4,000 rows."""
    with tempfile.TemporaryDirectory() as directory:
        full = Ledger(Path(directory, "full"))
        for seed in range(200):
            record = build_record(generate_table(seed, 2000 + 10 * seed, "x"))
            entry = build_index_entry(record)
            for _copy in range(5):
                spend_split(full.add_split(record, entry, "", Path(directory, "study")), full)
        print_heading("New table", "Rows", "Empty ledger", "1,000 splits", "Added")
        for seed, (prefix, n_rows) in enumerate(itertools.product("zx", (3000, 30_000)), start=1000):
            seconds = []
            # Use a copy of the ledger, so that no index entry is cached.
            copy = Ledger(shutil.copytree(full.directory, Path(directory, str(seed)), copy_function=os.link))
            for ledger in (Ledger(Path(directory, f"empty {seed}")), copy):
                frame = generate_table(seed, n_rows, prefix)
                started = time.process_time()
                seal_and_spend(frame, ledger)
                seconds.append(time.process_time() - started)
            cells = (f"{value:.2f} s" for value in (*seconds, seconds[1] - seconds[0]))
            print_row("Same source" if prefix == "x" else "Same source, other names", f"{n_rows:,}", *cells)


if __name__ == "__main__":
    run_parts(__doc__, {"changes": benchmark_changes, "pairs": benchmark_pairs, "index": benchmark_index})
