"""Each file variant gives the same table as the clean frame, or an error that names the cause."""

import gzip
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from sealtune import InputError
from sealtune.data import limits
from sealtune.data.files import open_table
from sealtune.data.roles import RoleOptions, choose_features, find_target_leaks, find_text_columns
from sealtune.data.table import Origin, load_table
from sealtune.settings import Settings
from sealtune.splits.hashing import Digests
from sealtune_objectives.inference.reading import read_rows
from support import DATA, make_customer_frame, needs_real_data

CLEAN = make_customer_frame(120).assign(
    city=["Zürich", "São Paulo", "None"] * 40, code=["007", "012"] * 60, joined=pd.date_range("2023-01-01", periods=120)
)


def load_source(source, target="churned", **settings):
    return load_table({Origin.MAIN: source}, Settings(target=target, **settings))[0]


def write_file(content, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def make_csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def make_workbook():
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        pd.DataFrame({"About": ["Exported from the CRM"]}).to_excel(writer, sheet_name="Notes", index=False)
        CLEAN.to_excel(writer, sheet_name="Rows", index=False, startrow=2)
    return file.getvalue()


def make_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


VARIANTS = {
    "semicolons.csv": lambda: make_csv(sep=";"),
    "tabs.tsv": lambda: make_csv(sep="\t"),
    "decimal-commas.csv": lambda: make_csv(sep=";", decimal=","),
    "thousands.csv": lambda: make_csv(CLEAN.assign(income=CLEAN.income.map("{:,.2f}".format))),
    "currency.csv": lambda: make_csv(CLEAN.assign(income=CLEAN.income.map("${:,.2f}".format))),
    "trailing-minus.csv": lambda: re.sub(r",-([\d.]+)", r",\1-", make_csv()),
    "bom.csv": lambda: make_csv().encode("utf-8-sig"),
    "utf16.txt": lambda: make_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "utf32.csv": lambda: make_csv().encode("utf-32"),
    "old-mac.csv": lambda: make_csv(lineterminator="\r"),
    "title.csv": lambda: "Customers, 2024\nchurned\n\n" + make_csv(),
    "empty-rows.csv": lambda: make_csv().replace("\n", "\n\n,,,,,,,,,,\n  \n", 3) + "\n\n",
    "padded.csv": lambda: make_csv().replace(",", " , "),
    "missing-marks.csv": lambda: make_csv(na_rep="?").replace("?", "NA", 2),
    "labels.csv": lambda: make_csv().replace(",yes,", ", YES ,", 3),
    "day-first.csv": lambda: make_csv(date_format="%d/%m/%Y"),
    "month-first.csv": lambda: make_csv(date_format="%m/%d/%y"),
    "month-names.csv": lambda: make_csv(date_format="%d %b %Y"),
    "header-again.csv": lambda: make_csv(CLEAN[:50]) + make_csv(CLEAN[50:]),
    "floats.csv": lambda: make_csv(CLEAN.astype({"age": float})),
    "shuffled.csv": lambda: make_csv(CLEAN.sample(frac=1, random_state=0)[CLEAN.columns[::-1]]),
    "rows.csv.gz": lambda: gzip.compress(make_csv().encode()),
    "rows.csv.zip": lambda: make_zip({"export/rows.csv": make_csv(), "__MACOSX/export/._rows.csv": "\0"}),
    "indexed.parquet": lambda: CLEAN.set_index(["city", "code"]).to_parquet(),
    "filtered.parquet": lambda: CLEAN.set_axis(CLEAN.index.to_numpy() ** 2).to_parquet(),
    "rows.jsonl": lambda: CLEAN.to_json(orient="records", lines=True, date_format="iso"),
    "rows.parquet": lambda: CLEAN.astype({"income": "float32", "plan": "category"}).to_parquet(),
    "rows.xlsx": make_workbook,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_table(name):
    table = load_source(write_file(VARIANTS[name](), name))
    assert Digests.from_table(table) == Digests.from_table(load_source(CLEAN))
    assert set(table.frame.city) == {"Zürich", "São Paulo", "None"}
    assert set(table.frame.code) == {"007", "012"}
    assert [label["text"] for label in table.classes] == ["no", "yes"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: make_csv(CLEAN[:12], date_format="%d/%m/%Y"), r"'joined' contains '02/01/2023' at line 3.*date.order"),
        (lambda: "a;churned\n1,234;yes\n5,678;no\n", r"'a' contains '1,234' at line 2.*decimal"),
        (lambda: "a;churned\n1.234;yes\n5.678;no\n", r"'a' contains '1.234' at line 2.*`decimal='.'`"),
        (lambda: make_csv().replace("plus", "pl\0us"), "holds a NUL byte"),
        (lambda: make_csv().replace("calls", "age", 1), "2 columns named 'age'"),
        (lambda: make_csv() + "1,2,3\n", "Line 122 .* has 3 fields where the header has 11"),
        (
            lambda: make_csv(CLEAN.astype({"age": object}).assign(age=[*range(119), "old"])),
            "'age' contains 'old' at line 121",
        ),
        (lambda: make_csv().replace("churned", "churn"), "no column 'churned'.*Did you mean 'churn'"),
        (lambda: make_csv(CLEAN.assign(churned="no")), r"one class, 'no' \(120 rows\)"),
        (lambda: make_csv(CLEAN.assign(churned=CLEAN.usage)), "is continuous"),
        (lambda: make_csv(CLEAN.assign(churned=CLEAN.age)), "looks like a quantity.*`category='churned'`"),
        (lambda: make_csv().encode("cp1252"), "Line 2 of rows.csv is not valid utf-8.*`encoding='cp1252'`"),
        (lambda: make_csv().encode("utf-16-le"), "`encoding='cp1252'`"),
        (lambda: make_csv(header=False), "has no header"),
        (lambda: make_csv(CLEAN[["plan", "churned"]], header=False), "has no header"),
        (lambda: make_csv(sep=" "), "separates its fields by spaces"),
        (lambda: "% weather\n@RELATION r\n@ATTRIBUTE a NUMERIC\n@ATTRIBUTE churned {a,b}\n@DATA\n1,a\n", "ARFF"),
        (lambda: CLEAN.to_json(orient="records", date_format="iso", indent=2), "is a JSON array"),
        (lambda: make_csv().replace("plus", "x" * 2_000_000, 1), r"'plan' at line \d+ .* longer than the limit"),
        (lambda: make_csv() + "x" * 40_000_000, "a cell longer than the limit"),
        (lambda: 'churned,a\nno,x\n\nyes,"y\nno,z\n', "Line 4 .* quote that is never closed"),
        (lambda: "a,churned\n\n1,no\n  \n\n2\n", "Line 6 .* has 1 field where"),
        (lambda: "", "holds no rows"),
        (lambda: make_csv(CLEAN[:0]), "holds no rows"),
    ],
)
def test_invalid_or_ambiguous_file_error_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        load_source(write_file(content()))


