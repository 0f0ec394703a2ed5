"""Decision thresholds, classification metrics and their confidence intervals."""
