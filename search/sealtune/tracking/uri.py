"""Re-exports names of `store.py`, until their importers are changed."""

from sealtune.tracking.store import get_external_uri, redact_secrets

__all__ = ["get_external_uri", "redact_secrets"]