def write_rows(rows, name, separator=","):
    """Write `rows`, which may differ in length, as a workbook or as delimited text."""
    if not name.endswith(".xlsx"):
        return write_file("\n".join(separator.join(map(str, row)) for row in rows), name)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    book.save(name)
    return name


FORMATS = [("rows.csv", separator) for separator in ",;\t|"] + [("rows.xlsx", None)]
TITLES = {
    "none": [],
    "narrower than the header": [["Export"], []],
    "wider than the header": [list("abcdefghijkl")],
    "only the target": [["label", "", ""]],
}


@pytest.mark.parametrize(("name", "separator"), FORMATS)
@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("unnamed_count", [0, 3])
def test_the_header_is_the_first_line_that_holds_the_target(name, separator, title, unnamed_count):
    rows = [["yes" if index % 3 else "no", index, *[""] * unnamed_count] for index in range(30)]
    rows[5][2:] = ["label", "second", "third"][:unnamed_count]
    header = [" LABEL", "amount", *[""] * unnamed_count]
    table = load_source(write_rows([*TITLES[title], header, *rows], name, separator), "label")
    assert table.frame.amount.tolist() == list(range(30))


@pytest.mark.parametrize(("name", "separator"), FORMATS)
def test_the_header_of_new_rows_holds_the_model_columns(name, separator):
    source = write_rows([["age", "in years"], ["plan", "age"], ["basic", 30]], name, separator)
    for expected in (["age", "plan"], ["age", "plan", "absent_id"]):
        frame = open_table(source, expected, None, lambda _: True)
        assert (list(frame), len(frame)) == (["plan", "age"], 1)
    source = write_rows([["Export"], ["age"], [30]], name, separator)
    assert list(open_table(source, ["age"], None, lambda _: True)) == ["age"]


