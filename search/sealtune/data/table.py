"""Load all of a study's input rows into one typed, labeled table, before any split."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
import pandas as pd

from sealtune.data.columns import (
    concat_and_cast_column,
    find_fragile_levels,
    get_column_kind,
    get_unusable_reason,
    infer_locales,
    prefix_input_errors,
)
from sealtune.data.files import Source, open_table
from sealtune.data.header import find_column, rename_to_match
from sealtune.data.labels import encode_labels, find_classes
from sealtune.errors import InputError
from sealtune.settings import LocaleOptions, Settings
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.cells import (
    convert_to_floats,
    is_number_column,
    mask_spreadsheet_errors,
    normalize_name,
)
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import Column, ColumnFormat, ColumnKind, Label, TableSchema

_COLUMN_SETTINGS = (
    "target",
    "id",
    "weight",
    "group",
    "time",
    "stratify",
    "drop",
    "keep",
    "category",
    "number",
    "slices",
)


class Origin(IntEnum):
    MAIN = 0
    VALIDATION_DATA = 1
    TEST_DATA = 2

    @property
    def prefix(self) -> str:
        """The prefix of error messages about this input."""
        return f"In `{self.name.lower()}`: " if self else ""


@dataclass(frozen=True)
class Table:
    """The labeled rows of all inputs. `frame` has every usable column except the target, including dropped ones."""

    frame: pd.DataFrame
    labels: Array
    origins: Array
    classes: list[Label]
    locale: LocaleOptions
    unlabeled_count: int = 0
    row_shape: tuple[int, ...] | None = None
    """For array input, the shape of the leading columns of `frame` that represent a row."""
    index: pd.Index = field(default_factory=lambda: pd.RangeIndex(0))
    """Each row's index label in the user's DataFrame, or its position among the data rows of its file."""
    source_positions: Array = field(default_factory=lambda: np.arange(0))
    """Each row's position among the rows of its input, including the unlabeled ones."""
    unusable: dict[str, str] = field(default_factory=dict)
    """The reason why each input column that `frame` lacks was excluded."""
    column_formats: dict[str, ColumnFormat] = field(default_factory=dict)

    @property
    def n_main(self) -> int:
        """The number of rows from the main table, which come first."""
        return int((self.origins == Origin.MAIN).sum())

    @property
    def array_column_count(self) -> int:
        """The number of leading columns that represent an array's row, or 0 for tabular input."""
        return math.prod(self.row_shape) if self.row_shape else 0

    def get_index_levels(self) -> pd.DataFrame:
        """Return the levels of `index` that add information to `frame`, named as `reset_index` would name them."""
        levels = {}
        if any(self.index.names) or not self.index.equals(pd.Index(self.source_positions)):
            for number, name in enumerate(self.index.names):
                default_name = "index" if self.index.nlevels == 1 else f"level_{number}"
                values = pd.Series(self.index.get_level_values(number))
                if isinstance(values.dtype, pd.PeriodDtype):
                    values = values.dt.to_timestamp()
                elif values.dtype.kind == "m":
                    values = values.dt.total_seconds()
                levels[default_name if name is None else str(name)] = (
                    values if values.dtype.kind in "iufM" else values.astype("str")
                )
        return pd.DataFrame({name: levels[name] for name in levels if name not in self.frame}, index=self.frame.index)

    def build_schema(self, features: dict[str, ColumnKind], development: pd.DataFrame) -> TableSchema:
        """Return the schema with which a model reads `features`."""
        columns = [Column(name=name, kind=kind, **self.column_formats[name]) for name, kind in features.items()]
        for column in columns:
            if column["content"] == "text":
                name = column["name"]
                column["fragile"] = find_fragile_levels(
                    self.frame[name], development[name], column.get("verbatim", False)
                )
        return TableSchema(
            columns=columns,
            decimal=self.locale.decimal,
            date_order=self.locale.date_order,
            masks_spreadsheet_errors=True,
        )


def load_table(sources: dict[Origin, Source], settings: Settings) -> tuple[Table, Settings]:
    """Return the table, and `settings` with its column names resolved to the table's exact names."""
    raw_frames, settings, unusable = _open_tables(sources, settings)
    main = raw_frames[Origin.MAIN]
    target = settings.target
    is_declared = target in settings.category or main[target].dtype == "category"
    classes = find_classes(main[target], settings.positive, is_declared)
    labels = np.concatenate([encode_labels(part[target], classes) for part in raw_frames.values()])
    names = [name for name in main if name != target]
    if not names:
        raise InputError(f"The table has no column besides the target {target!r}.")

    configured = LocaleOptions(decimal=settings.decimal, date_order=settings.date_order)
    locales = [infer_locales(part[names], configured) for part in raw_frames.values()]
    columns, column_formats = {}, {}
    for name in names:
        parts = {origin.prefix: part[name] for origin, part in raw_frames.items()}
        declared_as = {setting for setting in _COLUMN_SETTINGS if name in _get_column_names(settings, setting)}
        columns[name], column_formats[name] = concat_and_cast_column(
            parts, [by_name[name] for by_name, _ in locales], declared_as
        )
    frame = pd.DataFrame(columns, copy=False)
    declared = {name for name in names if main[name].dtype == "category" and get_column_kind(frame[name]) != "category"}
    declared -= {*settings.number, settings.time, settings.weight}
    settings = settings.model_copy(update={"category": tuple(sorted({*settings.category, *declared} - {target}))})

    origins = np.repeat(np.array(list(raw_frames), np.int8), [len(part) for part in raw_frames.values()])
    first, *others = (_get_row_index(sources[origin], len(part)) for origin, part in raw_frames.items())
    kept = labels >= 0
    unlabeled_count = int(frame[~kept].notna().any(axis=1).sum())  # entirely empty rows are not reported
    if not kept.all():
        frame = frame[kept].reset_index(drop=True)
    if settings.weight:
        check_weights(frame[settings.weight][origins[kept] != Origin.TEST_DATA])
    _, main_locale = locales[0]
    table = Table(frame, labels[kept], origins[kept], classes, main_locale, unlabeled_count)
    positions = np.concatenate([np.arange(len(part)) for part in raw_frames.values()])
    table = replace(table, index=first.append(others)[kept], source_positions=positions[kept])
    return replace(table, unusable=unusable, column_formats=column_formats), settings


