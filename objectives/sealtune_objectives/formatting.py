"""Formats numbers, names and lists for messages, tables and pages."""

from collections.abc import Callable, Collection
from typing import Any


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with thousands separators, and `digits - 1` decimals unless it is an integer.

    Such a value may be an amount of money. Magnitudes below 1 or from 1e15 get `digits` significant digits instead.
    """
    if not 1 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    return f"{value:,.0f}" if value == round(value) else f"{value:,.{digits - 1}f}"


def format_value(value: Any) -> str:
    return format_number(value) if isinstance(value, float) else str(value)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_list(names: Collection[object], limit: int = 12, format_name: Callable[[str], str] = repr) -> str:
    """List the first `limit` names, and count the others."""
    shown = ", ".join(format_name(truncate_text(str(name), 120)) for name in list(names)[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def get_f1_name(class_count: int) -> str:
    return "F1" if class_count == 2 else "macro F1"
