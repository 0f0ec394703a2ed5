"""The guard matches transformed rows of a recorded table, and does not match new rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter, zoom

from guard_support import make_category_frame, make_more_rows, seal_frame, spend_test
from sealtune import RefusedError
from sealtune.data.arrays import load_arrays
from sealtune.data.table import Origin
from sealtune.guard.ledger import Ledger
from sealtune.guard.sealing import preview_split, seal_table
from sealtune.settings import Settings
from sealtune.splits.hashing import HashedTable, hash_values
from support import DATA, make_customer_frame, needs_real_data

TABLE = make_customer_frame()
NUMBERS = ["age", "income", "usage", "calls", "balance"]


def rename_features(frame):
    return frame.rename(columns={name: f"c{index}" for index, name in enumerate(frame) if name != "churned"})


def standardize_numbers(frame):
    numbers = frame.select_dtypes("number")
    return frame.assign(**(numbers - numbers.mean()) / numbers.std())


def embed_features(frame):
    """Return a random nonlinear projection, in which no column is a function of a single input column."""
    inputs = standardize_numbers(pd.get_dummies(frame.drop(columns="churned").fillna(0)).astype(float))
    return np.tanh(inputs @ np.random.default_rng(0).normal(size=(inputs.shape[1], 5)) / 3).join(frame.churned)


SAME_ROWS = {
    "unchanged": lambda t: t,
    "rows shuffled": lambda t: t.sample(frac=1, random_state=1),
    "columns reordered": lambda t: t[t.columns[::-1]],
    "columns renamed": rename_features,
    "renamed, reordered and shuffled": lambda t: rename_features(t[t.columns[::-1]]).sample(frac=1, random_state=2),
    "integers as floats": lambda t: t.astype({"age": float, "calls": float}),
    "float32": lambda t: t.astype({"income": "float32", "usage": "float32"}),
    "labels re-encoded": lambda t: t.assign(churned=(t.churned == "yes").astype(int)),
    "labels inverted": lambda t: t.assign(churned=t.churned.map({"yes": "no", "no": "yes"})),
    "features added": lambda t: t.assign(ratio=t.income / t.age, square=t.usage**2),
    "a counter added": lambda t: t.sample(frac=1, random_state=3).assign(row=range(len(t))),
    "the best column dropped": lambda t: t.drop(columns="income"),
    "three columns dropped": lambda t: t.drop(columns=["balance", "age", "plan"]),
    "two columns rescaled": lambda t: t.assign(income=np.log(t.income), balance=t.balance / 1000),
    "all standardized": standardize_numbers,
    "imputed and one-hot": lambda t: pd.get_dummies(t.fillna(0), columns=["plan"]),
    "embedded": embed_features,
    "cells corrected": lambda t: t.assign(income=t.income.mask(t.index % 20 == 0, 1.0)),
    "labels corrected": lambda t: t.assign(churned=t.churned.mask(t.index % 30 == 0, "yes")),
}
OTHER_ROWS = {
    "rows appended": lambda t: make_more_rows(t, make_customer_frame(300, seed=1)),
    "grown tenfold": lambda t: make_more_rows(t, make_customer_frame(9000, seed=1)),
    "rows removed": lambda t: t[t.index % 10 != 0],
    "a small subset": lambda t: t.sample(150, random_state=0),
    "standardized, shuffled and cut": lambda t: standardize_numbers(t.sample(frac=0.8, random_state=4)),
    "undersampled and standardized": lambda t: standardize_numbers(t[(t.churned == "yes") | (t.index % 3 == 0)][::-1]),
    "a renamed subset with a new feature": lambda t: rename_features(
        t.sample(500, random_state=0).assign(new=t.age * 2)
    ),
    "oversampled": lambda t: pd.concat([t, *[t[t.churned == "yes"]] * 3]),
}
CHANGES = SAME_ROWS | OTHER_ROWS


@pytest.mark.system
@pytest.mark.parametrize("change", CHANGES)
def test_transformed_rows_keep_their_partition_and_stay_spent(change):
    first, changed = seal_frame(TABLE), CHANGES[change](TABLE)
    second = seal_frame(changed, seed=7)
    assert not second.is_refused
    assert second.test & set(TABLE.index) == first.test & set(changed.index)
    spend_test(first)
    assert seal_frame(changed).is_refused


@pytest.mark.system
@pytest.mark.parametrize("change", CHANGES)
def test_transform_after_the_test_is_refused(change):
    spend_test(seal_frame(TABLE))
    assert seal_frame(CHANGES[change](TABLE)).is_refused


@pytest.mark.parametrize("change", ["rows shuffled", "renamed, reordered and shuffled", "labels inverted", "float32"])
def test_another_ledger_seals_the_same_rows(change, tmp_path):
    assert seal_frame(CHANGES[change](TABLE), ledger=tmp_path / "other", seed=3).test == seal_frame(TABLE).test


STEPS = {
    "one-hot": lambda t: pd.get_dummies(t, columns=["plan"], drop_first=True, dtype=float),
    "label encoded": lambda t: t.assign(plan=pd.factorize(t.plan)[0]),
    "imputed": lambda t: t.fillna({"balance": 0}),
    "scaled": standardize_numbers,
    "rounded": lambda t: t.round(1),
    "prefixed": lambda t: t.rename(columns=lambda name: name if name == "churned" else f"num__{name}"),
    "shuffled": lambda t: t.sample(frac=1, random_state=0),
}


@pytest.mark.system
@pytest.mark.parametrize("seed", range(8))
def test_combined_preprocessing_does_not_allow_a_second_test(seed):
    first, random = spend_test(seal_frame(TABLE)), np.random.default_rng(seed)
    table = TABLE[random.random(len(TABLE)) < 0.9]
    for step in [random.choice(list(STEPS)[:2]), *(step for step in list(STEPS)[2:] if random.random() < 0.7)]:
        table = STEPS[step](table)
    second = seal_frame(table)
    assert second.is_refused
    assert len(second.test ^ (first.test & set(table.index))) < 0.02 * len(table)
    with pytest.raises(RefusedError, match="Too few unused rows"):
        seal_frame(table, fresh_test=True)


def test_raw_table_matches_its_encoded_record():
    spend_test(seal_frame(standardize_numbers(pd.get_dummies(TABLE, columns=["plan"], dtype=float))))
    assert seal_frame(TABLE.sample(frac=0.9, random_state=0)).is_refused


@pytest.mark.parametrize(
    "rows",
    [lambda t: t[1:], lambda t: t[300:700], lambda t: t.sample(frac=0.85, random_state=0).sort_index()],
    ids=["first removed", "contiguous block", "random subset"],
)
def test_rows_match_by_order_after_every_column_changed(rows):
    spend_test(seal_frame(TABLE))
    assert seal_frame(embed_features(rows(TABLE))).is_refused
    assert not seal_frame(embed_features(rows(make_customer_frame(seed=1)))).is_refused


@pytest.mark.parametrize("labels", [np.arange(1000) >= 800, np.arange(1000) % 5 == 0], ids=["sorted", "periodic"])
def test_sorted_or_periodic_labels_do_not_cause_a_match(labels):
    def make_table(seed):
        return make_customer_frame(seed=seed).assign(churned=labels)

    spend_test(seal_frame(make_table(0).assign(key=range(1000)), id="key"))
    assert not seal_frame(make_table(1).assign(key=range(1000)), id="key").is_refused
    assert not seal_frame(make_table(2)[:900]).is_refused
    assert seal_frame(embed_features(make_table(0))).is_refused


@pytest.mark.parametrize("noise", [0, 0.05])
def test_correlated_columns_do_not_cause_a_match(noise):
    def make_table(seed, n):
        x, other = np.random.default_rng(seed).normal(size=(2, n))
        return pd.DataFrame({"x": x, "y": 2 * x + noise * other, "churned": x > 0.8})

    spend_test(seal_frame(make_table(0, 400)))
    assert not seal_frame(make_table(1, 400)).is_refused


def test_tables_sorted_by_a_predictive_column_do_not_match_as_subsequences():
    def make_table(seed, n):
        return make_customer_frame(n, seed).sort_values("usage", ignore_index=True)

    spend_test(seal_frame(make_table(0, 1500)))
    assert not any(seal_frame(embed_features(make_table(seed, n))).is_refused for seed, n in ((1, 800), (2, 2900)))


def test_renumbered_ids_do_not_prevent_a_match():
    first = spend_test(seal_frame(TABLE.assign(key=range(1000)), id="key"))
    second = seal_frame(TABLE.sample(frac=0.9, random_state=0).drop(columns="age").assign(key=range(900)), id="key")
    assert second.is_refused
    assert second.test <= first.test


@pytest.mark.system
def test_wide_arrays_match_after_rescaling_and_shuffling():
    random = np.random.default_rng(0)
    images = pd.DataFrame(random.random((300, 500))).add_prefix("x").join(TABLE.churned)
    spend_test(seal_frame(images))
    assert seal_frame(standardize_numbers(images.sample(frac=0.9, random_state=0))).is_refused


def make_wide_frame(seed, level_count):
    """Return 1,200 rows of 60 columns with `level_count` levels each. The last three columns predict the label."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(level_count, size=(1200, 60))).add_prefix("q")
    risk = standardize_numbers(frame[["q57", "q58", "q59"]]) @ [0.5, 1.0, 1.5]
    return frame.assign(churned=risk + random.logistic(size=len(frame)) > 2)


