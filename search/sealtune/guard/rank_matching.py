"""Match a table's rows (`new`) to a record's (`old`) in rank space: by equal points, or by nearest neighbors."""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy

from sealtune.guard.fingerprint import compute_entropy
from sealtune.guard.matching import RowMatching, compute_sample_bound, find_rare_keys, is_significant, match_equal_keys
from sealtune.guard.ranks import RankReader, compute_row_weights, compute_signatures
from sealtune.splits.hashing import combine_hashes
from sealtune_objectives.inference.network import Array

_MAX_PROBES = 600
_MAX_ROUNDS = 5
_MIN_SHARED_FRACTION = 0.9
_COARSE_BIN_WIDTH = 32
_MAX_UNMATCHED_FRACTION = 0.2
_MAX_ISOLATED_END_ROWS = 5
_MIN_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS = 5, 5000
_CLASS_DISTANCE = 1e4


def match_by_ranks(matching: RowMatching) -> None:
    if (ranks := matching.record.ranks) is None:
        return
    first_success = None
    signatures = compute_signatures(ranks.points.T, matching.record.classes)
    for old_points, new_points in RankReader(matching.table).iter_aligned_points(ranks, signatures):
        classes = _match_by_counts(matching, old_points, new_points)
        if classes is None:
            classes = _match_unambiguous_rows(matching, old_points, new_points)
        if classes is None:  # removing or adding rows shifts percentiles, but rarely into another coarse bin
            classes = _match_by_counts(matching, old_points // _COARSE_BIN_WIDTH, new_points // _COARSE_BIN_WIDTH)
        if classes is not None and first_success is None:
            first_success = old_points, new_points, classes
    if first_success:
        _match_remaining_rows(matching, *first_success)


def _match_by_counts(matching: RowMatching, old_points: Array, new_points: Array) -> Array | None:
    """Match equal points if one side is a subset of the other. Return the table's classes, or None if it is not.

    This needs no rare rows, so it identifies a table that was reduced to a few coarse columns.
    """
    old, new = matching.get_unmatched_rows()
    if not (len(old) and len(new)):
        return None
    old_classes, new_classes = matching.record.classes[old], matching.table.classes[new]
    old_keys, new_keys = _hash_points(old_points[old], old_classes), _hash_points(new_points[new], new_classes)
    old_indices, new_indices = match_equal_keys(old_keys, new_keys)
    class_sizes = np.bincount(min(old_classes, new_classes, key=len) > 0, minlength=2)
    if (np.bincount(old_classes[old_indices] > 0, minlength=2) < _MIN_SHARED_FRACTION * class_sizes).any():
        return None
    completes_matching = len(old_indices) == len(old) == len(new) and (matching.positions >= 0).any()
    # Ranks are uniform in any table, so some counts agree between unrelated tables too.
    # Subtract one degree of freedom for each interior level of a column.
    forced_count = sum(len(pd.unique(column[new])[2:]) for column in new_points.T)
    if not (completes_matching or _are_counts_proportional(old_keys, new_keys, forced_count)):
        return None
    matching.add(old[old_indices], new[new_indices])
    return matching.table.classes


def _are_counts_proportional(old_keys: Array, new_keys: Array, forced_count: int) -> bool:
    """Return whether the counts of each key agree much better than they would in two independent samples.

    For independent samples, a key's count in `new_keys` is binomial given its total. For a subset, the variance is
    smaller by the factor `|len(old_keys) - len(new_keys)| / (len(old_keys) + len(new_keys))`.
    """
    codes = pd.factorize(np.concatenate([old_keys, new_keys]))[0]
    totals = np.bincount(codes)
    new_counts = np.bincount(codes[len(old_keys) :], minlength=len(totals))
    rate = len(new_keys) / len(codes)
    expected = np.round(rate * totals)
    tolerances = np.floor(2 * np.sqrt(totals * rate * (1 - rate) * abs(1 - 2 * rate)))
    agreement = float(np.mean(np.abs(new_counts - expected) <= tolerances))
    below = np.nan_to_num(scipy.special.bdtr(expected - tolerances - 1, totals, rate))  # NaN for a negative count
    chance = float(np.mean(scipy.special.bdtr(np.minimum(expected + tolerances, totals), totals, rate) - below))
    return 1 - agreement < (1 - chance) / 3 and is_significant(agreement, chance, len(totals) - forced_count)


def _match_unambiguous_rows(matching: RowMatching, old_points: Array, new_points: Array) -> Array | None:
    """Add matches, and return the table's classes in the record's numbering, or None if no row matched."""
    classes = None
    spacing = compute_row_weights(matching.record.classes)
    # The unmatched rows become sparser, so each round tolerates a larger displacement.
    for _ in range(_MAX_ROUNDS):
        old, new = matching.get_unmatched_rows()
        if len(old) < 2 or not len(new):
            break
        if classes is not None:
            _recalibrate_points(matching, old_points, new_points)
        old_indices, new_indices, distances = _find_unambiguous_matches(old_points[old], new_points[new], spacing[old])
        if not matching.do_labels_agree(old[old_indices], new[new_indices]):
            break
        classes = matching.renumber_classes(old[old_indices], new[new_indices])
        _match_nearest(matching, new, old_points, new_points, classes, 1.5 * np.quantile(distances, 0.9) + 1)
    return classes


def _find_unambiguous_matches(old_points: Array, new_points: Array, spacing: Array) -> tuple[Array, Array, Array]:
    """Return sampled old rows, the new rows within their radii, and the distances.

    The arrays are empty if the number of matches is not significant.
    """
    rows = np.random.default_rng(0).choice(len(old_points), min(_MAX_PROBES, len(old_points)), replace=False)
    radii = _build_tree(old_points).query(old_points[rows], k=2)[0][:, 1] / 2
    # Ranks are evenly spaced in every table, so perfectly correlated columns give any two tables the same points.
    radii[radii < 2 * spacing[rows] * math.sqrt(old_points.shape[1])] = 0
    distances, nearest = _build_tree(new_points).query(old_points[rows], distance_upper_bound=radii.max())
    is_match = distances < radii
    # The probability that an unrelated row from the same source is within a radius, or equal to the old row.
    near_rate = len(new_points) / (len(new_points) + 3 * len(old_points))  # for one to two dimensions; lower in more
    bits = sum(compute_entropy(column) for column in old_points.T)
    rates = find_rare_keys(_hash_points(old_points), bits, compute_sample_bound(len(old_points)))[2]
    chance = 1 - (1 - near_rate) * math.exp(-len(new_points) * np.median(rates)) if len(rates) else 1.0
    tried_count = int(np.count_nonzero(radii))
    is_match &= is_significant(is_match.sum() / max(tried_count, 1), chance, tried_count)
    return rows[is_match], nearest[is_match], distances[is_match]


def _match_remaining_rows(matching: RowMatching, old_points: Array, new_points: Array, classes: Array) -> None:
    """Match the remaining rows to their nearest neighbors if they are few.

    Isolated unmatched rows between matched ones are more likely heavily modified rows than replacements.
    """
    matched = np.flatnonzero(matching.positions >= 0)
    new = matching.get_unmatched_rows()[1]
    if not len(matched) or len(new) > _MAX_UNMATCHED_FRACTION * len(new_points):
        return
    is_appended = (new > matched[-1]) | (new < matched[0])
    unmatched_rows = new[~is_appended] if is_appended.sum() > _MAX_ISOLATED_END_ROWS else new
    for _ in range(4 * _MAX_ROUNDS):
        unmatched_rows = unmatched_rows[matching.positions[unmatched_rows] < 0]
        _match_nearest(matching, unmatched_rows, old_points, new_points, classes, _CLASS_DISTANCE / 2)


def _match_nearest(
    matching: RowMatching, new: Array, old_points: Array, new_points: Array, classes: Array, bound: float
) -> None:
    """Match each of the `new` rows to the nearest unmatched row of its class within `bound`, closest first."""
    old = matching.get_unmatched_rows()[0]
    if not (len(old) and len(new)):
        return
    old_coordinates = np.column_stack([old_points[old], _CLASS_DISTANCE * matching.record.classes[old]])
    new_coordinates = np.column_stack([new_points[new], _CLASS_DISTANCE * classes[new]])
    keys = _hash_points(old_coordinates)  # rows with equal coordinates are matched in order
    distinct = np.flatnonzero(~pd.Index(keys).duplicated())  # a tree of repeated points takes quadratic time
    distances, nearest = _build_tree(old_coordinates[distinct]).query(new_coordinates, distance_upper_bound=bound)
    closest_first = np.argsort(distances, kind="stable")[: np.isfinite(distances).sum()]
    old_indices, new_indices = match_equal_keys(keys, keys[distinct[nearest[closest_first]]])
    matching.add(old[old_indices], new[closest_first[new_indices]])


def _recalibrate_points(matching: RowMatching, old_points: Array, new_points: Array) -> None:
    """Shift `new_points` in place by the median offset to their likeliest counterparts.

    This corrects for percentiles shifted by removed rows, and for mismatched levels.
    """
    old, new = matching.get_unmatched_rows()
    stride = len(new_points) // _MAX_CALIBRATION_ROWS + 1
    counterparts = matching.positions.copy()
    new = new[new % stride == 0]
    counterparts[new] = old[_build_tree(old_points[old]).query(new_points[new], eps=1)[1]]
    rows = stride * np.flatnonzero(counterparts[::stride] >= 0)
    for index in range(new_points.shape[1]):
        shifts = pd.Series(old_points[counterparts[rows], index] - new_points[rows, index])
        steps = shifts.groupby(new_points[rows, index].round()).agg(["median", "size"])
        shift_of_step = steps["median"][steps["size"] >= _MIN_CALIBRATION_ROWS]
        new_points[:, index] += shift_of_step.reindex(new_points[:, index].round(), fill_value=0).to_numpy()


def _hash_points(points: Array, *extra_columns: Array) -> Array:
    return combine_hashes(column.round().astype(np.uint64) for column in (*points.T, *extra_columns))


def _build_tree(points: Array) -> Any:
    return scipy.spatial.KDTree(points, balanced_tree=False, compact_nodes=False)  # fastest to build
