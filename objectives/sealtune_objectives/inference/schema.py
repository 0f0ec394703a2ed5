"""The input columns of a model, and the formats used to parse them."""

from typing import Any, Literal, NotRequired, TypedDict

ColumnKind = Literal["number", "date", "category"]
Content = Literal["number", "date", "duration", "text"]
Label = dict[str, Any]
"""A class label: `value` is the Python value, and `text` is its original text in the user's file."""


class ColumnFormat(TypedDict, total=False):
    content: Content
    decimal: str | None
    date_order: str | None
    grouped: bool
    """Whether the cells are integers with a period as thousands separator, which other parsers read as decimals."""
    has_thousands_points: bool
    """Whether the cells have a period as thousands separator and one or two decimals, as amounts of money do."""
    fragile: list[str]
    """The levels that other parsers convert to a number or a missing value, such as `007` or `None`."""
    verbatim: bool
    """Whether some levels differ only in case, or are different missing-value markers."""


class Column(ColumnFormat):
    name: str
    kind: ColumnKind


class TableSchema(TypedDict):
    """The table format that is fixed at training time and stored with the model."""

    columns: list[Column]
    decimal: str | None
    date_order: str | None
    """`decimal` and `date_order` are the defaults for columns that do not set them."""
    masks_spreadsheet_errors: NotRequired[bool]
    """Whether cells such as `#DIV/0!` are missing values. An older model may have been trained on them as levels."""
