"""Read a file or a DataFrame into a typed, labeled table, and assign roles to its columns."""
