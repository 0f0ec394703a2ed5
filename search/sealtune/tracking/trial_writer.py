"""Re-exports names of `trial_runs.py`, until their importers are changed."""

from sealtune.tracking.trial_runs import TRIAL_TAG, TrialRunWriter

__all__ = ["TRIAL_TAG", "TrialRunWriter"]