@pytest.mark.system
@pytest.mark.parametrize("level_count", [3, 1000], ids=["no rare rows", "distinct rows"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.sample(frac=1, random_state=0),
        lambda t: standardize_numbers(t.sample(frac=0.9, random_state=0)),
        lambda t: rename_features(standardize_numbers(t.sample(frac=1, random_state=0))),
    ],
    ids=["shuffled", "standardized and cut", "standardized and renamed"],
)
def test_few_selected_columns_match_the_same_rows_and_no_other_rows(level_count, change):
    selected = ["q20", "q41", "q57", "q58", "q59", "churned"]
    spend_test(seal_frame(make_wide_frame(0, level_count)))
    assert not seal_frame(change(make_wide_frame(1, level_count)[selected])).is_refused
    changed = change(make_wide_frame(0, level_count)[selected])
    assert seal_frame(changed).is_refused
    with pytest.raises(RefusedError, match="Too few unused rows"):
        seal_frame(changed, fresh_test=True)


def test_coarse_numeric_columns_match_without_the_text_columns():
    def make_table(seed):
        numbers = make_customer_frame(600, seed)[["age", "calls"]]
        return make_category_frame(600, levels=5, columns=8, seed=seed).join(numbers)

    spend_test(seal_frame(make_table(0)))
    for seed, is_refused in ((1, False), (0, True)):
        changed = make_table(seed)[["age", "calls", "churned"]].sample(frac=1, random_state=0)
        assert seal_frame(changed).is_refused == is_refused


