"""The baseline detector: report a jump in mean motion that is large relative to its rolling median deviation."""

import numpy as np

from maneuvers.events import MATCH_DAYS, Detection, compute_event_metrics, split_into_runs
from maneuvers.histories import History

_ROLLING_WINDOW_SIZE = 31
_THRESHOLDS = np.geomspace(2, 200, 40)


def detect_jumps(history: History, threshold: float) -> list[Detection]:
    mean_motion, epochs = history.elements["axis"] ** -1.5, history.elements.index.to_numpy()
    elapsed = np.diff(epochs, prepend=np.nan)
    drift = (mean_motion.diff() / elapsed).rolling(_ROLLING_WINDOW_SIZE, center=True, min_periods=5).median()
    residuals = (mean_motion.diff() - drift * elapsed).abs()
    median_residuals = residuals.rolling(_ROLLING_WINDOW_SIZE, center=True, min_periods=5).median()
    outliers = np.flatnonzero(residuals > threshold * 1.4826 * median_residuals)
    run_starts = [outliers[run[0]] for run in split_into_runs(epochs[outliers], MATCH_DAYS)]
    return [
        Detection(epochs[index - 1 : index + 1].mean(), epochs[min(index + _ROLLING_WINDOW_SIZE // 2, len(epochs) - 1)])
        for index in run_starts
    ]


def tune_thresholds(histories: list[History]) -> dict[str, float]:
    """Return the threshold that maximizes event F1 for each orbit type."""

    def compute_f1(orbit: str, threshold: float) -> float:
        results = [(history, detect_jumps(history, threshold)) for history in histories if history.orbit == orbit]
        return compute_event_metrics(results)["event_f1"]

    orbits = {history.orbit for history in histories}
    return {orbit: max(_THRESHOLDS, key=lambda threshold: compute_f1(orbit, threshold)) for orbit in orbits}
