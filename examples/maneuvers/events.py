"""Conversion of daily probabilities to detected events, and event-level metrics."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from maneuvers.histories import History
from maneuvers.windows import LOOK_AHEAD, get_covered_days

MATCH_DAYS = 3
_MIN_PROBABILITY = 0.2
_MIN_EXPECTED_DAYS = 1.1
_DAYS_PER_BURN = 2
_DAYS_PER_MONTH = 30.44
_DELTA_V_BINS = {"under_0.01_m_s": (0, 0.01), "0.01_to_0.1_m_s": (0.01, 0.1), "over_0.1_m_s": (0.1, np.inf)}


@dataclass(frozen=True)
class Detection:
    day: float
    """The estimated start of the maneuver."""
    alarm_day: float
    """The earliest day on which the detector could have reported the maneuver."""


def split_into_runs(days: np.ndarray, max_gap: float) -> list[np.ndarray]:
    """Split the indices of the sorted `days` into runs, wherever the gap between days exceeds `max_gap`."""
    return np.split(np.arange(len(days)), np.flatnonzero(np.diff(days) > max_gap) + 1) if len(days) else []


def detect_maneuvers(rows: pd.DataFrame) -> list[Detection]:
    """Return the burns detected in the predictions for one history.

    An isolated burn makes three days positive, and each further burn of a campaign adds about two. The sum of the
    probabilities over a run of candidate days therefore estimates the burn count. The burns are spaced evenly over the
    cumulative sum.
    """
    candidates = rows[rows["probability_True"] > _MIN_PROBABILITY].sort_values("day")
    detections = []
    for run in split_into_runs(candidates["day"].to_numpy(), 1):
        days, probabilities = candidates[["day", "probability_True"]].iloc[run].to_numpy().T
        expected_days = probabilities.cumsum()
        total = expected_days[-1]
        if total < _MIN_EXPECTED_DAYS:
            continue
        # The cumulative probability at which each burn of the run is reported.
        alarm_thresholds = [_MIN_EXPECTED_DAYS, *np.arange(2 * _DAYS_PER_BURN, total, _DAYS_PER_BURN)]
        midpoints = (np.arange(len(alarm_thresholds)) + 0.5) / len(alarm_thresholds) * total
        starts = np.interp(midpoints, expected_days - probabilities / 2, days)
        alarms = days[np.searchsorted(expected_days, alarm_thresholds)] + LOOK_AHEAD
        detections += [Detection(start, alarm) for start, alarm in zip(starts, alarms, strict=True)]
    return detections


def match_events(burns: np.ndarray, detections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a maximum one-to-one matching within `MATCH_DAYS`, with minimal total distance."""
    distance = np.abs(burns[:, None] - detections)
    burn_indices, detection = linear_sum_assignment(np.where(distance <= MATCH_DAYS, distance, 1e6))
    is_close = distance[burn_indices, detection] <= MATCH_DAYS
    return burn_indices[is_close], detection[is_close]


def compute_event_metrics(results: Iterable[tuple[History, list[Detection]]]) -> dict[str, float]:
    """Compute event metrics over the days with a full window, so all detectors are scored on the same maneuvers."""
    outcomes, n_detections, n_days = [], 0, 0
    for history, detected in results:
        days = get_covered_days(history)
        burns = history.slice_days(days[0], days[-1]).maneuvers
        detected = [detection for detection in detected if days[0] <= detection.day <= days[-1]]
        burn_indices, detection_indices = match_events(
            burns["day"].to_numpy(), np.array([detection.day for detection in detected])
        )
        latency = np.full(len(burns), np.nan)
        latency[burn_indices] = (
            np.array([detected[index].alarm_day for index in detection_indices]) - burns["day"].to_numpy()[burn_indices]
        )
        outcomes.append(burns.assign(latency=latency))
        n_detections, n_days = n_detections + len(detected), n_days + len(days)
    events = pd.concat(outcomes)
    is_missed, true_positives = events["latency"].isna(), events["latency"].count()
    size_masks = {name: events["delta_v"].between(*bounds, "left") for name, bounds in _DELTA_V_BINS.items()}
    size_masks["unknown_size"] = events["delta_v"].isna()
    return {
        "events": len(events),
        "event_precision": true_positives / max(n_detections, 1),
        "event_recall": true_positives / max(len(events), 1),
        "event_f1": 2 * true_positives / max(n_detections + len(events), 1),
        "median_latency_days": events["latency"].median(),
        "false_alarms_per_object_month": (n_detections - true_positives) / n_days * _DAYS_PER_MONTH,
        **{f"miss_rate_{name}": is_missed[rows].mean() for name, rows in size_masks.items() if rows.any()},
    }
