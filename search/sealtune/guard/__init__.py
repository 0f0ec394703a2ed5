"""The guard: each row stays in its partition, and sealed rows are scored once. See docs/guard.md for the rules."""