@pytest.mark.parametrize(("name", "separator"), FORMATS)
def test_a_target_that_no_line_holds_is_named(name, separator):
    rows = [[0.5, 1], [1.5, 0]]
    with pytest.raises(InputError, match=r"no column '1' .* has no header"):
        load_source(write_rows(rows, name, separator), "1")
    source = write_rows([["Rows by label"], ["amount", "labels"], *rows], name, separator)
    with pytest.raises(InputError, match=r"no column 'label'.*Did you mean 'labels'"):
        load_source(source, "label")
    with pytest.raises(InputError, match=r"no column 'outcome'.*'amount', 'labels'"):
        load_source(source, "outcome")


def test_suggested_settings_resolve_the_errors():
    assert load_source(write_file("a;churned\n1,234;yes\n5,678;no\n"), decimal=",").frame.a.tolist() == [1.234, 5.678]
    assert load_source(write_file("a;churned\n1,234;yes\n5,678;no\n"), decimal=".").frame.a.tolist() == [1234, 5678]
    days = write_file("a,churned\n01/02/2024,yes\n03/02/2024,no\n")
    assert load_source(days, date_order="day-first").frame.a.dt.month.tolist() == [2, 2]
    assert load_source(CLEAN.assign(age=[*range(119), "old"]), category="age").frame.age.iloc[-1] == "old"


@pytest.mark.parametrize(("encoding", "word"), [("cp1250", "Łódź"), ("gbk", "北京"), (None, "Ã©\u0085\U0001f600x")])
def test_text_is_decoded_with_the_specified_encoding(encoding, word):
    assert (
        load_source(
            write_file(f"a,churned\n{word},yes\nb,no\n".encode(encoding or "utf-8")), encoding=encoding
        ).frame.a[0]
        == word
    )


def test_locale_is_inferred_per_column_and_shared_only_if_unanimous():
    rows = "eu;us;km;lat;churned\n13/01/2024;01/13/2024;2,5;2.5;yes\n02/03/2024;02/03/2024;1,234;1.234;no\n"
    second = load_source(write_file(rows)).frame.iloc[1]
    assert (second.eu.month, second.us.month, second.km, second.lat) == (3, 2, 1.234, 1.234)
    rows = "eu,us,open,churned\n13/01/2024,01/13/2024,02/03/2024,yes\n14/01/2024,01/14/2024,02/03/2024,no\n"
    assert load_source(write_file(rows.replace("01/13", "13/01").replace("01/14", "14/01"))).frame.open[0].month == 3
    with pytest.raises(InputError, match=r"'open' .* is ambiguous"):
        load_source(write_file(rows))
    assert load_source(write_file(rows), date_order="month-first").frame.iloc[0].dt.month.tolist() == [1, 1, 2]


