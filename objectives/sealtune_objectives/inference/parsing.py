"""Parsers for numbers, dates and durations. Each cell is parsed independently, and an invalid cell becomes missing."""

import re
import warnings

import numpy as np
import pandas as pd

DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.](\d\d)"
DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[ -][a-z]{3,9}[ -](\d\d|\d{4})|[a-z]{3,9}\.? \d\d?,? \d{4})(,?[ t]\d\d?:.*)?"
)
ISO_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_PERIOD = r"\d{4}(-\d\d|q[1-4])"
_DATE_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%Y-%b-%d", "mixed")
_TIME_OF_DAY = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?"
DURATION = rf"-?\d+ days?(,? \+?{_TIME_OF_DAY})?|-?P-?\d+DT\d+H\d+M[\d.]+S"
_SPACES = " \u00a0\u202f"
_THOUSANDS_SEPARATORS = {".": f",'\u2019{_SPACES}", ",": f".'\u2019{_SPACES}"}


def parse_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Parse numbers, including thousands separators, currency symbols, percentages and times of day (as hours)."""
    text = text.str.lower().str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^(.*\d)-$", r"-\1", regex=True)  # trailing minus, as in accounting exports
    stripped = text.str.replace(f"[{_SPACES}]?(r?\\$|[€£¥%])[{_SPACES}]?", "", regex=True)
    separators = f"[{_THOUSANDS_SEPARATORS[decimal]}]"
    decimal_point = re.escape(decimal)
    integer_part = rf"(\d+|[1-9]\d?\d?({separators}\d\d\d?)*{separators}\d\d\d)"
    is_number = stripped.str.fullmatch(
        rf"[-+]?(({integer_part}({decimal_point}\d*)?|{decimal_point}\d+)(e[-+]?\d+)?|inf|infinity)"
    )
    normalized = stripped.where(is_number).str.replace(separators, "", regex=True).str.replace(decimal, ".")
    numbers = normalized.astype("float64") / np.where(text.str.endswith("%"), 100, 1)
    numbers = numbers.mask(text == "true", 1.0).mask(text == "false", 0.0)
    times = text[text.str.fullmatch(_TIME_OF_DAY)]
    if len(times):
        parts = times.str.split(":", expand=True).astype("float64").fillna(0)
        numbers[times.index] = parts @ (60.0 ** -np.arange(parts.shape[1]))
    return numbers


def parse_dates(text: pd.Series, order: str) -> pd.Series:
    """Parse UTC timestamps. A period gives its start, and a two-digit year lies between 1969 and 2068."""
    dates = pd.Series(pd.NaT, text.index, "datetime64[us]")
    remaining = text.str.replace(r"^([\d-]{10})/[\d-]{10}$", r"\1", regex=True)  # a weekly period
    remaining = remaining[remaining.str.lower().str.fullmatch(f"(?:{DATE}|{_PERIOD})")]
    if not remaining.str.match(r"\d{4}").all():
        remaining = _move_year_first(remaining, order)
    remaining = remaining[
        ~remaining.str.match(r"\d{4}[-/.](1[3-9]|[2-9]\d)")
    ]  # pandas would swap a month above 12 with the day
    with warnings.catch_warnings(action="ignore"):
        for date_format in _DATE_FORMATS:  # only "mixed", which parses cell by cell, is slow
            parsed = pd.to_datetime(remaining, format=date_format, errors="coerce", utc=True)
            dates[remaining.index] = parsed.dt.tz_localize(None).dt.as_unit("us")
            remaining = remaining[parsed.isna()]
    return dates


def parse_durations(text: pd.Series) -> pd.Series:
    """Parse durations as milliseconds, the unit in which pandas writes them to JSON."""
    with_seconds = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    durations = with_seconds.where(with_seconds.str.fullmatch(rf"(?:{DURATION}|\d+:\d\d:[\d.]+)"))
    return pd.to_timedelta(durations, errors="coerce") / pd.Timedelta(milliseconds=1)


def _move_year_first(text: pd.Series, order: str) -> pd.Series:
    """Rewrite dates as year-month-day, so that pandas does not infer the day and month order from other cells."""
    day_and_month = r"^(\d\d?[-/. ](?:\d\d?|[A-Za-z]+)[-/. ])"
    for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
        text = text.str.replace(rf"{day_and_month}({years})(\D|$)", rf"\1+{century}\2\3", regex=True)
    text = text.str.replace(rf"{day_and_month}\+", r"\1", regex=True)
    replacement = r"\3-\2-\1" if order == "day-first" else r"\3-\1-\2"
    text = text.str.replace(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}),?", replacement, regex=True)
    text = text.str.replace(r"^(\d\d?)[ -]([A-Za-z]+)[ -](\d{4}),?", r"\3-\2-\1", regex=True)
    return text.str.replace(r"^([A-Za-z]+)\.? (\d\d?),? (\d{4}),?", r"\3-\1-\2", regex=True)
