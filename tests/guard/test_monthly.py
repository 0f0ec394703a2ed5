"""A year of monthly retraining, as docs/guard.md describes. Each month is tested once, on its new rows."""

import pandas as pd
import pytest

from guard_support import make_snapshots, seal_frame, spend_test
from support import make_customer_frame

ARRIVALS = [
    make_customer_frame(200, seed=month).assign(month=month).set_axis(range(200 * month, 200 * month + 200))
    for month in range(16)
]
SNAPSHOTS = make_snapshots(16)


def rescale_features(frame):
    return frame.assign(usage=frame.usage / frame.usage.std(), income=frame.income - frame.income.mean())


@pytest.mark.system
@pytest.mark.parametrize(
    ("months", "window", "settings", "prepare"),
    [
        pytest.param(ARRIVALS, 16, {}, None, id="growing"),
        pytest.param(ARRIVALS, 5, {"time": "month"}, rescale_features, id="rolling, rescaled each month"),
        pytest.param(SNAPSHOTS, 16, {"time": "month"}, None, id="growing snapshots"),
        pytest.param(make_snapshots(16, stickiness=0.99), 5, {"time": "month"}, None, id="rolling snapshots"),
        pytest.param(SNAPSHOTS, 1, {"id": "customer"}, None, id="the latest snapshot alone"),
    ],
)
def test_every_month_gets_one_test_on_unused_rows(months, window, settings, prepare):
    used = set()
    for end in range(5, 17):
        table = pd.concat(months[max(end - window, 0) : end])
        table = prepare(table) if prepare else table
        study = seal_frame(table, fresh_test=bool(used) and window > 1, **settings)
        assert not study.is_refused
        assert not study.sealed.later_look
        assert not study.test & used
        assert len(study.test) == pytest.approx(min(200, len(table) / 5), abs=2)
        assert len(study.test | study.development) == len(table)
        used |= spend_test(study).test | study.development
    assert seal_frame(table, **settings).is_refused
