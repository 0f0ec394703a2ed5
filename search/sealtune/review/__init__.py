"""Summaries, comparisons and reports, computed from validation predictions."""