def test_tables_that_were_deduplicated_separately_do_not_match():
    def make_table(seed):
        return make_category_frame(700, levels=4, columns=4, seed=seed).drop_duplicates()

    spend_test(seal_frame(make_table(0)))
    assert not seal_frame(make_table(1)).is_refused


@pytest.mark.system
@pytest.mark.parametrize("rows", [np.arange(100), np.arange(92)[::-1]], ids=["in class order", "reversed and cut"])
@pytest.mark.parametrize("size", [13, 92], ids=["every pixel is a column", "sampled pixels"])
def test_resized_images_match_and_other_images_do_not(rows, size, tmp_path):
    def make_images(seed):
        noise = np.random.default_rng(seed).normal(size=(100, 3, size, size))
        return gaussian_filter(noise, (0, 0, 1, 1)).astype(np.float32)

    def is_test_available(images):
        resized = zoom(images[rows], (1, 1, 0.7, 0.6), order=1).transpose(0, 2, 3, 1)
        return preview_split(*load_arrays({Origin.MAIN: (resized, labels[rows])}, settings), Ledger()).test_available

    labels, settings = np.arange(100) >= 60, Settings(target="label")
    with seal_table(*load_arrays({Origin.MAIN: (make_images(0), labels)}, settings), Ledger(), tmp_path / "a") as seal:
        pass
    spend_test(SimpleNamespace(sealed=seal))
    assert not is_test_available(make_images(0))
    assert is_test_available(make_images(1))


def test_renamed_target_matches_and_different_target_does_not():
    spend_test(seal_frame(TABLE))
    assert seal_frame(TABLE.rename(columns={"churned": "left"}), target="left").is_refused
    assert seal_frame(TABLE.assign(left=TABLE.churned == "yes"), target="left", drop="churned").is_refused
    assert not seal_frame(TABLE, target="paperless").is_refused


def test_development_rows_of_a_tested_table_cannot_be_tested():
    assert seal_frame(TABLE.loc[sorted(spend_test(seal_frame(TABLE)).development)]).is_refused


def test_rows_are_tracked_through_incremental_changes_to_every_column():
    first, table = seal_frame(TABLE), TABLE
    for name in NUMBERS:
        table = table.assign(**{name: np.random.default_rng(len(name)).normal(size=len(table)) + table[name]})
        assert seal_frame(table).test == first.test
    spend_test(first)
    assert seal_frame(table).is_refused


