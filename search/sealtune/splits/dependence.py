"""Detect when a random split would leak: groups of correlated rows, or rows that are correlated in some order.

A large leak is measured, whatever the columns are called. A smaller one needs further evidence: the layout of a
panel, or an id-like or time-like column.
"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sealtune.data.columns import get_column_kind
from sealtune.data.roles import RoleOptions, has_id_name
from sealtune.errors import InputError
from sealtune.splits.hashing import hash_values, number_occurrences
from sealtune_objectives.inference.network import Array

_SUBJECT_NAME = re.compile(
    r"(?i)(customer|client|user|patient|subject|person|participant|speaker|member|account|household|device|session)"
    r"[ _-]?(no|nr|num|number|code|name|ref)?$"
)
_TIME_NAME = re.compile(r"(?i)(^|[^a-z])(t|ts|time|timestamp|date|datetime|day|week|month|period|step|epoch)$")
_MAX_PAIRED_ROWS, _MAX_NEIGHBOR_ROWS = 20_000, 2000
_MAX_COLUMNS, _MAX_MEASURED_KEYS = 64, 2
_MIN_KEY_VALUES, _MIN_UNNAMED_SUBJECTS = 10, 50
_MIN_EXPECTED_DISAGREEMENTS, _MIN_Z_SCORE = 20, 5
_MIN_LEAK, _MIN_LEAK_Z_SCORE = 0.5, 4
# Thresholds on the similarity of paired rows, which is 0 for independent rows and 1 for identical rows.
_WEAK_SIMILARITY, _STRONG_SIMILARITY, _CONSTANT_SIMILARITY = 0.1, 0.3, 0.98


@dataclass(frozen=True)
class DependenceCheck:
    """Deduplicated rows. Both frames have a `RangeIndex`."""

    features: pd.DataFrame
    labels: Array
    keys: pd.DataFrame
    """The columns and index levels that may identify a group or a time."""
    options: RoleOptions
    unnamed_levels: tuple[str, ...] = ()
    """The `keys` that come from unnamed index levels. Their names are no evidence, and no setting accepts them."""

    def raise_if_dependent(self, is_tensor_input: bool) -> None:
        """Raise `InputError`, naming the cause and the remedy, if a random split would leak."""
        group = self._find_group_column()
        time = self._find_time_column(named_only=group is not None)
        if group and not time and (_TIME_NAME.search(group) or group.lower() == "year"):
            group, time = None, group
        causes = []
        remedies = {"time": "`time` to test on later rows", "group": "`group` to keep related rows together"}
        if group:
            repeats = self.keys[group].count() / self.keys[group].nunique()
            causes.append(f"rows with equal {group!r} are correlated ({repeats:.1f} rows per value)")
            remedies = {"group": f"`group={group!r}` to test on unseen groups", "time": remedies["time"]}
        if time:
            causes.append(f"rows that are adjacent in {time!r} have correlated labels")
            remedies["time"] = f"`time={time!r}` to test on later rows"
        if not causes and not self._leaks_in_order(np.arange(len(self.labels))):
            return
        cause = "; ".join(causes) or "consecutive rows have similar features and labels, unlike rows further apart"
        hint = ""
        if {group, time} & set(self.unnamed_levels):
            hint = " Call `reset_index()` first, to make the unnamed index a column."
        elif is_tensor_input and not causes:
            hint = " To provide such a column, pass (inputs, labels, frame)."
        raise InputError(
            f"A random split would leak data: {cause}. Nothing was sealed. Set {', '.join(remedies.values())}, or "
            f"`random_split=True` to allow such rows in different partitions.{hint}"
        )

    def _find_group_column(self) -> str | None:
        """Return a column, such as a customer id, in which rows with equal values are correlated."""
        names = [name for name in self.keys if get_column_kind(self.keys[name]) != "date"]
        named = [name for name in names if name == self.options.id or has_id_name(name) or _SUBJECT_NAME.search(name)]
        named = [name for name in named if name not in (*self.options.category, *self.unnamed_levels)]
        candidate_columns = []
        for name in named + [name for name in _take_ends(names) if name not in named]:
            if name not in named and not _is_discrete(self.keys[name]):
                continue
            rows, groups = _sample_groups(self.keys[name])
            is_pair = groups[:-1] == groups[1:]
            first, second = rows[:-1][is_pair], rows[1:][is_pair]
            group_count = len(np.unique(groups[1:][is_pair]))
            if group_count < _MIN_KEY_VALUES or is_pair.mean() <= 0.1:
                continue
            similarity = self._compare_labels(first, second)
            if name not in named and similarity <= _WEAK_SIMILARITY:
                continue
            paired = self._take_pairs(name, first, second)
            others = pd.Series({other: _compute_similarity(paired[other]) for other in paired}, dtype=float)
            are_rows_similar = (others > _STRONG_SIMILARITY).any()
            if name in named and (similarity > _WEAK_SIMILARITY or are_rows_similar):
                return str(name)
            # A subject has attributes that are constant within it. A category may have one too: its other encoding.
            attributes = list(others.index[others > _CONSTANT_SIMILARITY])
            is_subject = len(attributes) >= 2 and group_count >= _MIN_UNNAMED_SUBJECTS
            if is_subject and name not in self.options.category and _has_codes(self.keys[name]):
                return str(name)
            is_panel = are_rows_similar and any(_is_period(paired[other]) for other in paired)
            ignored = [name, *attributes] if len(attributes) <= 2 else [name]
            candidate_columns.append((is_panel, similarity, name, ignored, rows, groups))
        candidate_columns.sort(key=lambda candidate: candidate[:2], reverse=True)
        for is_panel, _, name, ignored, rows, groups in candidate_columns[:_MAX_MEASURED_KEYS]:
            rows_per_group = max(_MAX_NEIGHBOR_ROWS // (groups.max() + 1), 20)
            sample = np.flatnonzero(number_occurrences(groups) < rows_per_group)[:_MAX_NEIGHBOR_ROWS]
            features = self.features.iloc[rows[sample]].drop(columns=ignored, errors="ignore")
            if is_panel or _measure_leak(features, self.labels[rows[sample]], groups[sample]) >= _MIN_LEAK:
                return str(name)
        return None

    def _find_time_column(self, named_only: bool) -> str | None:
        """Return a column of dates or numbers in whose order the rows are autocorrelated."""
        kinds = {name: get_column_kind(self.keys[name]) for name in self.keys}
        names = [name for name in kinds if kinds[name] != "category"]
        named = [name for name in names if kinds[name] == "date" or _TIME_NAME.search(name)]
        candidate_columns = []
        for name in named + [name for name in _take_ends(names) if name not in named and not named_only]:
            column = self.keys[name]
            if name not in named:
                column = column.iloc[_sample_blocks(np.arange(len(column)), _MAX_PAIRED_ROWS)]
            times = column.dropna().rank(method="dense").astype(float)
            if times.nunique() < _MIN_KEY_VALUES:
                continue
            rows = _sort_with_random_ties(times.index.to_numpy(), times.to_numpy(float))
            stride = len(rows) // _MAX_PAIRED_ROWS + 1
            first, second = rows[:-1:stride], rows[1::stride]
            if (similarity := self._compare_labels(first, second)) <= _STRONG_SIMILARITY:
                continue
            # Require further evidence of a series, because the column may just be predictive, like a date of birth.
            steps = np.diff(times)
            if name in named and max((steps >= 0).mean(), (steps <= 0).mean()) > 0.9:
                return str(name)
            others = self._take_pairs(name, first, second).items() if kinds[name] == "date" else ()
            if any(_compute_similarity(cells) > _STRONG_SIMILARITY for _, cells in others):
                return str(name)
            candidate_columns.append((similarity, name, rows))
        candidate_columns.sort(key=lambda candidate: -candidate[0])
        return next(
            (name for _, name, rows in candidate_columns[:_MAX_MEASURED_KEYS] if self._leaks_in_order(rows)), None
        )

    def _leaks_in_order(self, ordered_rows: Array) -> bool:
        """Return whether nearest neighbors owe their labels to being close in `ordered_rows`."""
        rows = _sample_blocks(ordered_rows, _MAX_NEIGHBOR_ROWS)
        if self.features.empty or self._compare_labels(rows[:-1], rows[1:]) <= _WEAK_SIMILARITY:
            return False
        features, labels = self.features.iloc[rows], self.labels[rows]
        # Ignore sort keys, including those sorted within each class: they make consecutive rows similar in any table.
        ordinals = [pd.factorize(cells, sort=get_column_kind(cells) != "category")[0] for _, cells in features.items()]
        steps = np.diff(np.column_stack(ordinals), axis=0)
        reversals = np.minimum((steps < 0).sum(axis=0), (steps > 0).sum(axis=0))
        features = features.loc[:, reversals > len(np.unique(labels))]
        radius = np.clip((len(labels) - np.bincount(labels).max()) // 10, 3, 50)
        return _measure_leak(features, labels, np.arange(len(rows)), radius) >= _MIN_LEAK

    def _compare_labels(self, first: Array, second: Array) -> float:
        return _compute_similarity(pd.Series(self.labels[np.concatenate([first, second])], dtype="category"))

    def _take_pairs(self, name: str, first: Array, second: Array) -> pd.DataFrame:
        """Return the columns other than `name` for the `first` rows, followed by the `second` rows."""
        paired = np.concatenate([first, second])
        columns = dict(limit_columns(self.keys).items()) | dict(self.features.items())
        return pd.DataFrame({other: columns[other].array[paired] for other in columns if other != name})


def _measure_leak(features: pd.DataFrame, labels: Array, keys: Array, radius: int = 0) -> float:
    """Return the drop in Cohen's kappa when no row may use a neighbor whose key is within `radius` of its own.

    Kappa compares each row's label with its nearest neighbor's. The reference excludes neighbors by `keys` permuted
    within each class, so keys that only follow the label cause no drop. A drop that fails McNemar's test counts as 0.
    `features` must have fewer than 128 columns, and `keys` must fit in 16 bits.
    """
    if features.empty or len(np.unique(labels)) < 2:
        return 0.0
    distances = _compute_distances(features)
    permuted_keys = np.empty_like(keys)
    permuted_keys[np.argsort(labels)] = keys[np.lexsort((np.random.default_rng(0).random(len(keys)), labels))]
    kappas, agreements = [], []
    for row_keys in (permuted_keys.astype(np.int16), keys.astype(np.int16)):
        is_excluded = np.abs(row_keys[:, None] - row_keys) <= radius
        predicted = labels[np.where(is_excluded, np.inf, distances).argmin(axis=1)]
        agreements.append(predicted == labels)
        kappas.append(compute_kappa(labels, predicted))
    changes = agreements[0].astype(int) - agreements[1]
    return float(kappas[0] - kappas[1]) if changes.sum() > _MIN_LEAK_Z_SCORE * np.linalg.norm(changes) else 0.0


def compute_kappa(first: Array, second: Array) -> float:
    """Return Cohen's kappa, or NaN if all labels are of one class."""
    chance = float(np.bincount(first, minlength=int(second.max()) + 1)[second].mean()) / len(first)
    return (float(np.mean(first == second)) - chance) / (1 - chance) if chance < 1 else np.nan


