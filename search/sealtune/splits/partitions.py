"""Select the rows of the test, preserving earlier assignments where possible, and those of each fold.

`held_out` masks the rows that are already in the test partition, and `unsealable` those that were trained on or scored.
With `fill`, `TEST_FRACTION` applies to the whole table instead of only to the unassigned rows.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sealtune.splits.hashing import mix_bits
from sealtune_objectives.inference.network import Array
from sealtune_objectives.problem import Fold

TEST_FRACTION = 0.2
_HOLDOUT_PARTS = 5


@dataclass(frozen=True)
class StratifiedClusters:
    """Clusters are sets of mutually dependent rows, which stay in one partition and one fold."""

    clusters: Array
    labels: Array
    strata: Array
    sort_keys: Array

    def select_test_rows(self, held_out: Array, unsealable: Array, fill: bool, are_groups: bool) -> Array:
        has_held_out = np.isin(self.clusters, self.clusters[held_out])
        has_unsealable = np.isin(self.clusters, self.clusters[unsealable])
        is_test = has_held_out & ~has_unsealable
        undecided = ~has_held_out & ~has_unsealable
        if are_groups:  # reassign groups that an earlier split of another kind divided
            undecided |= has_held_out & has_unsealable
        else:  # rows that became duplicates only because a column was dropped keep their partitions
            is_test |= held_out
        if undecided.any():
            fraction = (TEST_FRACTION * len(is_test) - is_test.sum()) / undecided.sum() if fill else TEST_FRACTION
            is_test[undecided] = self.assign_quantiles(undecided) < fraction
        return is_test

    def assign_quantiles(self, rows: Array | slice = slice(None)) -> Array:
        """Return a quantile in [0, 1) for each of `rows`, equal within a cluster and uniform in each class and stratum.

        The order follows `sort_keys`. A cluster belongs to its rarest class, and is weighted by its rows of that class.
        """
        labels, clusters = self.labels[rows], pd.factorize(self.clusters[rows])[0]
        rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))[labels]
        frame = pd.DataFrame({"rarity": rarity, "stratum": self.strata[rows], "key": self.sort_keys[rows]})
        by_cluster = frame.groupby(clusters).agg({"rarity": "min", "stratum": "max", "key": "sum"})
        rarest, strata, keys = (by_cluster[name].to_numpy() for name in frame)
        sizes = np.bincount(clusters, rarity == rarest[clusters])
        cells = pd.factorize(strata.astype(np.uint64) + mix_bits(rarest))[0]
        order = np.argsort(keys)
        rows_before = pd.Series(sizes[order], order).groupby(cells[order]).cumsum().sort_index().to_numpy() - sizes
        # With one or two clusters in a cell, no midpoint would fall below 0.2, so use a pseudorandom offset.
        offset = np.where(np.bincount(cells)[cells] > 2, 0.5, (mix_bits(keys) >> np.uint64(11)) / 2.0**53)
        return np.asarray(((rows_before + offset * sizes) / np.bincount(cells, sizes)[cells])[clusters])


def select_latest_rows(times: Array, held_out: Array, unsealable: Array, spent: Array, keep_cutoff: bool) -> Array:
    """Return a mask of the latest rows. `spent` rows do not count toward `TEST_FRACTION`, and ties stay together."""
    last_unsealable = times[unsealable].max(initial=-np.inf)
    first_held_out = times[held_out].min(initial=np.inf)
    if keep_cutoff and last_unsealable < first_held_out < np.inf:
        return np.asarray(times >= first_held_out)
    distinct_times, rows_before = np.unique(np.sort(times[~spent]), return_index=True)
    size_errors = np.abs((~spent).sum() - rows_before - TEST_FRACTION * len(times))
    cutoff = distinct_times[size_errors.argmin()] if len(distinct_times) else np.inf
    unused = times[times > last_unsealable]
    if unused.size and first_held_out > last_unsealable:
        cutoff = max(cutoff, unused.min())
    return np.asarray(times >= cutoff)


def build_stratified_folds(clusters: Array, labels: Array, strata: Array, n_folds: int, seed: int) -> list[Fold]:
    """Return stratified folds that keep clusters intact, or five candidate 20% holdouts if `n_folds` is 1."""
    part_count = n_folds if n_folds > 1 else _HOLDOUT_PARTS
    sort_keys = mix_bits(mix_bits(np.arange(len(labels))) ^ mix_bits(np.array([seed])))
    parts = (StratifiedClusters(clusters, labels, strata, sort_keys).assign_quantiles() * part_count).astype(int)
    folds = [Fold(np.flatnonzero(parts != part), np.flatnonzero(parts == part)) for part in range(part_count)]
    if n_folds == 1:  # with few groups, some holdouts lack a class
        folds.sort(key=lambda fold: -len(np.unique(labels[fold.validation])))
    return folds


def build_forward_folds(times: Array, n_folds: int) -> list[Fold]:
    """Return forward-chaining folds, latest first. Each validates on a time block and trains on the earlier ones."""
    blocks = assign_time_blocks(times, n_folds + 1 if n_folds > 1 else _HOLDOUT_PARTS)
    latest = np.unique(blocks)[::-1][:n_folds]  # with few distinct times, some blocks are empty
    return [Fold(np.flatnonzero(blocks < block), np.flatnonzero(blocks == block)) for block in latest]


def assign_time_blocks(times: Array, n_blocks: int) -> Array:
    """Return each row's index among consecutive blocks of about equal size. Equal times share a block."""
    return np.asarray(np.searchsorted(np.sort(times), times) * n_blocks // len(times))
