"""Dependent rows never cross a boundary, unless `random_split=True`."""

import numpy as np
import pandas as pd
import pytest

from guard_support import make_snapshots, seal_frame
from sealtune import InputError, tune
from sealtune.guard.ledger import Ledger
from support import DATA, make_customer_frame, needs_real_data

TABLE = make_customer_frame().assign(shop=np.arange(1000) % 50, day=pd.date_range("2020-01-01", periods=1000))
PANEL = pd.concat(make_snapshots(10))


def iter_boundaries(outcome):
    """Yield the training rows and the scored rows, for the test and for each fold."""
    development = outcome.sealed.development
    yield development.frame, outcome.sealed_table.frame[outcome.sealed_table.partitions == 2]
    for fold in development.folds:
        yield development.frame.iloc[fold.train], development.frame.iloc[fold.validation]


@pytest.mark.parametrize("kind", [{}, {"group": "shop"}, {"time": "day"}, {"group": "shop", "time": "day"}, "files"])
def test_duplicates_never_cross_a_boundary_even_if_metadata_differs(kind):
    random = np.random.default_rng(0)
    rows = pd.concat([TABLE, TABLE.sample(150, random_state=0)]).sample(frac=1, random_state=0, ignore_index=True)
    rows = rows.assign(
        record=[random.bytes(16).hex() for _ in rows.index],
        shop=random.integers(60, size=len(rows)),
        day=pd.date_range("2020-01-01", periods=len(rows)),
    )
    if kind == "files":
        outcome = seal_frame(rows[:750], validation_data=rows[750:950], test_data=rows[950:], drop=["shop", "day"])
    else:
        outcome = seal_frame(rows, drop=["shop", "day"], **kind)
    for train, scored in iter_boundaries(outcome):
        assert len(scored)
        assert not set(train.income + train.usage) & set(scored.income + scored.usage)


def test_group_and_time_constraints_both_hold():
    outcome = seal_frame(PANEL, group="customer", time="month", gap="32d")
    for train, scored in iter_boundaries(outcome):
        assert not set(train.customer) & set(scored.customer)
        assert scored.month.min() - train.month.max() > pd.Timedelta("32D")
    assert len(outcome.test) == pytest.approx(400 / 3, abs=8)


@pytest.mark.parametrize("copies", [1, 24])
def test_an_oversampled_row_counts_once(copies):
    positives = TABLE[TABLE.churned == "yes"]
    outcome = seal_frame(pd.concat([TABLE, *[positives] * copies]).assign(row=lambda t: range(len(t))), positive="yes")
    assert outcome.sealed.test_counts[1] == pytest.approx(len(positives) / 5, abs=1)
    assert sum(outcome.sealed.test_counts) + len(outcome.sealed.development.frame) == len(TABLE)
    assert f"{copies * len(positives):,} copies are excluded" in " ".join(outcome.sealed.development.notices)


def test_duplicates_in_every_class_are_not_oversampling():
    outcome = seal_frame(pd.concat([TABLE, TABLE[:500]], ignore_index=True))
    assert len(outcome.test) + len(outcome.development) == 1500


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"validation_data": TABLE[:200]}, {}, "rows of `validation_data` are also among the training rows"),
        ({"validation_data": TABLE[800:]}, {"group": "shop"}, "`validation_data` have a 'shop'"),
        ({"test_data": TABLE[800:]}, {"group": "shop"}, "`test_data` have a 'shop'"),
        ({"test_data": TABLE[800:].assign(day=TABLE.day[400])}, {"time": "day"}, "399 training rows are later"),
    ],
)
def test_files_that_share_dependent_rows_are_refused(files, settings, message):
    with pytest.raises(InputError, match=message):
        seal_frame(TABLE[:800], **files, **settings)
    assert not Ledger().list_split_names()


def test_gap_applies_before_validation_and_test_files():
    outcome = seal_frame(TABLE[:600], validation_data=TABLE[600:800], test_data=TABLE[800:], time="day", gap="30d")
    assert [scored.day.min() - train.day.max() for train, scored in iter_boundaries(outcome)] == [
        pd.Timedelta("31D")
    ] * 2


def make_series():
    drifting = pd.Series(np.random.default_rng(0).normal(size=1000)).rolling(30, min_periods=1).mean()
    return TABLE.assign(usage=drifting, churned=drifting > 0.1)


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        (PANEL, "`group='customer'`"),
        (PANEL.rename(columns={"customer": "ref"}), "`group='ref'`"),
        (make_series(), "`time='day'`"),
        (make_series().sample(frac=1, random_state=0), "`time='day'`"),
    ],
    ids=["panel", "panel without an id-like name", "series", "shuffled series"],
)
def test_dependent_rows_stop_a_random_split_before_anything_is_sealed(table, advice):
    with pytest.raises(InputError, match=f"{advice}.*`random_split=True`"):
        seal_frame(table)
    assert not Ledger().list_split_names()
    assert seal_frame(table, random_split=True).test


@pytest.mark.parametrize(
    "table",
    [
        TABLE.rename(columns={"shop": "shop_id"}),
        TABLE.assign(shop=TABLE.shop.map("s{}".format), churned=TABLE.shop % 5 == 0),
        TABLE.assign(day=TABLE.day.to_numpy()[np.random.default_rng(0).permutation(1000)]).assign(
            churned=lambda t: t.day.dt.year == 2020
        ),
    ],
    ids=["uncorrelated id", "predictive category", "predictive date"],
)
def test_predictive_feature_is_not_reported_as_dependence(table):
    assert seal_frame(table).test


