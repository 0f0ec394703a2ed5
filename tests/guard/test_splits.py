import numpy as np
import pandas as pd
import pytest

from guard_support import make_more_rows, seal_frame, spend_test
from sealtune import InputError, RefusedError
from sealtune.guard.ledger import Ledger
from support import make_customer_frame

TABLE = make_customer_frame().assign(shop=np.arange(1000) % 50, day=pd.date_range("2020-01-01", periods=1000))
NEXT_MONTH = make_customer_frame(400, seed=1).assign(
    shop=np.arange(400) % 40 + 30, day=pd.date_range("2023-01-01", periods=400)
)
GROWN = make_more_rows(TABLE, NEXT_MONTH)
NEW = set(GROWN.index) - set(TABLE.index)


def get_values(frame, rows, column):
    return frame.loc[sorted(rows), column]


def get_fold_values(outcome, column):
    cells = outcome.sealed.development.frame[column]
    return [(cells.iloc[fold.train], cells.iloc[fold.validation]) for fold in outcome.sealed.development.folds]


def test_20_percent_of_each_class_and_stratum_is_sealed_including_new_rows():
    first = seal_frame(TABLE, stratify="plan")
    counts = TABLE.assign(sealed=TABLE.index.isin(first.test)).groupby(["churned", "plan"]).sealed.agg(["sum", "size"])
    assert (abs(counts["sum"] - 0.2 * counts["size"]) <= 0.5).all()
    assert len(seal_frame(GROWN).test & NEW) == pytest.approx(80, abs=1)


def test_folds_cover_every_row_once_and_follow_the_seed():
    folds, other = seal_frame(TABLE).sealed.development.folds, seal_frame(TABLE, seed=1).sealed.development.folds
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(800))
    assert not np.array_equal(folds[0].validation, other[0].validation)


def test_groups_stay_intact_and_new_rows_inherit_their_partition():
    first, grown = seal_frame(TABLE, group="shop"), seal_frame(GROWN, group="shop")
    assert get_values(TABLE, first.test, "shop").nunique() == pytest.approx(10, abs=1)
    assert first.test == grown.test - NEW
    assert not set(get_values(GROWN, grown.test, "shop")) & set(get_values(GROWN, grown.development, "shop"))
    assert all(not set(train) & set(validation) for train, validation in get_fold_values(grown, "shop"))
    assert len(set(grown.sealed_table.clusters)) == get_values(GROWN, grown.test, "shop").nunique()


def test_a_gap_between_dates_needs_a_unit():
    with pytest.raises(InputError, match="needs a unit, as in 7d"):
        seal_frame(TABLE, time="day", gap="7")


def test_time_seals_the_latest_rows_and_folds_chain_forward_across_the_gap():
    first = seal_frame(TABLE, time="day", gap="7d")
    assert first.test == set(range(800, 1000))
    assert first.sealed.development.frame.day.max() == TABLE.day[792]
    assert all(later.min() - earlier.max() == pd.Timedelta("8D") for earlier, later in get_fold_values(first, "day"))
    late_entries = make_customer_frame(30, seed=2).assign(shop=0, day=TABLE.day[100])
    assert seal_frame(make_more_rows(GROWN, late_entries), time="day").test == set(
        range(1114, 1400)
    )  # the latest fifth of 1,430


def test_time_cutoff_is_fixed_only_after_a_test():
    seal_frame(TABLE[:300], time="day")
    assert seal_frame(TABLE, time="day").development == set(range(800))
    spend_test(seal_frame(TABLE, time="day"))
    assert seal_frame(GROWN, time="day").is_refused


