"""Adapts messages, which put code and Python keywords in backticks, to the command line and to web pages."""

import re
import shlex
from collections.abc import Callable
from functools import cache

_PYTHON_ONLY_SETTINGS = {"space", "enqueue", "loader_workers", "standardise"}
_OTHER_KEYWORDS = {"test_data", "validation_data", "config", "model", "replace", "require_tested", "min_f1"}
_SELECT_KEYWORDS = {"trial", "ensemble", "threshold", "min_precision", "min_recall", "false_alarm_cost", "miss_cost"}
_RENAMED_FLAGS = {"slices": "--slice", "slice_by": "--slice", "metrics": "--metric", "callbacks": "--callback"}
_KEYWORD = re.compile(r"""`(\w+)(?:=(True|False|[\d.]+|'[^'\\`]*'|"[^"\\`]*"))?`""")


class VerbatimText(str):
    """A message that quotes the user's text, so its backticks mark neither code nor keywords."""


def format_message(
    text: str, format_text: Callable[[str], str], format_code: Callable[[str], str], use_flags: bool = True
) -> str:
    """Apply `format_code` to each span in backticks, and `format_text` to the rest."""
    parts = [text] if isinstance(text, VerbatimText) else re.split("(`[^`]+`)", text)
    return "".join(
        format_code((replace_keywords(part) if use_flags else part).strip("`")) if index % 2 else format_text(part)
        for index, part in enumerate(parts)
    )


@cache
def build_flag_names() -> dict[str, str]:
    """Return the flag of each Python keyword that has one."""
    from sealtune.settings import Settings  # imports pydantic, which would slow down --help

    names = Settings.model_fields.keys() - _PYTHON_ONLY_SETTINGS | _OTHER_KEYWORDS | _SELECT_KEYWORDS
    return {name: "--" + name.replace("_", "-") for name in names} | _RENAMED_FLAGS


def replace_keywords(text: str) -> str:
    """Turn `group='id'` into `--group id`, `prune=False` into `--no-prune`, and so on."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if not (flag := build_flag_names().get(name)):
            return match[0]
        if value in (None, "True"):
            return flag
        if value == "False":
            return flag.replace("--", "--no-", 1)
        is_number = value[0] in "0123456789."
        return f"{flag} {value if is_number else shlex.quote(value[1:-1])}"

    return _KEYWORD.sub(format_flag, text)
