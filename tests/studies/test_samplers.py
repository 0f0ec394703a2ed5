"""Optuna's samplers, pruners and callbacks in the scheduler, with simulated results."""

from dataclasses import replace

import numpy as np
import optuna
import pytest
from optuna import samplers
from optuna.distributions import IntDistribution

import sealtune
from sealtune.lifecycle.request import parse_request
from sealtune.settings import Settings
from sealtune.storage.search_state import SearchState
from sealtune.tuning.options import build_search_options
from sealtune.tuning.scheduler import Scheduler
from sealtune_objectives.learner import EpochReport
from sealtune_objectives.planning import ExecutionPlan
from simulation import FOLDS, PROBLEM, simulate_job

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

FINITE_SPACE = {"signal": IntDistribution(1, 3), "kind": ["a", "b"]}
HOLDOUT = replace(PROBLEM, folds=FOLDS[:1])
EPOCH_COUNT = 9


def build_options(**settings):
    arguments = {"data": "s.csv", "config": None, "quiet": True, "target": "y", "name": "s", "fit": print} | settings
    request = parse_request(Settings, arguments, "s")
    return build_search_options(request.settings, PROBLEM, request.functions)


def run_search(slots=1, problem=PROBLEM, **settings):
    """Return the records of the finished trials."""
    finished = []
    scheduler = Scheduler(problem, build_options(**settings), SearchState(), finished.append)
    scheduler.set_plans([ExecutionPlan("cpu", slots)])
    while not scheduler.is_done:
        for job in filter(None, [scheduler.get_next_job() for _ in range(slots)]):
            for epoch in range(EPOCH_COUNT if job.reports_epochs else 0):
                scheduler.record_epoch(EpochReport(job, epoch, {"val_f1": job.params["signal"] * (epoch + 1) / 30}))
            scheduler.record_results([simulate_job(job)])
    return [trial.to_finished_trial(problem).record for trial in sorted(finished, key=lambda trial: trial.number)]


def suggest_conditional(trial):
    if trial.suggest_categorical("kind", ["plain", "scaled"]) == "plain":
        return {"signal": 1}
    return {"signal": trial.suggest_float("scale", 0.1, 0.4, step=0.1) * 2}


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: "tpe",
        lambda: "grid",
        lambda: samplers.RandomSampler(seed=0),
        lambda: samplers.BruteForceSampler(seed=0),
        lambda: samplers.GridSampler({"signal": [1, 2, 3], "kind": ["a", "b"]}),
    ],
)
def test_finite_space_is_covered_once_and_the_search_ends(make_sampler, slots):
    trials = run_search(slots, space=FINITE_SPACE, sampler=make_sampler(), trials=20)
    actual = sorted((trial.params["signal"], trial.params["kind"]) for trial in trials)
    assert actual == [(signal, kind) for signal in (1, 2, 3) for kind in "ab"]


def test_conditional_space_is_covered_once():
    trials = run_search(4, space=suggest_conditional, trials=20)
    assert sorted(round(trial.params.get("scale", 0), 6) for trial in trials) == [0, 0.1, 0.2, 0.3, 0.4]


def test_seeded_sampler_proposes_what_it_does_in_optuna():
    trials = run_search(space={"signal": (0.0, 3.0)}, sampler=samplers.RandomSampler(seed=7), trials=4)
    study = optuna.create_study(sampler=samplers.RandomSampler(seed=7))
    expected = [study.ask().suggest_float("signal", 0, 3) for _ in range(3)]
    assert [trial.params["signal"] for trial in trials] == [1.5, *expected]


def test_fixed_params_of_a_sampler_hold_in_every_trial():
    sampler = samplers.PartialFixedSampler({"kind": "b"}, samplers.RandomSampler(seed=0))
    assert {trial.params["kind"] for trial in run_search(space=FINITE_SPACE, sampler=sampler, trials=8)} == {"b"}


@pytest.mark.system
@pytest.mark.parametrize("make_sampler", [lambda: "qmc", lambda: samplers.GPSampler(seed=0, n_startup_trials=3)])
def test_other_samplers_propose_distinct_params(make_sampler):
    trials = run_search(space={"signal": (0.0, 3.0), "unused": (0.0, 1.0)}, sampler=make_sampler(), trials=6)
    assert len({tuple(trial.params.values()) for trial in trials}) == 6


def test_callback_sees_each_trial_and_can_enqueue_and_stop():
    seen_numbers = []

    def steer_search(study, trial):
        seen_numbers.append(trial.number)
        if trial.number == 1:
            study.enqueue_trial({"signal": 0.25})
        if trial.number == 2:
            study.stop()

    trials = run_search(space={"signal": (0.0, 3.0)}, callbacks=[steer_search], enqueue=[{"signal": 2}], prune=False)
    assert [trial.params["signal"] for trial in trials] == [1.5, 2, 0.25]
    assert seen_numbers == [0, 1, 2]


def test_invalid_params_end_only_their_trial():
    def suggest(trial):
        if trial.number == 0:
            trial.study.enqueue_trial({"kind": "absent"})
        if trial.number == 2:
            raise optuna.TrialPruned
        return {"kind": trial.suggest_categorical("kind", "ab"), "signal": trial.suggest_float("signal", 0, 3)}

    trials = run_search(space=suggest, trials=4, prune=False)
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "PRUNED", "COMPLETE"]
    assert "absent" in trials[1].user_attrs["failure"]


def test_hyperband_stops_trials_within_a_single_holdout_and_repeats_its_decisions():
    def count_epochs():
        pruner = optuna.pruners.HyperbandPruner(max_resource=EPOCH_COUNT)
        trials = run_search(problem=HOLDOUT, space={"signal": (0.0, 3.0)}, sampler="random", pruner=pruner)
        return [len(trial.intermediate_values) for trial in trials]

    epoch_counts = count_epochs()
    assert epoch_counts[0] == EPOCH_COUNT
    assert np.sum(np.array(epoch_counts) < EPOCH_COUNT) >= 6
    assert count_epochs() == epoch_counts


def test_regularization_space_starts_at_the_defaults_of_a_network():
    expected = build_options(fit=None, network=print).space
    actual = build_options(space=sealtune.REGULARIZATION_SPACE | {"depth": (1, 3)}).space
    assert actual.distributions == expected.distributions | {"depth": IntDistribution(1, 3)}
    assert actual.defaults == {name: expected.defaults[name] for name in expected.distributions} | {"depth": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "bayes"}, "one of tpe, random, qmc, grid"),
        ({"sampler": optuna.pruners.NopPruner()}, "instance of Optuna's BaseSampler"),
        ({"pruner": optuna.pruners.NopPruner(), "prune": False}, "no effect with `prune=False`"),
        ({"sampler": "grid"}, "requires a `space`"),
        ({"sampler": "grid", "space": {"dropout": (0.0, 0.2)}}, "`space.dropout` is the continuous range"),
        ({"sampler": samplers.GridSampler({"depth": [1]})}, "'depth', which is not searched"),
        ({"enqueue": [{"dropot": 0.1}]}, "Did you mean 'dropout'"),
        ({"enqueue": [{"dropout": 1.5}]}, "`enqueue.dropout` must lie within"),
        ({"enqueue": [{"norm": "group"}]}, "'norm' to 'group'"),
    ],
)
def test_invalid_settings_name_their_cause(settings, message):
    with pytest.raises(sealtune.InputError, match=message):
        build_options(fit=None, **settings)