def check_weights(column: pd.Series) -> None:
    if not is_number_column(column):
        raise InputError(f"The `weight` column {column.name!r} must hold numbers, got {column.iloc[0]!r}.")
    weights = convert_to_floats(column)
    for problem, is_invalid in (("missing or infinite", ~np.isfinite(weights)), ("negative", weights < 0)):
        if is_invalid.any():
            raise InputError(
                f"The `weight` column {column.name!r} is {problem} in {is_invalid.sum():,} of {len(weights):,} rows. "
                f"Each weight must be a number of at least 0."
            )
    if not weights.any():
        raise InputError(f"The `weight` column {column.name!r} is zero in all rows, so no row would be trained on.")


def _get_row_index(source: Source, n_rows: int) -> pd.Index:
    return source.index if isinstance(source, pd.DataFrame) else pd.RangeIndex(n_rows)


def _open_tables(
    sources: dict[Origin, Source], settings: Settings
) -> tuple[dict[Origin, pd.DataFrame], Settings, dict[str, str]]:
    """Return each input with the main table's usable columns, the resolved settings, and the unusable columns."""
    dropped = set(map(normalize_name, settings.drop))

    def is_used(name: str) -> bool:
        return normalize_name(name) not in dropped

    source = sources[Origin.MAIN]
    named = [name for setting in _COLUMN_SETTINGS for name in _get_column_names(settings, setting)]
    # Any named column may be in a DataFrame's index. A file's header is located by the target alone.
    expected = named if isinstance(source, pd.DataFrame) else [settings.target]
    main = open_table(source, expected, settings.encoding, is_used)
    settings = _resolve_column_names(settings, main.columns)
    needed = {
        name for setting in _COLUMN_SETTINGS if setting != "drop" for name in _get_column_names(settings, setting)
    }
    unusable = {name: reason for name, column in main.items() if (reason := get_unusable_reason(column))}
    # Binary values are valid as labels, ids and groups.
    keys = [name for name in (settings.target, settings.id, settings.group) if name and unusable.get(name) == "binary"]
    for name in keys:
        del unusable[name]
    if required_unusable := [name for name in unusable if name in needed]:
        name = required_unusable[0]
        raise InputError(f"Column {name!r} cannot be used ({unusable[name]}). Convert it to text or numbers.")

    raw_frames = {Origin.MAIN: main.drop(columns=list(unusable))}
    names = list(raw_frames[Origin.MAIN])
    for origin in sorted(sources.keys() - {Origin.MAIN}):
        with prefix_input_errors(origin.prefix):
            other = rename_to_match(open_table(sources[origin], names, settings.encoding, is_used), names)
            optional = settings.weight if origin == Origin.TEST_DATA else None
            required = [name for name in names if (is_used(name) or name in needed) and name != optional]
            if missing := [name for name in required if name not in other]:
                raise InputError(f"The columns {format_list(missing)} are missing. Add them, or list them in `drop`.")
        raw_frames[origin] = other.reindex(columns=names)
    for part in raw_frames.values():
        for name in keys:
            part[name] = decode_bytes(part[name])
        for name in part.select_dtypes(exclude=["number", "bool"]):
            part[name] = mask_spreadsheet_errors(part[name])
    return raw_frames, settings, unusable


def decode_bytes(column: pd.Series) -> pd.Series:
    return column.map(lambda cell: cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell)


def _get_column_names(settings: Settings, setting: str) -> tuple[str, ...]:
    value = getattr(settings, setting)
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def _resolve_column_names(settings: Settings, columns: pd.Index) -> Settings:
    target = find_column(settings.target, columns, "`target`")
    named: dict[str, str | tuple[str, ...] | None] = {"target": target}
    for setting in _COLUMN_SETTINGS[1:]:
        argument = f"`{setting}`"
        names = sorted({find_column(name, columns, argument) for name in _get_column_names(settings, setting)})
        if target in names and setting == "stratify":
            names = []
        elif target in names and setting != "category":
            raise InputError(f"{target!r} is the target, so it cannot also be given to {argument}.")
        named[setting] = tuple(names) if isinstance(getattr(settings, setting), tuple) else next(iter(names), None)
    settings = settings.model_copy(update=named)
    if settings.weight in (*settings.keep, *settings.category):
        raise InputError(
            f"{settings.weight!r} is the `weight` column, so it cannot be a feature by `keep` or `category`."
        )
    if both := set(settings.category) & set(settings.number):
        raise InputError(f"{format_list(both)} cannot be given to both `category` and `number`.")
    return settings
