"""Synthetic maneuvers, injected into the real noise of maneuver-free periods."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from maneuvers.histories import History

_SETTLING_DAYS = 15
_BLOCK_DAYS = 120
_MEAN_INTERVAL_DAYS = 40
_MAX_RAMP_DAYS = 10
_CAMPAIGN_PROBABILITY = 0.15
_LARGE_JUMP_METERS = 200
_MAX_JUMP_METERS = 30_000


def extract_quiet_blocks(history: History) -> Iterator[History]:
    """Concatenate the periods between maneuvers, since few last 30 days, and yield the result in disjoint blocks."""
    epochs, burns = history.elements.index.to_numpy(), history.maneuvers["day"].to_numpy()
    is_disturbed = (epochs[1:, None] > burns - 1) & (epochs[:-1, None] < burns + _SETTLING_DAYS)
    quiet = history.elements.reset_index(names="day").diff()[1:][~is_disturbed.any(axis=1)].cumsum().set_index("day")
    for _, block in (quiet + history.elements.iloc[0]).groupby(quiet.index // _BLOCK_DAYS):
        if np.ptp(block.index) > _BLOCK_DAYS / 2:
            yield replace(history, elements=block, maneuvers=history.maneuvers[:0])


def measure_jumps(history: History) -> np.ndarray:
    """Return the deviation of the semi-major axis from its trend after each real maneuver, in meters."""
    jumps = []
    for day in history.maneuvers["day"]:
        before, after = (
            history.slice_days(day + start, day + end).elements["axis"] for start, end in ((-9, -0.5), (6, 11))
        )
        if len(before) > 3 and len(after) > 1:
            jumps.append(np.median(after - np.polyval(np.polyfit(before.index - day, before, 1), after.index - day)))
    return np.array(jumps)


def inject_maneuvers(block: History, jumps: np.ndarray, rng: np.random.Generator) -> History:
    """Return `block` with maneuvers at random times, with the delay and ramp that real element sets show."""
    epochs, elements = block.elements.index.to_numpy(), block.elements.copy()
    days, sizes = _sample_burns(epochs[0], epochs[-1], jumps, rng)
    # Element sets are fitted to several days of tracking, so in low orbits a step often appears as a ramp.
    is_low = block.orbit == "low"
    ramp_days = rng.uniform(2, _MAX_RAMP_DAYS) if is_low and rng.random() < 0.5 else 0.3
    for day, size in zip(days, sizes, strict=True):
        delay = rng.exponential(0.4 if is_low else 0.7)
        # Large burns appear within a few days, even if small burns have a long ramp.
        duration = ramp_days if abs(size) < _LARGE_JUMP_METERS else min(ramp_days, rng.uniform(0.3, 3))
        progress = ((epochs - day - delay) / (duration * rng.uniform(0.8, 1.2))).clip(0)
        overshoot = rng.uniform(0, 0.25) * (duration > 1) * np.exp(-((progress - 1.3) ** 2) / 0.3) * (progress > 0)
        response = 0.5 - 0.5 * np.cos(np.pi * progress.clip(max=1)) + overshoot
        elements["axis"] += size * response
        if rng.random() < 0.1:
            elements["inclination"] += np.radians(rng.choice([-1, 1]) * 10 ** rng.uniform(-2.7, -1)) * response
    axis = elements["axis"].median()
    delta_v = np.abs(sizes) / (2 * axis) * np.sqrt(3.986e14 / axis)
    return replace(block, elements=elements, maneuvers=pd.DataFrame({"day": days, "delta_v": delta_v}))


def _sample_burns(first: float, last: float, jumps: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Sample burn days and sizes in meters: routine burns that resemble `jumps`, and occasional campaigns."""
    burns, day = [], first - 10
    while (day := day + 3 + rng.exponential(_MEAN_INTERVAL_DAYS - 3)) < last:
        if rng.random() > _CAMPAIGN_PROBABILITY:
            burns.append((day, rng.choice(jumps) * rng.lognormal(0, 0.3)))
            continue
        size = rng.choice([-1, 1]) * np.median(np.abs(jumps)) * 10 ** rng.uniform(0, 3)
        for _ in range(rng.integers(2, 9)):
            size *= -1 if rng.random() < 0.25 else 1
            burns.append((day, np.clip(size * rng.lognormal(0, 0.8), -_MAX_JUMP_METERS, _MAX_JUMP_METERS)))
            day += rng.uniform(1, 4)
    days, sizes = np.reshape(burns, (-1, 2)).T
    return days[days < last], sizes[days < last]


def simulate_histories(rng: np.random.Generator) -> list[History]:
    """Simulate histories with drift, a random walk, heavy-tailed noise and injected maneuvers."""
    histories = []
    for index, (axis, drift, noise, jump) in enumerate([(7.2e6, -0.4, 0.4, 12)] * 4 + [(4.2164e7, 130, 60, -5000)] * 2):
        epochs = 18_000 + np.cumsum(rng.uniform(0.5, 1.6, 1500))
        errors = noise * (rng.standard_t(2.5, len(epochs)) + 0.3 * rng.normal(size=len(epochs)).cumsum())
        inclination = 1.2 + np.radians(1e-4) * rng.normal(size=len(epochs))
        elements = pd.DataFrame(
            {"axis": axis + drift * (epochs - epochs[0]) + errors, "inclination": inclination}, epochs
        )
        histories.append(
            inject_maneuvers(
                History(f"simulated-{index}", elements, pd.DataFrame()), jump * rng.lognormal(0, 0.5, 50), rng
            )
        )
    return histories