@needs_real_data
@pytest.mark.parametrize(
    ("name", "target", "advice"), [("occupancy", "Occupancy", "`time='date'`"), ("vowel0", "Class", "`group='Speaker")]
)
def test_real_tables_with_dependent_rows_are_rejected(name, target, advice):
    with pytest.raises(InputError, match=advice):
        seal_frame(pd.read_csv(DATA / "tables" / f"{name}.csv"), target)


def make_sensor_frame(row_count=1500):
    """Return random walks, with labels that last 30 rows and are independent of them."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame(random.normal(size=(row_count, 5)).cumsum(axis=0)).add_prefix("sensor")
    return frame.assign(churned=np.arange(row_count) // 30 % 3 == 0)


def make_country_frame():
    """Return 15 noisy measurements of each of 40 countries, whose label is independent of the measurements."""
    random = np.random.default_rng(2)
    countries = np.repeat(np.arange(40), 15)
    frame = pd.DataFrame(random.normal(size=(40, 5))[countries] + random.normal(0, 0.25, (600, 5))).add_prefix("x")
    names = np.array([first + second for first in "BCDFG" for second in "aeiouyrl"])
    return frame.assign(country=names[countries], churned=countries % 3 == 0)


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0, ignore_index=True)


SENSORS, COUNTRIES = make_sensor_frame(), make_country_frame()
HOURS = pd.date_range("2024-01-01", periods=len(SENSORS), freq="h")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (COUNTRIES, "`group='country'`"),
        (shuffle_rows(COUNTRIES), "`group='country'`"),
        (shuffle_rows(COUNTRIES).set_index("country"), "`group='country'`"),
        (COUNTRIES.drop(columns="country"), "consecutive rows"),
        (SENSORS, "consecutive rows"),
        (SENSORS.sort_values("churned", kind="stable", ignore_index=True), "consecutive rows"),
        (shuffle_rows(SENSORS.assign(elapsed=np.arange(1500) / 7)), "`time='elapsed'`"),
        (SENSORS.set_axis(HOURS.rename("taken")).sample(frac=1, random_state=0), "`time='taken'`"),
        (SENSORS.set_axis(HOURS.to_period()), r"`time='index'`.*`reset_index\(\)`"),
    ],
)
def test_large_leak_is_detected_without_a_conventional_column_name(table, message):
    with pytest.raises(InputError, match=message):
        seal_frame(table)


def test_overlapping_windows_stop_a_random_split():
    windows = np.lib.stride_tricks.sliding_window_view(SENSORS.drop(columns="churned").to_numpy(), 20, axis=0)
    labels = SENSORS.churned.to_numpy()[19:]
    with pytest.raises(InputError, match=r"consecutive rows.*\(inputs, labels, frame\)"):
        tune((windows, labels), dry_run=True)
    times = pd.DataFrame({"start": np.arange(len(labels))})
    assert tune((windows, labels, times), time="start", gap=20, dry_run=True).split == "time"


def make_product_frame():
    """Return independent rows whose label follows a category of 60 levels, which also has a numeric code."""
    random = np.random.default_rng(3)
    products = random.integers(60, size=1000)
    frame = TABLE[["income", "usage"]].assign(product=[f"p{code}" for code in products])
    return frame.assign(barcode=random.permutation(60)[products], churned=products % 3 == 0)


PRODUCTS = make_product_frame()
INDEPENDENT = TABLE.drop(columns=["shop", "day"])


@pytest.mark.parametrize(
    ("table", "sort_keys"),
    [
        (INDEPENDENT, ["churned"]),
        (INDEPENDENT, ["usage"]),
        (INDEPENDENT, ["churned", "usage"]),
        (INDEPENDENT[["usage", "calls"]].assign(churned=np.sin(12 * INDEPENDENT.usage) > 0.3), ["usage"]),
        (INDEPENDENT.assign(churned=pd.qcut(INDEPENDENT.usage, 50).astype(str)), ["churned"]),
        (PRODUCTS, []),
        (PRODUCTS, ["product"]),
        (PRODUCTS, ["churned", "product"]),
    ],
)
def test_sorted_table_of_independent_rows_is_split_at_random(table, sort_keys):
    assert len(seal_frame(table.sort_values(sort_keys, ignore_index=True)).test) == pytest.approx(200, abs=10)


def test_index_that_repeats_after_concatenation_is_not_a_group():
    halves = [half.sort_values("income", ignore_index=True) for half in (INDEPENDENT[:500], INDEPENDENT[500:])]
    assert sum(seal_frame(pd.concat(halves)).sealed.test_counts) == pytest.approx(200, abs=2)


def test_panel_with_a_small_leak_is_detected_by_its_layout():
    panel = COUNTRIES.assign(x0=np.where(COUNTRIES.churned, 9, 0) + COUNTRIES.x0)  # this feature predicts the label
    assert seal_frame(panel).test
    with pytest.raises(InputError, match="`group='country'`"):
        seal_frame(panel.assign(wave=np.arange(600) % 15))
