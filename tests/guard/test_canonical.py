"""Golden hashes from release 0.1.0. If one changes, stored ledgers no longer match their rows."""

import numpy as np
import pandas as pd
import pytest

from sealtune.splits.hashing import HashedTable, hash_values

COLUMNS = {
    "whole": pd.Series([0, -7, 2**60 + 1]),
    "fraction": pd.Series([0.1, -0.0, np.nan]),
    "boolean": pd.Series([True, False, None], dtype="boolean"),
    "text": pd.Series([" Caf\u00e9  Noir", "7", "N/A"], dtype="str"),
    "date": pd.Series(pd.to_datetime(["2024-02-29 12:30", "1969-12-31 00:00", None])),
}
VALUES = {
    "whole": [0xE220A8397B1DCDAF, 0x288DAC0BD4F95263, 0x2049015CB3EC742B],
    "fraction": [0xAA508B85B52FE89C, 0xE220A8397B1DCDAF, 0x14F79AAB5E4E8FDB],
    "boolean": [0x88D7C35BBBF3EDED, 0xE220A8397B1DCDAF, 0x14F79AAB5E4E8FDB],
    "text": [0xBF06A04F12AF1445, 0x08DFD5EC0F17AF40, 0x6D697373696E6721],
    "date": [0xB594F448A70F114D, 0x71A10EE1562BAFD4, 0x481EC0A212A9F3DB],
}
ROWS = {
    "keys": [0x367129D30D303560, 0x2F188A6E54BAB9E5, 0x4300959BB409E189],
    "ranked": [0x4A0FF90E1814977E, 0x0F4D804E58021351, 0xD392A0AFD886BE5A],
    "content": [0x0802CDAB92D0E5A1, 0xC83AD0F578322690, 0x9DFF4372318F3148],
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_cell_hashes_equal_golden_values(kind):
    assert hash_values(COLUMNS[kind]).tolist() == VALUES[kind]


def test_row_hashes_equal_golden_values():
    table = HashedTable(pd.DataFrame(COLUMNS))
    assert table.hash_rows(COLUMNS).tolist() == ROWS["keys"]
    assert table.hash_rows(COLUMNS, ranked=True).tolist() == ROWS["ranked"]
    assert table.hash_content(COLUMNS).tolist() == ROWS["content"]
