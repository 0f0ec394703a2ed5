"""The documented limits on input size, all far above typical use."""

from sealtune.errors import InputError

LIMITS = {
    "rows": 20_000_000,
    "columns": 10_000,
    "cells": 500_000_000,
    "classes": 100,
    "characters in a cell": 1_000_000,
    "bytes unpacked": 2 * 1024**3,
    "bytes of unpacked workbook": 512 * 1024**2,
}


def check_limit(quantity: str, count: int, source: object) -> None:
    if count > LIMITS[quantity]:
        raise InputError(f"{source} exceeds the limit of {LIMITS[quantity]:,} {quantity}. Pass a subset.")


def check_shape(n_rows: int, n_columns: int, source: object) -> None:
    for quantity, count in (("rows", n_rows), ("columns", n_columns), ("cells", n_rows * n_columns)):
        check_limit(quantity, count, source)