def test_one_outlier_date_does_not_override_date_order():
    rows = CLEAN[:12].assign(joined=["13/01/2024", *(f"{month:02}/02/2024" for month in range(1, 12))])
    with pytest.raises(
        InputError, match=r"'joined' contains '01/02/2024'.* because the column also contains '13/01/2024'"
    ):
        load_source(rows, date_order="month-first")


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["0", "1"], ["a", "A"], ["NA", "EU"], ["False", "True"], [2, 7]])
def test_dataframe_labels_are_kept_verbatim(labels):
    frame = CLEAN.assign(churned=[labels[0], *labels] * 40)
    for source in (frame, frame.astype({"churned": "category"}), write_file(frame.to_parquet(), "rows.parquet")):
        table = load_source(source)
        assert [label["value"] for label in table.classes] == labels
        assert table.labels.tolist() == [0, 0, 1] * 40


@pytest.mark.parametrize(
    ("cells", "values"),
    [("0 0.0 1", [0, 1]), ("1.1 1.1 1.10", ["1.1", "1.10"]), ("01 01 1", ["01", "1"]), ("5% 5% 9%", ["5%", "9%"])],
)
def test_text_file_labels_become_numbers_only_if_lossless(cells, values):
    table = load_source(write_file(make_csv(CLEAN.assign(churned=cells.split() * 40))))
    assert [label["value"] for label in table.classes] == values
    assert table.labels.tolist() == [0, 0, 1] * 40


def test_many_numbered_classes_must_be_declared():
    frame = CLEAN.assign(churned=CLEAN.index % 30)
    assert (
        len(load_source(frame, category="churned").classes)
        == len(load_source(frame.astype({"churned": "category"})).classes)
        == 30
    )


def test_padded_counts_are_numbers_when_declared():
    assert load_source(write_file(make_csv()), number="code").frame.code[:2].tolist() == [7, 12]
    with pytest.raises(InputError, match="'city' contains 'Zürich'"):
        load_source(CLEAN, number="city")