def test_six_monthly_periods_are_enough_for_a_holdout():
    outcome = seal_frame(TABLE[:960].assign(month=np.arange(960) // 160), time="month", folds=1)
    ((train, validation),) = get_fold_values(outcome, "month")
    assert (set(train), set(validation), len(outcome.test)) == ({0, 1, 2, 3}, {4}, 160)


def test_swapped_files_are_reported():
    spend_test(seal_frame(TABLE[:600], test_data=TABLE[600:]))
    with pytest.raises(RefusedError, match="files seem swapped"):
        seal_frame(TABLE[600:], test_data=TABLE[:600])


def test_a_refusal_cites_the_test_that_spent_the_rows():
    spend_test(seal_frame(TABLE), study="first")
    spend_test(seal_frame(GROWN, fresh_test=True), study="second")
    assert seal_frame(TABLE).sealed.spent_by.study == "first"
    assert seal_frame(GROWN).sealed.spent_by.study == "second"


def test_retest_advice_lists_only_usable_settings():
    def get_advice(table, **settings):
        return seal_frame(table, **settings).sealed.development.warnings[-1]

    spend_test(seal_frame(TABLE, group="shop"))
    assert "`fresh_test=True`" not in get_advice(TABLE, group="shop")
    assert "`resplit=True`" in get_advice(TABLE, group="shop")
    same_shops = make_more_rows(TABLE, NEXT_MONTH.assign(shop=np.arange(400) % 50))
    with pytest.raises(RefusedError, match="needs rows of new groups, or a split by `time`"):
        seal_frame(same_shops, group="shop", fresh_test=True)
    assert "`fresh_test=True`" in get_advice(GROWN, group="shop")


def test_changing_split_kind_keeps_valid_sealed_rows_and_reports_the_rest():
    first, by_time = seal_frame(TABLE), seal_frame(TABLE, time="day")
    assert by_time.test == {row for row in first.test if row >= 800}
    assert by_time.development == set(range(800))
    assert f"{len(first.test - by_time.test)} moved to development" in by_time.sealed.development.notices[-2]
    assert seal_frame(TABLE, time="day").test == by_time.test


def test_test_file_is_fully_sealed_and_its_duplicates_leave_development():
    outcome = seal_frame(TABLE[:810].set_axis(range(2000, 2810)), test_data=TABLE[800:][TABLE.columns[::-1]])
    assert outcome.test == set(range(800, 1000))
    assert len(outcome.sealed.development.frame) == 800
    assert "10 development rows are copies" in outcome.sealed.development.notices[-1]


@pytest.mark.parametrize(
    ("test_data", "message"),
    [
        (TABLE[700:], "100 of the 300 rows of `test_data` are also"),
        (TABLE[800:].drop(columns="age"), "`test_data`: The columns 'age' are missing"),
        (TABLE[800:].assign(age="old"), "`test_data`: The column 'age' contains 'old'"),
        (TABLE[800:].assign(churned="maybe"), "holds 'maybe', but the training rows have only"),
    ],
)
def test_a_bad_test_file_is_refused_at_tune(test_data, message):
    with pytest.raises(InputError, match=message):
        seal_frame(TABLE[:800], test_data=test_data)
    assert not Ledger().list_split_names()


@pytest.mark.parametrize(
    "train", [TABLE[:800], make_customer_frame(seed=9).assign(shop=1, day=TABLE.day)], ids=["same", "other"]
)
@pytest.mark.parametrize(
    "again", [TABLE[800:][::-1], TABLE[850:900], GROWN[800:]], ids=["reordered", "cut", "extended"]
)
def test_a_spent_test_file_stays_spent(train, again):
    spend_test(seal_frame(TABLE[:800], test_data=TABLE[800:]))
    assert seal_frame(train, test_data=again).is_refused
    assert not seal_frame(train, test_data=NEXT_MONTH).is_refused


@pytest.mark.parametrize("spelling", [str, int, None])
def test_test_file_may_encode_booleans_differently_or_lack_a_dropped_column(spelling):
    test_data = (
        TABLE[800:].astype({"paperless": spelling}) if spelling else TABLE[800:].drop(columns=["paperless", "plan"])
    )
    frame = seal_frame(TABLE[:800], test_data=test_data, drop=["paperless", "plan"]).sealed_table.frame
    assert frame.paperless.sum() == TABLE.paperless[: 1000 if spelling else 800].sum()


def test_a_validation_file_is_the_one_fold_and_never_sealed():
    outcome = seal_frame(GROWN[:1000], validation_data=GROWN[1000:])
    ((_, validation),) = get_fold_values(outcome, "day")
    assert set(validation) == set(NEXT_MONTH.day)
    assert not outcome.test & NEW


@pytest.mark.parametrize("kind", [{}, {"group": "shop"}, {"time": "day"}])
def test_fresh_test_seals_only_unused_rows_and_returns_the_spent_ones_to_development(kind):
    first = spend_test(seal_frame(TABLE, **kind))
    fresh = seal_frame(GROWN, fresh_test=True, **kind)
    assert not fresh.is_refused
    assert not fresh.sealed.later_look
    assert len(fresh.test) >= 200
    assert fresh.test <= NEW
    assert first.test <= fresh.development
    later = seal_frame(GROWN.assign(extra=GROWN.age**2), **kind)
    assert (later.test, later.is_refused) == (fresh.test, False)
    assert seal_frame(TABLE, **kind).is_refused


@pytest.mark.parametrize("kind", [{}, {"group": "shop"}, {"time": "day"}])
def test_resplit_seals_former_development_rows_and_later_look_persists(kind):
    first = spend_test(seal_frame(TABLE, **kind))
    again = seal_frame(TABLE, resplit=True, **kind)
    assert (again.is_refused, again.sealed.later_look) == (False, True)
    assert len(again.test) == pytest.approx(200, abs=40 if "group" in kind else 1)  # shops hold 20 rows each
    assert again.test <= first.development
    later = seal_frame(TABLE, **kind)
    assert (later.test, later.sealed.later_look) == (again.test, True)


def test_fresh_test_and_resplit_are_refused_with_counts_when_too_few_rows_remain():
    spend_test(seal_frame(TABLE))
    with pytest.raises(RefusedError, match=r"Too few unused rows.*the test 0 of 'no', 0 of 'yes'"):
        seal_frame(TABLE, fresh_test=True)
    for _ in range(4):
        spend_test(seal_frame(TABLE, resplit=True))
    with pytest.raises(RefusedError, match="Too few unspent rows") as refusal:
        seal_frame(TABLE, resplit=True)
    assert "=True" not in str(refusal.value)


@pytest.mark.parametrize(
    ("churned", "settings", "message"),
    [
        (np.where(TABLE.index < 2, "yes", "no"), {}, r"'yes' is too rare.*Development would hold 798 of 'no', [12] of"),
        (np.where(TABLE.shop == 0, "yes", "no"), {"group": "shop"}, "'yes' is too rare for a group split.*20 of 'yes'"),
        (TABLE.plan.mask(TABLE.index < 2, "gold"), {}, "'gold' is too rare.*Merge it"),
    ],
)
def test_too_few_positives_are_refused_with_the_counts(churned, settings, message):
    with pytest.raises(InputError, match=message):
        seal_frame(TABLE.assign(churned=churned), **settings)


def test_error_lists_only_the_rarest_of_many_classes():
    labels = np.where(TABLE.index < 2, "rare", [f"class {index % 99}" for index in range(1000)])
    with pytest.raises(InputError, match=r"'rare' is too rare.* [12] of 'rare', .* 95 other classes") as refusal:
        seal_frame(TABLE.assign(churned=labels))
    assert len(str(refusal.value)) < 600


def test_error_names_the_class_missing_from_development():
    labels = TABLE.plan.mask(TABLE.index % 50 == 0, "rare").mask(TABLE.index >= 900, "late")
    with pytest.raises(InputError, match="'late' is too rare for a time split"):
        seal_frame(TABLE.assign(churned=labels), time="day")
