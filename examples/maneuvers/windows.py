"""One row per day: features of a 30-day window of orbital elements, and whether a maneuver started near that day."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from maneuvers.histories import History

LOOK_BACK, LOOK_AHEAD = 20, 9
_LABEL_RADIUS_DAYS = 1.5
_INCLINATION_STEP = np.radians(1e-4)  # the resolution of the element set format
_CENTRAL_DAYS = slice(LOOK_BACK - 4, LOOK_BACK + 6)


def get_covered_days(history: History) -> np.ndarray:
    first, last = history.elements.index[[0, -1]]
    return np.arange(np.ceil(first) + LOOK_BACK, np.floor(last) - LOOK_AHEAD + 1)


def build_windows(history: History) -> pd.DataFrame:
    days, epochs = get_covered_days(history), history.elements.index.to_numpy()
    grid = np.arange(days[0] - LOOK_BACK, days[-1] + LOOK_AHEAD + 1)

    def to_windows(daily: np.ndarray) -> np.ndarray:
        return sliding_window_view(daily, LOOK_BACK + LOOK_AHEAD + 1)

    axis, noise = _compute_daily_changes(
        to_windows(np.interp(grid, epochs, history.elements["axis"])), noise_floor=0.03
    )
    inclination, _ = _compute_daily_changes(
        to_windows(np.interp(grid, epochs, history.elements["inclination"])), _INCLINATION_STEP
    )
    level = axis.cumsum(axis=1)
    level -= np.median(level[:, LOOK_BACK - 7 : LOOK_BACK - 2], axis=1, keepdims=True)
    amplitude = np.abs(level[:, LOOK_BACK - 7 :]).max(axis=1, keepdims=True)
    blocks = {
        "change": np.arcsinh(axis),
        "level": (level / (amplitude + 3)).clip(-2, 2)[:, LOOK_BACK - 10 :],
        "tilt": np.arcsinh(np.abs(inclination))[:, _CENTRAL_DAYS],
        "staleness": np.log1p(to_windows(grid - epochs[np.searchsorted(epochs, grid, "right") - 1]))[:, _CENTRAL_DAYS],
        "size": np.log(np.hstack([noise, noise * (amplitude + 1)])),
    }
    is_near = np.abs(days[:, None] - history.maneuvers["day"].to_numpy()) <= _LABEL_RADIUS_DAYS
    rows = pd.concat([pd.DataFrame(block).add_prefix(f"{name}_") for name, block in blocks.items()], axis=1)
    return rows.assign(satellite=history.satellite, day=days, orbit=history.orbit, maneuver=is_near.any(axis=1))


def _compute_daily_changes(values: np.ndarray, noise_floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the detrended daily changes of each window divided by its noise level, and that noise level."""
    changes = np.diff(values, axis=1)
    changes -= np.median(changes, axis=1, keepdims=True)
    noise = np.median(np.abs(changes), axis=1, keepdims=True) + noise_floor
    return changes / noise, noise
