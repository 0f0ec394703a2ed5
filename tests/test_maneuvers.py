import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from maneuvers.__main__ import build_synthetic_rows
from maneuvers.events import Detection, compute_event_metrics, detect_maneuvers, match_events
from maneuvers.histories import read_histories
from maneuvers.injection import extract_quiet_blocks, simulate_histories
from maneuvers.windows import LOOK_AHEAD, build_windows, get_covered_days
from support import DATA, REPOSITORY, needs_real_data

HISTORY = simulate_histories(np.random.default_rng(0))[0]


def test_matching_is_one_to_one_within_three_days():
    burns, detections = match_events(np.array([10.0, 12.0, 50.0]), np.array([7.5, 11.0, 11.5, 54.0]))
    assert len(set(burns)) == len(set(detections)) == 2
    assert 2 not in burns


@pytest.mark.parametrize("burns", [[20.2], [20.2, 22.2], [20.2, 22.2, 24.2, 26.2, 28.2], [10.2, 30.2]])
def test_each_burn_of_a_campaign_is_an_event(burns):
    days = np.arange(50.0)
    is_near = (np.abs(days[:, None] - burns) <= 1.5).any(axis=1)
    detections = detect_maneuvers(pd.DataFrame({"day": days, "probability_True": np.where(is_near, 0.95, 0.05)}))
    assert [detection.day for detection in detections] == pytest.approx(burns, abs=1)
    assert all(detection.alarm_day > detection.day + LOOK_AHEAD - 1 for detection in detections)


def test_a_single_day_below_the_alarm_threshold_is_not_an_event():
    assert detect_maneuvers(pd.DataFrame({"day": [1.0, 2.0, 3.0], "probability_True": [0.1, 0.8, 0.1]})) == []


def test_event_metrics_of_a_detector_that_finds_every_second_maneuver():
    days = get_covered_days(HISTORY)
    burns = HISTORY.slice_days(days[0], days[-1] - 1).maneuvers.day.to_numpy()[::2]
    metrics = compute_event_metrics([(HISTORY, [Detection(day + 1, day + 9) for day in burns])])
    assert (metrics["event_precision"], metrics["false_alarms_per_object_month"]) == (1, 0)
    assert metrics["event_recall"] == pytest.approx(0.5, abs=0.03)
    assert metrics["median_latency_days"] == pytest.approx(9)


def test_a_window_uses_no_data_beyond_its_look_ahead_and_the_next_element_set():
    end_day = HISTORY.elements.index[200]
    truncated = build_windows(HISTORY.slice_days(0, end_day))
    assert truncated.day.max() > end_day - LOOK_AHEAD - 4
    assert truncated.equals(build_windows(HISTORY)[: len(truncated)])


def test_training_windows_come_from_disjoint_quiet_blocks():
    earlier, later = HISTORY.split_by_time()
    assert earlier.elements.index.max() < later.elements.index.min()
    blocks = list(extract_quiet_blocks(earlier))
    assert all(
        np.abs(np.diff(block.elements.axis)).mean() < np.abs(np.diff(earlier.elements.axis)).mean() * 1.3
        for block in blocks
    )
    spans = (
        build_synthetic_rows([earlier], np.random.default_rng(0))[0]
        .groupby("block")
        .day.agg(["min", "max"])
        .sort_values("min")
    )
    assert (spans["min"].to_numpy()[1:] - spans["max"].to_numpy()[:-1] >= 30).all()


@needs_real_data
def test_real_histories_are_read_in_time_order():
    histories = read_histories(DATA / "tle")
    assert sum(len(history.maneuvers) for history in histories) == 941
    assert all(history.elements.index.is_monotonic_increasing for history in histories)
    assert sum(history.orbit == "geostationary" for history in histories) == 5


@pytest.mark.system
def test_the_example_runs_on_simulated_histories_and_prints_a_notice(tmp_path):
    command = [sys.executable, "-m", "maneuvers", "--trials", "1", "--plot", tmp_path / "plot.png"]
    lines = subprocess.check_output(command, cwd=REPOSITORY / "examples", text=True).splitlines()
    assert "simulated" in lines[0]
    metrics = json.loads(lines[-1])
    assert metrics["event_f1"] > metrics["jump_rule_event_f1"] > 0.3
    assert (tmp_path / "plot.png").exists()
