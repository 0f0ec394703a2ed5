"""Re-exports names of `ui.py`, until their importers are changed."""

from sealtune.tracking.ui import build_runs_table_url

__all__ = ["build_runs_table_url"]