def _compute_distances(features: pd.DataFrame) -> Array:
    """Return squared distances `[row, row]` on standardized ranks, plus 2 for each category that differs."""
    categories = [name for name in features if get_column_kind(features[name]) == "category"]
    ranks = features.drop(columns=categories).rank(na_option="top").to_numpy(np.float32)
    ranks = (ranks - ranks.mean(axis=0)) / np.maximum(ranks.std(axis=0), 1)
    mismatches = np.zeros((len(features), len(features)), np.uint8)
    for name in categories:
        codes = pd.factorize(features[name])[0].astype(np.int16)
        mismatches += codes[:, None] != codes
    # The jitter breaks ties independently of the row order. A row's own norm is omitted, as it cannot change argmin.
    norms = np.square(ranks).sum(axis=1) + 1e-3 * np.random.default_rng(0).random(len(ranks), np.float32)
    distances = ranks @ (-2 * ranks.T)
    distances += norms
    distances += 2 * mismatches
    return np.asarray(distances)


def limit_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return at most `_MAX_COLUMNS` evenly spaced columns of `frame`."""
    return frame.iloc[:, np.linspace(0, frame.shape[1] - 1, min(frame.shape[1], _MAX_COLUMNS)).round().astype(int)]


def _take_ends(names: list[str]) -> list[str]:
    """Return at most `_MAX_COLUMNS` names from both ends, where a wide table keeps its keys."""
    return names[: _MAX_COLUMNS // 2] + names[_MAX_COLUMNS // 2 :][-_MAX_COLUMNS // 2 :]


def _is_discrete(column: pd.Series) -> bool:
    sample = column.iloc[:: len(column) // 1000 + 1].dropna()
    return get_column_kind(column) == "category" or bool((sample.astype(float) % 1 == 0).all())


def _is_period(cells: pd.Series) -> bool:
    """Return whether the halves of `cells` almost never agree although chance predicts it, like a country's years."""
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    counts = np.bincount(codes)
    expected_matches = (counts * (counts - 1)).sum() / len(codes) / 2
    return bool(np.equal(*codes.reshape(2, -1)).sum() <= 0.05 * (expected_matches - _MIN_KEY_VALUES))


