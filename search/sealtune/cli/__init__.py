"""The `sealtune` command."""
