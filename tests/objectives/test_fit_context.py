"""What a fit function's `report` and `checkpoint_directory` do, in a trial and in the preflight check."""

import copy
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from sealtune_objectives.function import preflight
from sealtune_objectives.function.fitting import FoldFitter
from sealtune_objectives.function.fold_data import TableSource
from sealtune_objectives.learner import Job
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold, LearnerError, Problem
from sealtune_objectives.worker import Worker

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
PROBLEM = Problem(np.arange(40) % 2, 2, np.arange(40), (Fold(np.arange(30), np.arange(30, 40)),))
JOB = Job(0, 0, {}, 0)


def make_fitter(fit):
    return FoldFitter(lambda: {"fit": lambda _, *folds: fit(*folds)}, PROBLEM, TableSource(FRAME), True, True)


def make_worker(make_trainer):
    worker = Worker()
    worker._trainer = make_trainer(ExecutionPlan("cpu", 1), 0)
    return worker


def train_job(fit, job=JOB):
    """Return the epoch and the metrics of each report, and the result."""
    *reports, result = make_worker(make_fitter(fit).start_trainer).advance([job], 1, ())
    return [(report.epoch, report.metrics) for report in reports], result


def test_cancelled_trial_stops_at_its_next_report_despite_an_exception_handler():
    reached_epochs = []

    def fit(train, validation):
        for epoch in range(5):
            reached_epochs.append(epoch)
            try:
                validation.report(f1=0.5)
            except Exception:
                continue

    worker = make_worker(make_fitter(fit).start_trainer)
    worker.channel.listener = lambda reports: reports[0].epoch == 2 and worker.cancel_trials({0})
    assert worker.advance([JOB], 1, ())[-1].failure == "The trial was cancelled."
    assert reached_epochs == [0, 1, 2]


@pytest.mark.parametrize(
    ("has_checkpoint", "resumed_epoch", "expected"),
    [(True, None, [0, 1, 2, 9]), (True, 2, [0, 9]), (False, None, [9])],
    ids=["appended", "replaced", "restarted"],
)
def test_resumed_fit_continues_its_curves_only_if_it_left_a_checkpoint(
    tmp_path, has_checkpoint, resumed_epoch, expected
):
    def fit_until_interrupted(train, validation):
        validation.report(epoch=1, loss=0)
        assert not list(train.checkpoint_directory.iterdir())
        if has_checkpoint:
            (train.checkpoint_directory / "state").touch()
        validation.report(loss=1)
        validation.report(loss=2)
        raise KeyboardInterrupt

    def resume_fit(train, validation):
        validation.report(epoch=resumed_epoch, loss=9)
        return torch.nn.Linear(2, 1)

    job = replace(JOB, checkpoint_directory=str(tmp_path / "trial" / "fold"))
    with pytest.raises(KeyboardInterrupt):
        train_job(fit_until_interrupted, job)
    reports, result = train_job(resume_fit, job)
    assert result.curves["val_loss"].tolist() == expected
    assert reports[-1] == (len(expected) - 1, {"val_loss": 9})


def test_job_without_a_checkpoint_directory_gets_a_temporary_one():
    directories = []

    def fit(train, validation):
        directories.append(train.checkpoint_directory)
        (validation.checkpoint_directory / "state").touch()
        return torch.nn.Linear(2, 1)

    assert train_job(fit)[1].failure is None
    assert not directories[0].exists()


def test_model_that_holds_the_report_method_can_be_copied_and_pickled():
    def fit(train, validation):
        model = torch.nn.Linear(2, 1)
        model.callback = validation.report
        copy.deepcopy(model).callback(loss=1)
        return model

    reports, result = train_job(fit)
    assert reports == [(0, {"val_loss": 1})]
    assert result.model.kind == "pickled_module"


@pytest.mark.parametrize("make_model", [dict, partial(torch.nn.Linear, 2, 1)])
def test_preflight_check_stops_a_slow_fit_and_finds_whether_it_has_a_module(monkeypatch, make_model):
    def fit(train, validation):
        model = make_model()
        validation.report(loss=1)
        pytest.fail(f"the fit of {model} was not stopped")

    monkeypatch.setattr(preflight, "_MAX_FIT_SECONDS", -1)
    check = preflight.run_preflight_check(make_fitter(fit), JOB, "cpu", os.getpid())
    assert check == preflight.PreflightResult(is_pending=True, can_use_gpu=make_model is not dict, is_slow=True)


def test_preflight_check_neither_times_nor_profiles_the_loading_of_a_function(monkeypatch):
    delays = []

    def fit(params, train, validation):
        validation.report(loss=1)
        return torch.nn.Linear(2, 1)

    def load_functions():
        assert sys.getprofile() is None
        delays.append(60)
        return {"fit": fit}

    monkeypatch.setattr(preflight, "time", SimpleNamespace(monotonic=lambda: sum(delays)))
    fitter = replace(make_fitter(None), load_functions=load_functions)
    check = preflight.run_preflight_check(fitter, JOB, "cpu", os.getpid())
    assert check == preflight.PreflightResult(uses_mlflow=False, can_use_gpu=True)


def test_unusable_model_ends_the_search_only_in_its_first_fold():
    worker = make_worker(partial(preflight.CheckingTrainer, make_fitter(lambda *_: "text"), os.getpid()))
    assert "returned str" in worker.advance([replace(JOB, trial=1)], 1, ())[0].failure
    with pytest.raises(LearnerError, match="cannot be used: it returned str"):
        worker.advance([JOB], 1, ())


@pytest.mark.system
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_module_that_keeps_the_training_device_loads_in_a_process_without_a_gpu(allow_pickle):
    class Network(torch.nn.Linear):
        def __init__(self, device):
            super().__init__(2, 1)
            self.device_name, self.device = device, torch.device(device)

        def forward(self, rows):
            return super().forward(rows.to(self.device_name)) + torch.ones(1, device=self.device)

    fitter = replace(make_fitter(lambda train, _: Network(train.device)), allow_pickle=allow_pickle)
    check = preflight.run_preflight_check(fitter, JOB, "cuda", driver_pid=-1)
    assert check.error_message is None
    assert not check.is_pending
