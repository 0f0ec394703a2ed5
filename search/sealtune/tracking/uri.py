"""Resolution and redaction of the tracking URI. This module does not import MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sealtune.storage.workspace import Workspace

# A user name is kept only if a password follows. With no password, or an empty or placeholder one, it is a token.
_USER_INFO = re.compile(r"(://(?!/)(?:[^/\s:@]*:(?!@|x-oauth-basic@|x@))?)\S*@")
_SECRET_PARAMETER = re.compile(
    r"((?:password|passwd|pwd|token|secret|key|sig|signature|credential|auth)s?=)[^&;\s]*", re.I
)
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "AWS_SECRET_ACCESS_KEY")
_MIN_SECRET_LENGTH = 6  # a shorter value would match inside ordinary words


def get_external_uri(workspace: Workspace) -> str | None:
    """Return `MLFLOW_TRACKING_URI`, or None if it is unset or refers to the workspace's own database."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith("sqlite:///"):
        database = Path(unquote(uri.removeprefix("sqlite:///")))
        if database.resolve() == workspace.mlflow_database.resolve():
            return None
    return uri or None


def redact_secrets(text: str) -> str:
    """Mask passwords and tokens in `text`, both inside URIs and where it quotes one of `_SECRET_VARIABLES`."""
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return _SECRET_PARAMETER.sub(r"\1***", _USER_INFO.sub(r"\1***@", text))
