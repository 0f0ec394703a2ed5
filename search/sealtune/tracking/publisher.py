"""Re-exports a name of `trial_runs.py`, until its importers are changed."""

from typing import Any

from sealtune.tracking import trial_runs

Publisher = trial_runs.Publisher[Any]
