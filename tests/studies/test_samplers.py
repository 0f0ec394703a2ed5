"""Optuna's samplers, pruners and callbacks in the scheduler, with simulated results."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna import samplers
from optuna.distributions import IntDistribution

import sealtune
from sealtune.lifecycle.request import parse_request
from sealtune.settings import Settings
from sealtune.storage.search_state import SearchState
from sealtune.storage.trials import TrialMetrics, TrialStore, build_trial_row, is_default_trial
from sealtune.storage.workspace import Workspace
from sealtune.tuning.optimizer import build_search_options
from sealtune.tuning.scheduler import Scheduler
from sealtune.tuning.search import SearchWriter
from sealtune_objectives.learner import EpochReport, Job
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions
from simulation import FOLDS, PROBLEM, simulate_job

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

FINITE_SPACE = {"signal": IntDistribution(1, 3), "kind": ["a", "b"]}
HOLDOUT = replace(PROBLEM, folds=FOLDS[:1])
EPOCH_COUNT = 9


def build_options(problem=PROBLEM, **settings):
    arguments = {"data": "s.csv", "config": None, "quiet": True, "target": "y", "name": "s", "fit": print} | settings
    request = parse_request(Settings, arguments, "s")
    return build_search_options(request.settings, problem, request.functions)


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
        lambda: "random",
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


def test_user_sampler_may_repeat_params():
    trials = run_search(space={"signal": IntDistribution(1, 9)}, sampler=samplers.RandomSampler(seed=7), trials=9)
    study = optuna.create_study(sampler=samplers.RandomSampler(seed=7))
    expected = [study.ask().suggest_int("signal", 1, 9) for _ in range(8)]
    assert len(set(expected)) < len(expected)
    assert [trial.params["signal"] for trial in trials[1:]] == expected


@pytest.mark.parametrize(
    ("sampler", "enqueue", "expected"),
    [
        ("tpe", [{"signal": 3}], True),
        (samplers.RandomSampler(), [], True),
        (samplers.GridSampler({"signal": [1, 2]}), [], False),
        (samplers.GridSampler({"signal": [1, 2]}), [{"signal": 3}], False),
        (samplers.PartialFixedSampler({"signal": 3}, samplers.RandomSampler()), [], False),
    ],
)
def test_trial_0_is_the_default_only_with_the_default_params(sampler, enqueue, expected):
    trials = run_search(space={"signal": IntDistribution(1, 3)}, sampler=sampler, enqueue=enqueue, trials=2)
    assert list(map(is_default_trial, trials)) == [expected, False]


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
    def suggest_params(trial):
        if trial.number == 0:
            trial.study.enqueue_trial({"kind": "absent"})
        if trial.number == 2:
            raise optuna.TrialPruned
        return {"kind": trial.suggest_categorical("kind", "ab"), "signal": trial.suggest_float("signal", 0, 3)}

    trials = run_search(space=suggest_params, trials=4, prune=False)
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
        ({"enqueue": [{"norm": "group"}]}, "`enqueue.norm` must lie within"),
    ],
)
def test_invalid_settings_name_their_cause(settings, message):
    with pytest.raises(sealtune.InputError, match=message):
        build_options(fit=None, **settings)


@pytest.mark.parametrize(
    ("space", "sampler", "params", "message"),
    [
        (FINITE_SPACE, "tpe", {"kind": "c"}, "'kind' to 'c'"),
        (FINITE_SPACE, samplers.GridSampler({"signal": [1], "kind": ["a"]}), {"signal": 2}, "All parameters must"),
        (FINITE_SPACE, samplers.BruteForceSampler(), {"signal": 7}, "'signal' to 7"),
        (suggest_conditional, "tpe", {"kind": "absent"}, "'kind' to 'absent'"),
        (suggest_conditional, "tpe", {"scal": 0.2}, "Did you mean 'scale'"),
        (suggest_conditional, "tpe", {"kind": "plain", "scale": 0.2}, "'scale', which is not searched"),
    ],
)
@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_enqueued_params_that_the_search_cannot_take_are_refused(space, sampler, params, message):
    with pytest.raises(sealtune.InputError, match=message):
        build_options(space=space, sampler=sampler, enqueue=[params])


def test_enqueued_params_may_omit_their_condition():
    assert build_options(space=suggest_conditional, enqueue=[{"scale": 0.2}]).enqueue == ({"scale": 0.2},)


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_trial_that_a_callback_enqueues_out_of_range_does_not_stop_the_search():
    def enqueue_trial(study, trial):
        study.enqueue_trial({"signal": 7, "kind": "a"}, skip_if_exists=True)

    trials = run_search(space=FINITE_SPACE, sampler=samplers.BruteForceSampler(), callbacks=[enqueue_trial], trials=9)
    assert len(trials) == 7


def test_wilcoxon_pruner_receives_independent_scores():
    settings = {"space": {"signal": (0.0, 3.0)}, "enqueue": [{"signal": 0.1}], "trials": 2}
    default, pruned = run_search(pruner=optuna.pruners.WilcoxonPruner(p_threshold=0.5), **settings)
    for fold_index in range(len(FOLDS)):
        result = simulate_job(Job(0, fold_index, default.params, seed=0))
        assert default.intermediate_values[fold_index + 1] == OutOfFoldPredictions.from_folds(PROBLEM, [result]).f1
    pooled_scores = run_search(pruner=optuna.pruners.NopPruner(), **settings)[1].intermediate_values
    assert TrialMetrics.from_trial(pruned).partial_val_f1 == pooled_scores[2]
    with pytest.raises(sealtune.InputError, match="`folds` of at least 2"):
        build_options(HOLDOUT, pruner=optuna.pruners.WilcoxonPruner(), **settings)


class CountingSampler(samplers.RandomSampler):
    """Has state besides its random generator."""

    call_count = 0

    def sample_independent(self, study, trial, name, distribution):
        self.call_count += 1
        return self.call_count / 10


def run_stored_search(name, trial_count, code_digest=None, **settings):
    """Run or resume a search with Optuna's storage. Return its trials, and the warnings of this run."""
    store, messages = TrialStore(Workspace(), name, name, Path(name, "trials").absolute()), []
    options = build_options(**{"space": {"signal": (0.0, 3.0)}, "trials": trial_count, "prune": False} | settings)
    options = replace(options, code_digest=code_digest)
    with closing(SearchWriter(store, PROBLEM, lambda _: None)) as writer:
        state = store.load_search_state(trial_count)
        scheduler = Scheduler(PROBLEM, options, state, writer.add_trial, writer.set_state, warn=messages.append)
        while job := scheduler.get_next_job():
            scheduler.record_results([simulate_job(job)])
    return store.list_trials(), messages


