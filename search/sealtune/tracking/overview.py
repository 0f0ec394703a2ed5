"""Re-exports names of `runs.py`, until their importers are changed."""

from sealtune.tracking.runs import DELETED_TAG, update_overview

__all__ = ["DELETED_TAG", "update_overview"]
