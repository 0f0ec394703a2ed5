"""Two-line element histories, and the maneuvers that their operators published."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from sgp4.api import Satrec

EARLIER_FRACTION = 0.6
_UNIX_EPOCH_JULIAN_DATE = 2440587.5


@dataclass(frozen=True)
class History:
    """The orbital elements and maneuvers of one satellite. Times are in days since 1970."""

    satellite: str
    elements: pd.DataFrame
    """The columns `axis` (semi-major axis, meters) and `inclination` (radians), indexed by epoch."""
    maneuvers: pd.DataFrame
    """The columns `day` and `delta_v` (m/s, missing if unpublished)."""

    @property
    def orbit(self) -> str:
        return "geostationary" if self.elements["axis"].median() > 3e7 else "low"

    def split_by_time(self) -> tuple["History", "History"]:
        """Return the earlier 60% and the later 40% of the time span."""
        first, last = self.elements.index[[0, -1]]
        split_day = first + EARLIER_FRACTION * (last - first)
        return self.slice_days(first, split_day), self.slice_days(split_day, last + 1e-6)

    def slice_days(self, start: float, end: float) -> "History":
        epochs, days = self.elements.index, self.maneuvers["day"]
        elements, maneuvers = (
            self.elements[(epochs >= start) & (epochs < end)],
            self.maneuvers[(days >= start) & (days < end)],
        )
        return replace(self, elements=elements, maneuvers=maneuvers)


def read_histories(directory: Path) -> list[History]:
    """Read the `<satellite>.tle` files and `maneuvers.csv` (`satellite`, `start` in UTC, `delta_v_m_s`)."""
    maneuvers = pd.read_csv(directory / "maneuvers.csv", parse_dates=["start"])
    maneuvers = maneuvers.assign(
        day=(maneuvers["start"] - pd.Timestamp(0)) / pd.Timedelta(days=1), delta_v=maneuvers["delta_v_m_s"]
    )
    return [
        History(path.stem, _read_elements(path), maneuvers.loc[maneuvers["satellite"] == path.stem, ["day", "delta_v"]])
        for path in sorted(directory.glob("*.tle"))
    ]


def _read_elements(path: Path) -> pd.DataFrame:
    lines = [line for line in path.read_text().splitlines() if line.startswith(("1 ", "2 "))]
    element_sets = [Satrec.twoline2rv(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
    elements = pd.DataFrame(
        [(element_set.a * element_set.radiusearthkm * 1000, element_set.inclo) for element_set in element_sets],
        np.array(
            [element_set.jdsatepoch - _UNIX_EPOCH_JULIAN_DATE + element_set.jdsatepochF for element_set in element_sets]
        ),
        ["axis", "inclination"],
    )
    return elements[~elements.index.duplicated()].sort_index()