@pytest.mark.system
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: make_customer_frame(seed=seed),
        lambda seed: make_customer_frame(seed=seed).assign(row=range(1000), ref=[f"C{n}" for n in range(1000)]),
        lambda seed: make_customer_frame(seed=seed)[["age", "calls", "plan", "churned"]].assign(row=range(1000)),
        lambda seed: make_category_frame(2000, levels=4, columns=6, seed=seed),
        lambda seed: make_category_frame(2000, levels=3, columns=12, seed=seed),
        lambda seed: make_category_frame(2000, levels=2, columns=4, seed=seed),
    ],
    ids=["numbers", "with counters", "coarse", "many coincide", "few coincide", "no rare rows"],
)
def test_new_rows_from_the_same_source_are_allowed_and_the_same_rows_are_not(make):
    spend_test(seal_frame(make(0)))
    for seed in range(1, 4):
        fresh = seal_frame(make(seed))
        assert not fresh.is_refused
        assert len(fresh.test) == pytest.approx(0.2 * len(make(seed)), rel=0.05)
    assert seal_frame(rename_features(make(0).sample(frac=1, random_state=0)).assign(extra=1.5)).is_refused


def test_other_visits_of_the_same_patients_are_new_rows():
    random = np.random.default_rng(0)
    patients = make_category_frame(300, levels=12, columns=4, seed=0)
    visits = patients.loc[patients.index.repeat(3)].assign(visit=["a", "b", "c"] * 300).reset_index(drop=True)
    is_old = random.random(len(visits)) < 0.5
    spend_test(seal_frame(visits[is_old], random_split=True))
    assert not seal_frame(visits[~is_old], random_split=True).is_refused
    assert seal_frame(visits[is_old].sample(frac=0.8, random_state=0).drop(columns="visit")).is_refused


def test_few_spent_rows_in_a_new_table_move_to_development():
    spent_rows = sorted(spend_test(seal_frame(TABLE)).test)[:2]
    fresh = seal_frame(make_more_rows(TABLE.loc[spent_rows], make_customer_frame(seed=1).set_axis(range(1000))))
    assert not fresh.is_refused
    assert set(spent_rows) <= fresh.development


def test_rows_match_by_id_after_every_feature_changed():
    table = TABLE.assign(key=np.arange(1000) + 2**60)
    first = spend_test(seal_frame(table, id="key"))
    rebuilt = make_customer_frame(seed=5).assign(key=table.key, churned=table.churned).sample(frac=1, random_state=0)
    assert seal_frame(rebuilt, id="key").test == first.test
    assert seal_frame(rebuilt, id="key").is_refused
    assert seal_frame(TABLE).is_refused
    assert not seal_frame(make_customer_frame(seed=6).assign(key=table.key), id="key").is_refused


def test_ledger_stores_no_cell_value_and_no_single_cell_hash():
    seal_frame(TABLE.assign(secret=[f"patient {n * 7919}" for n in range(1000)]))
    ledger = Ledger()
    (name,) = ledger.list_split_names()
    assert b"patient" not in ledger.get_split_path(name).read_bytes()
    assert all(len(group.columns) > 1 for group in ledger.read_split(name).header.groups)
    assert not np.isin(
        [hash_values(TABLE.income), HashedTable(TABLE).hash_rows(["income"])], ledger.read_split(name).keys
    ).any()


@needs_real_data
def test_the_halves_of_mammography_are_different_tables():
    table = pd.read_csv(DATA / "tables" / "mammography.csv").sample(frac=1, random_state=0)
    first = spend_test(seal_frame(table[:5600], target="class"))
    assert len(first.test) == pytest.approx(1120, abs=5)
    assert not seal_frame(table[5600:], target="class").is_refused
    assert seal_frame(table[:5600].drop(columns="attr1"), target="class").is_refused


@pytest.mark.system
@needs_real_data
@pytest.mark.parametrize(
    ("name", "target", "dropped"),
    [
        ("online_shoppers", "Revenue", ["ProductRelated_Duration", "Month"]),
        ("credit_g", "class", ["credit_amount", "purpose"]),
        ("telco_churn", "Churn", ["customerID", "TotalCharges"]),
        ("adult", "income", ["fnlwgt"]),
        ("hypothyroid", "sick", ["TSH", "age"]),
    ],
)
def test_real_tables_keep_sealed_rows_after_dropping_high_entropy_columns(name, target, dropped):
    table = pd.read_csv(DATA / "tables" / f"{name}.csv")
    half, other_half = table[::2], table[1::2]
    first = spend_test(seal_frame(half, target))
    second = seal_frame(half.drop(columns=dropped), target)
    assert second.is_refused
    assert second.test == first.test
    assert not seal_frame(other_half, target).is_refused