def _has_codes(column: pd.Series) -> bool:
    return bool(column.iloc[:1000].dropna().astype("str").str.fullmatch(r"\S*[\d@]\S*").all())


def _sample_groups(column: pd.Series) -> tuple[Array, Array]:
    """Return the rows of a random sample of the values of `column`, sorted by value, and their group numbers."""
    hashes = hash_values(column)
    is_sampled = hashes % np.uint64(len(column) // _MAX_PAIRED_ROWS + 1) == 0
    rows = np.flatnonzero(is_sampled & column.notna().to_numpy())
    rows = _sort_with_random_ties(rows, hashes[rows])
    return rows, pd.factorize(hashes[rows])[0]


def _sample_blocks(rows: Array, max_rows: int) -> Array:
    """Return at most `max_rows` of `rows`, in five contiguous blocks."""
    return np.concatenate([block[: max_rows // 5] for block in np.array_split(rows, 5)])


def _sort_with_random_ties(rows: Array, keys: Array) -> Array:
    shuffled = np.random.default_rng(0).permutation(len(rows))
    return np.asarray(rows[shuffled[np.argsort(keys[shuffled], kind="stable")]])


def _compute_similarity(cells: pd.Series) -> float:
    """Return the rank correlation, or kappa for categories, between the halves of `cells`, or 0 if not significant."""
    pair_count = len(cells) // 2
    if get_column_kind(cells) == "category":
        codes = pd.factorize(cells)[0] + 1
        expected_disagreement = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
        if expected_disagreement * pair_count < _MIN_EXPECTED_DISAGREEMENTS:
            return 0.0
        disagreement = np.mean(codes[:pair_count] != codes[pair_count:])
    else:
        ranks = cells.rank(na_option="top").to_numpy(float)
        disagreement = np.mean((ranks[:pair_count] - ranks[pair_count:]) ** 2)
        expected_disagreement = 2 * ranks.var()
    similarity = float(1 - disagreement / expected_disagreement) if expected_disagreement else 0.0
    return similarity if similarity * np.sqrt(pair_count) > _MIN_Z_SCORE else 0.0
