"""Find the classes of a target column and encode its labels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sealtune.data.columns import are_codes, merges_levels, parse_literal_numbers
from sealtune.data.limits import LIMITS
from sealtune.errors import InputError
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.cells import (
    convert_to_text,
    factorize_levels,
    is_number_column,
    normalize_level,
    unwrap_column,
)
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import Label

_MAX_NUMERIC_CLASSES = 20
_MAX_DEFAULT_POSITIVE_FRACTION = 2 / 3


def find_classes(raw: pd.Series, positive: str | None, is_declared: bool) -> list[Label]:
    """Return the classes with their original text. With two, the positive class is last.

    It defaults to label 1 or True, as in scikit-learn, and of other labels to the rarer one.
    """
    values, codes = _read_labels(raw)
    counts = np.bincount(codes[codes >= 0])
    name = raw.name
    if is_number_column(values) and len(counts) > _MAX_NUMERIC_CLASSES and not is_declared:
        cause = "is continuous" if (values % 1 > 0).any() else "looks like a quantity, for regression"
        raise InputError(
            f"The target {name!r} {cause}: it has {len(counts):,} distinct values. sealtune supports only "
            "classification, so choose another target or bin this one. If its values are classes, set "
            f"`category={name!r}`."
        )
    if len(counts) > LIMITS["classes"]:
        raise InputError(
            f"The target {name!r} exceeds the limit of {LIMITS['classes']} classes: it has {len(counts):,} distinct "
            f"values. Choose another target, or merge its rare classes."
        )
    classes = [_build_label(values[codes == code], raw[codes == code]) for code in range(len(counts))]
    if len(classes) < 2:
        actual = f"one class, {classes[0]['text']!r} ({counts[0]:,} rows)" if classes else "no label in any row"
        raise InputError(f"The target {name!r} has {actual}. A classifier needs at least two classes.")

    order = sorted(range(len(classes)), key=lambda code: classes[code]["value"])
    if has_binary_labels(classes):
        order.sort(key=lambda code: normalize_level(classes[code]["value"]) in ("1", "true"))
        if positive is None and counts[order[1]] > _MAX_DEFAULT_POSITIVE_FRACTION * counts.sum():
            minority, majority = (classes[code]["value"] for code in order)
            raise InputError(
                f"Label {majority!r} would be the positive class, but most rows have it: {name!r} has "
                f"{describe_counts(counts, classes)}. Set `positive={minority!r}` to compute F1 for the rarer class, "
                f"or `positive={majority!r}`."
            )
    elif len(classes) == 2:
        order.sort(key=lambda code: -counts[code])
    if positive is not None:
        chosen = _find_label(classes, positive)
        if len(classes) > 2 or chosen is None:
            problem = "needs two classes" if len(classes) > 2 else f"{positive!r} is not a label"
            raise InputError(f"`positive` {problem}: {name!r} has {describe_counts(counts, classes)}.")
        order.sort(key=lambda code: code == chosen)
    return [classes[code] for code in order]


def encode_labels(raw: pd.Series, classes: list[Label]) -> Array:
    """Return each row's class index, or -1 where the label is missing."""
    codes, distinct = pd.factorize(unwrap_column(raw))
    names = pd.Series(distinct).astype("str")
    numbers = [_find_label(classes, name) for name in names]
    is_label = convert_to_text(names).notna()
    if unknown := [
        name
        for name, class_index, is_present in zip(names, numbers, is_label, strict=True)
        if is_present and class_index is None
    ]:
        raise InputError(
            f"{raw.name!r} holds {format_list(unknown)}, but the training rows have only "
            f"{format_list([label['text'] for label in classes])}. Use the same labels in every file."
        )
    class_of_code = [-1 if class_index is None else class_index for class_index in numbers]
    return np.asarray(np.array([*class_of_code, -1])[codes])  # a missing cell's code is -1


def has_binary_labels(classes: list[Label]) -> bool:
    """Return whether the labels are 0 and 1, -1 and 1, or False and True."""
    return sorted(normalize_level(label["value"]) for label in classes) in (["0", "1"], ["-1", "1"], ["false", "true"])


def describe_counts(counts: Iterable[int], classes: list[Label]) -> str:
    return ", ".join(f"{count:,} of {label['text']!r}" for count, label in zip(counts, classes, strict=True))


def _read_labels(raw: pd.Series) -> tuple[pd.Series, Array]:
    """Return each row's label as a Python value, and its index among the distinct labels."""
    values = unwrap_column(raw)
    has_line_numbers = raw.index.name is not None
    is_from_text = has_line_numbers or raw.name in raw.attrs.get("untyped", ())
    if not is_from_text and infer_dtype(values) == "string":
        return values, pd.factorize(values.str.strip().replace("", None))[0]
    if not is_number_column(values):
        values = convert_to_text(values)
        numbers = parse_literal_numbers(values.str.replace(r"^(-?\d+),(\d\d?)$", r"\1.\2", regex=True))
        if numbers is not None and not are_codes(values) and not merges_levels(values, numbers):
            values = numbers
    return values, factorize_levels(values)[0]


def _build_label(values: pd.Series, raw: pd.Series) -> Label:
    value: Any = values.mode().tolist()[0]
    return {"value": value, "text": str(unwrap_column(raw).astype("str").str.strip().mode()[0])}


def _find_label(classes: list[Label], name: str) -> int | None:
    """Return the index of the one class that matches `name` exactly, or else ignoring case, or else numerically."""
    number = {"true": 1, "false": 0}.get(normalize_level(name), pd.to_numeric(name.replace(",", "."), errors="coerce"))
    exact = [class_index for class_index, label in enumerate(classes) if label["text"] == name.strip()]
    normalized = [
        class_index
        for class_index, label in enumerate(classes)
        if normalize_level(label["text"]) == normalize_level(name)
    ]
    equal = [class_index for class_index, label in enumerate(classes) if label["value"] == number]
    matches = exact or normalized or equal
    return matches[0] if len(matches) == 1 else None