def get_signals(trials):
    return [trial.params["signal"] for trial in trials]


@pytest.mark.usefixtures("databases")
class TestResume:
    def test_sampler_continues_with_all_its_state(self):
        sampler = CountingSampler(seed=0)
        run_stored_search("s", 2, sampler=sampler)
        run_stored_search("s", 3, sampler=sampler)
        trials, messages = run_stored_search("s", 5, sampler=CountingSampler(seed=0))
        assert (get_signals(trials), messages) == ([1.5, 0.1, 0.2, 0.3, 0.4], [])

    @pytest.mark.parametrize("sampler_type", [samplers.NSGAIISampler, samplers.NSGAIIISampler])
    def test_sampler_with_a_lock_continues(self, sampler_type):
        def run_until(name, trial_count):
            return get_signals(run_stored_search(name, trial_count, sampler=sampler_type(population_size=2, seed=0))[0])

        run_until("pieces", 3)
        assert run_until("pieces", 6) == run_until("whole", 6)

    def test_another_sampler_starts_as_it_was_passed(self):
        run_stored_search("s", 3, sampler=samplers.RandomSampler(seed=0))
        trials, messages = run_stored_search("s", 4, sampler=samplers.RandomSampler(seed=1))
        expected, _ = run_stored_search("fresh", 2, sampler=samplers.RandomSampler(seed=1))
        assert trials[-1].params == expected[-1].params
        assert "`sampler` differs" in messages[0]

    def test_sampler_that_cannot_be_pickled_is_reseeded(self):
        class LocalSampler(samplers.RandomSampler):
            pass

        _, messages = run_stored_search("s", 3, sampler=LocalSampler(seed=0))
        assert ["`sampler` cannot be pickled" in message for message in messages] == [True]
        trials, _ = run_stored_search("s", 5, sampler=LocalSampler(seed=0))
        assert len(set(get_signals(trials))) == 5

    def test_snapshot_of_format_1_restores_the_generators(self):
        run_stored_search("s", 1)
        path = Path("s/search.json")
        values = json.loads(path.read_text())
        assert values.pop("format") == 2
        del values["pickles"]
        algorithm, words, *others = np.random.RandomState(5).get_state()
        values["random_states"] = {"RandomSampler._rng:RandomState": [algorithm, words.tolist(), *others]}
        path.write_text(json.dumps(values))
        trials, _ = run_stored_search("s", 2, sampler=samplers.RandomSampler(seed=0))
        assert trials[1].params["signal"] == np.random.RandomState(5).uniform(0, 3)
        path.write_text(json.dumps({"format": 3}))
        with pytest.raises(sealtune.SealtuneError, match="has format 3"):
            run_stored_search("s", 3)

    def test_each_trial_records_its_code_digest(self):
        for trial_count, code_digest in enumerate([None, "first", "second"], start=1):
            trials, _ = run_stored_search("s", trial_count, code_digest)
        assert [build_trial_row(trial).get("code_digest") for trial in trials] == [None, "first", "second"]

    @pytest.mark.filterwarnings("ignore:Choices for a categorical")
    @pytest.mark.parametrize("choices", [[(1,), (1, 1), ((2,), 2)], [[1], [1, 1], None], [{1: (2,)}, {}, "a"]])
    def test_container_choices_keep_their_type(self, choices):
        def suggest_params(trial):
            assert trial.suggest_categorical("layers", choices) in choices
            return {"signal": trial.suggest_float("signal", 0, 3)}

        run_stored_search("pieces", 5, space=suggest_params)
        actual, expected = (run_stored_search(name, 7, space=suggest_params)[0] for name in ("pieces", "whole"))
        assert [trial.params for trial in actual] == [trial.params for trial in expected]
        assert all(trial.params["layers"] in choices for trial in actual)
        assert build_options(space=suggest_params).space.describe_changes(actual) == []


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_choices_that_cannot_be_stored_are_refused():
    with pytest.raises(sealtune.InputError, match="suggests 'model'"):
        run_search(space=lambda trial: {"signal": len(str(trial.suggest_categorical("model", [int, float])))})
