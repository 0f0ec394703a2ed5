import json
import math

import numpy as np
import optuna
from optuna.trial import TrialState

from sealtune.storage.workspace import Workspace
from sealtune.tracking.internals import insert_runs
from sealtune.tracking.store import Tracking
from sealtune.tracking.trial_runs import RunningTrial, TrialRun, send_run
from sealtune_objectives.learner import EpochReport, Job


def dump_run(client, run_id):
    run = client.get_run(run_id)
    history = {
        key: [(point.value, point.timestamp, point.step) for point in client.get_metric_history(run_id, key)]
        for key in run.data.metrics
    }
    return json.dumps([run.to_dictionary(), history], sort_keys=True, default=repr).replace(run_id, "ID")


def test_inserted_runs_equal_runs_logged_by_the_client(tmp_path):
    tracking, space = Tracking(Workspace(tmp_path)), {"dropout": optuna.distributions.FloatDistribution(0, 1)}
    experiment, runs = tracking.get_or_create_experiment("both ways"), []
    for number, (state, last_loss) in enumerate(
        [
            (TrialState.COMPLETE, 0.25),
            (TrialState.PRUNED, 0.5),
            (TrialState.FAIL, math.nan),
            (TrialState.FAIL, math.inf),
        ]
    ):
        trial = optuna.trial.create_trial(
            state=state,
            value=0.5 if state == TrialState.COMPLETE else None,
            params={"dropout": 1e-5},
            distributions=space,
            user_attrs={
                "figures": {"epochs_trained": 2, "informed_by": 0, "val_f1": 0.5},
                "failure": 'it\'s "%s"' * (number > 1),
            },
        )
        trial.number = number
        curves = {"train_loss": np.array([1.0, 0.125]), "val_loss": np.array([0.75, last_loss])}
        runs.append(TrialRun.from_trial(trial, curves, {"own": "tag"}))

    inserted = insert_runs(tracking.client, experiment, runs, [None] * len(runs))
    sent = [send_run(tracking.client, experiment, run, None) for run in runs]
    assert [dump_run(tracking.client, run_id) for run_id in inserted] == [
        dump_run(tracking.client, run_id) for run_id in sent
    ]
    assert tracking.client.get_run(inserted[0]).data.metrics["epoch/gap"] == 0.125

    running = RunningTrial(0, {"dropout": 1e-5}, start_time=1000)
    running.add_report(EpochReport(Job(0, 0, {}, 0), 5, {"val_loss": 0.5}))
    first, last = TrialRun.from_running_trial(running, {}), runs[0]
    (updated,) = insert_runs(tracking.client, experiment, [first], [None])
    assert insert_runs(tracking.client, experiment, [last], [updated]) == [updated]
    expected = send_run(tracking.client, experiment, last, send_run(tracking.client, experiment, first, None))
    assert dump_run(tracking.client, updated) == dump_run(tracking.client, expected)
    assert tracking.client.get_run(updated).data.metrics["epoch/val_loss"] == 0.5