def test_other_containers_give_the_clean_table():
    CLEAN.to_parquet("directory", partition_cols=["code", "churned"])
    sparse = CLEAN.astype({"calls": "Sparse[int]", "balance": "Sparse[float]", "paperless": "Sparse[bool]"})
    periods = CLEAN.assign(joined=CLEAN.joined.dt.to_period("D"))
    arrow = pa.Table.from_pandas(CLEAN)
    for source in ("directory", sparse, periods, arrow, arrow.to_reader(), arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        assert Digests.from_table(load_source(source)) == Digests.from_table(load_source(CLEAN))
    with pytest.raises(InputError, match=r"must hold one file.*'a.csv', 'b.csv'"):
        load_source(write_file(make_zip({"a.csv": make_csv(), "b.csv": make_csv()}), "two.zip"))


def test_binary_and_list_columns_are_excluded_except_binary_groups():
    frame = CLEAN.assign(key=[bytes([200, index % 7]) for index in range(120)], tags=[["a"], []] * 60)
    for source in (frame, write_file(frame.to_parquet(), "rows.parquet")):
        assert load_source(source).unusable == {"key": "binary", "tags": "lists"}
        assert Digests.from_table(load_source(source, drop="key")) == Digests.from_table(load_source(CLEAN))
        assert load_source(source, group="key").frame.key.nunique() == 7
        with pytest.raises(InputError, match="'tags' cannot be used"):
            load_source(source, keep="tags")


def test_workbook_ignores_formatted_empty_cells_and_rejects_uncomputed_formulas():
    CLEAN.to_excel("rows.xlsx", index=False)
    book = openpyxl.load_workbook("rows.xlsx")
    for row, column in ((1, 16384), (5000, 2)):
        book.active.cell(row, column).font = openpyxl.styles.Font(bold=True)
    book.save("rows.xlsx")
    assert Digests.from_table(load_source("rows.xlsx")) == Digests.from_table(load_source(CLEAN))
    book.active["B7"] = "=A7*2"
    book.save("rows.xlsx")
    with pytest.raises(InputError, match=r"B7 .* 'income', is a formula without a stored value"):
        load_source("rows.xlsx")
    assert len(load_source("rows.xlsx", drop="income").frame) == 120


def test_table_index_refers_to_the_source_rows():
    frame = CLEAN.assign(churned=CLEAN.churned.mask(CLEAN.index == 1))
    assert load_source(frame.set_axis(frame.index * 10)).index[:2].tolist() == [0, 20]
    assert load_source(write_file(make_csv(frame).replace("\n", "\n,,,,,,,,,,\n\n", 1))).index[:2].tolist() == [1, 3]


def test_row_limit_is_checked_before_full_decompression(monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "rows", 1000)
    cut_short = gzip.compress(b"a,churned\n" + b"1,0\n" * 10_000_000, 1)[:-100]
    with pytest.raises(InputError, match="limit of 1,000 rows"):
        load_source(write_file(cut_short, "rows.csv.gz"))


def load_with_test_file(text, **settings):
    return load_table({Origin.MAIN: CLEAN, Origin.TEST_DATA: write_file(text)}, Settings(target="churned", **settings))[
        0
    ]


def test_test_file_with_ambiguous_locale_is_rejected():
    with pytest.raises(InputError, match=r"'02/01/2023' at line 3, which is ambiguous"):
        load_with_test_file(make_csv(CLEAN[:5], date_format="%d/%m/%Y"))
    with pytest.raises(InputError, match=r"'1,234' at line 2, which is ambiguous"):
        load_with_test_file(make_csv(CLEAN[:5].assign(income="1,234", usage=1, balance=2)))
    for text, settings in (
        (make_csv(CLEAN[:5], date_format="%d/%m/%Y"), {"date_order": "day-first"}),
        (make_csv(CLEAN[:20], date_format="%d/%m/%Y"), {}),
    ):
        assert set(load_with_test_file(text, **settings).frame.joined[120:].dt.month) == {1}


@pytest.mark.parametrize("role", ["category", "drop", "group"])
def test_a_code_column_may_hold_letters_in_the_test_file_alone(role):
    table = load_with_test_file(make_csv(CLEAN[:2].assign(calls=["K9", "2"])), **{role: "calls"})
    assert table.frame.calls.tolist() == [*CLEAN.calls.astype(str), "K9", "2"]


def test_large_ids_are_never_rounded():
    main, settings = CLEAN.assign(shop=2**60 + CLEAN.index % 2), Settings(target="churned", category="shop")
    table, _ = load_table({Origin.MAIN: main, Origin.TEST_DATA: CLEAN.assign(shop=np.nan)}, settings)
    assert set(table.frame.shop.dropna()) == {2**60, 2**60 + 1}
    with pytest.raises(InputError, match=r"In `test_data`: .*'shop' .* too large"):
        load_table({Origin.MAIN: main, Origin.TEST_DATA: main.astype({"shop": float})}, settings)


@pytest.mark.parametrize("name", ["absent.csv", "broken.xlsx", "broken.parquet", "broken.csv.gz", "broken.jsonl"])
def test_unreadable_file_error_names_the_file(name):
    if name != "absent.csv":
        write_file(b"PK\x03\x04 not what it says", name)
    with pytest.raises(InputError, match=name):
        load_source(name)


@pytest.mark.parametrize("what", ["rows", "columns", "cells", "bytes unpacked"])
def test_input_over_a_limit_is_rejected(what, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, what, 5)
    with pytest.raises(InputError, match=f"limit of 5 {what}"):
        load_source(write_file(gzip.compress(make_csv().encode()), "rows.csv.gz"))


def test_numbers_declared_categorical_stay_categories():
    table, settings = load_table({Origin.MAIN: CLEAN.astype({"calls": "category"})}, Settings(target="churned"))
    assert choose_features(table.frame, RoleOptions(category=settings.category)).features["calls"] == "category"
    stored = write_file(CLEAN.astype({"calls": "category"}).to_parquet(), "rows.parquet")
    assert load_table({Origin.MAIN: stored}, Settings(target="churned"))[1].category == ("calls",)
    assert Digests.from_table(table) == Digests.from_table(load_source(CLEAN))


def test_unlabeled_rows_are_counted_and_excluded():
    table = load_source(CLEAN.assign(churned=CLEAN.churned.mask(CLEAN.index < 7)))
    assert (len(table.frame), table.unlabeled_count) == (113, 7)


@pytest.mark.parametrize(("positive", "expected"), [(None, 1), ("0", 0), ("0.0", 0), (1, 1)])
def test_the_positive_label_is_the_rarer_unless_named(positive, expected):
    frame = CLEAN.assign(churned=(CLEAN.churned == "yes").astype(int))
    assert load_source(frame, positive=positive).classes[1]["value"] == expected


def test_column_roles_are_inferred_and_can_be_overridden():
    frame = CLEAN.assign(
        row=range(120),
        ref=[f"{n * 7919:x}z" for n in range(120)],
        note=[f"call {n} back" for n in range(120)],
        one=1,
        none=None,
    )
    roles = choose_features(load_source(frame).frame, RoleOptions())
    kinds = roles.features
    assert roles.excluded == {
        "row": "row counter",
        "ref": "identifier",
        "note": "free text",
        "one": "constant",
        "none": "empty",
    }
    assert (kinds["joined"], kinds["code"], kinds["paperless"]) == ("date", "category", "number")
    kinds = choose_features(
        load_source(frame).frame, RoleOptions(keep=["row"], category=["calls"], drop=["age"])
    ).features
    assert (kinds["row"], kinds["calls"], "age" in kinds) == ("number", "category", False)


def test_text_columns_have_over_50_levels_that_are_phrases_or_mostly_unique():
    def make_levels(template, count):
        return [template.format(index % count) for index in range(120)]

    columns = {
        "phrases": make_levels("call {}", 51),
        "few_phrases": make_levels("call {}", 50),
        "unique": make_levels("c{}", 61),
        "repeated": make_levels("c{}", 60),
    }
    table = load_source(CLEAN.assign(**columns))
    schema = table.build_schema(dict.fromkeys(columns, "category") | {"income": "number"}, table.frame)
    assert find_text_columns(read_rows(schema, table.frame), schema) == {"phrases", "unique"}


def test_target_leaks_are_detected():
    frame = make_customer_frame()
    labels = (frame.pop("churned") == "yes").to_numpy().astype(int)
    leaks = {
        "refund": labels * 50 + frame.usage,
        "status": np.where(labels, "closed", "open"),
        "left": frame.usage.where(labels == 1),
    }
    assert set(find_target_leaks(frame.assign(**leaks), labels, 2)) == set(leaks)


@pytest.mark.system
@needs_real_data
@pytest.mark.parametrize(
    ("name", "target", "rows", "n_classes", "numbers", "no_features"),
    [
        ("prf_accidents_2024.csv", "classificacao_acidente", 10_988, 3, ["km", "latitude"], ["id"]),
        ("default of credit card clients.xlsx", "default payment next month", 30_000, 2, ["AGE"], ["ID"]),
        ("kidney_disease.csv", "classification", 400, 2, ["pcv", "wc"], ["id"]),
        ("titanic.csv", "Survived", 891, 2, ["Age"], ["PassengerId", "Name", "Ticket"]),
    ],
)
def test_real_messy_files(name, target, rows, n_classes, numbers, no_features):
    table = load_source(DATA / "messy" / name, target, encoding="cp1252" if name.startswith("prf") else None)
    roles = choose_features(table.frame, RoleOptions())
    assert (len(table.frame) + table.unlabeled_count, len(table.classes)) == (rows, n_classes)
    assert {roles.features[column] for column in numbers} == {"number"}
    assert set(no_features) <= set(roles.excluded)


@needs_real_data
def test_two_tables_in_one_file_are_refused_at_the_line():
    with pytest.raises(InputError, match="line 126,"):
        load_source(DATA / "messy" / "algerian_forest_fires.csv", "Classes")
