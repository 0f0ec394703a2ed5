"""The scheduler in isolation, with simulated results of known quality."""

from itertools import islice

import optuna
import pytest

from sealtune.storage.search_state import SearchState
from sealtune.tuning.optimizer import FoldPruner, SearchOptions
from sealtune.tuning.scheduler import Scheduler
from sealtune_objectives.learner import FoldResult
from simulation import PROBLEM, SPACE, simulate_job


def make_scheduler(on_finish, trials=24, prune=True, stored_trials=()):
    return Scheduler(
        PROBLEM, SearchOptions(SPACE, trials, seed=0, prune=prune), SearchState(list(stored_trials)), on_finish
    )


def take_jobs(scheduler, count):
    return list(islice(iter(scheduler.get_next_job, None), count))


def run_scheduler(train=simulate_job, slots=4, order=list, **settings):
    results, jobs = [], []
    scheduler = make_scheduler(results.append, **settings)
    while not scheduler.is_done:
        taken = take_jobs(scheduler, slots)
        assert taken, "the scheduler has no job but is not done"
        jobs += taken
        scheduler.record_results(order([train(job) for job in taken]))
    return sorted(results, key=lambda result: result.number), jobs


def get_states(results):
    return [result.state.name for result in results]


def test_without_pruning_every_fold_of_every_trial_is_trained_once():
    results, jobs = run_scheduler(prune=False)
    assert get_states(results) == ["COMPLETE"] * 24
    assert sorted((job.trial, job.fold) for job in jobs) == [(trial, fold) for trial in range(24) for fold in range(3)]
    assert {(job.fold, job.seed, job.params["fixed"]) for job in jobs} == {(fold, fold, "yes") for fold in range(3)}


@pytest.mark.parametrize("slots", [1, 4, 50])
def test_pruning_keeps_the_default_and_the_best_trial(slots):
    results, _ = run_scheduler(slots=slots)
    assert (results[0].record.params, results[0].state.name) == ({"signal": 0.1}, "COMPLETE")
    assert get_states(results).count("PRUNED") >= 6
    best = max(results, key=lambda result: result.record.intermediate_values[1])
    assert best.state.name == "COMPLETE"


def test_folds_are_pooled_in_order_regardless_of_arrival():
    results, _ = run_scheduler(prune=False, order=lambda finished: finished[::-1])
    assert all([fold.job.fold for fold in result.folds] == [0, 1, 2] for result in results)


def test_failed_fold_fails_only_its_trial():
    def train(job):
        return FoldResult(job, failure="no") if (job.trial, job.fold) == (3, 1) else simulate_job(job)

    assert sorted(get_states(run_scheduler(train, prune=False)[0])) == ["COMPLETE"] * 23 + ["FAIL"]


def test_requeued_jobs_are_returned_first():
    scheduler = make_scheduler(print, trials=5)
    lost = take_jobs(scheduler, 4)
    scheduler.requeue_jobs(lost)
    assert take_jobs(scheduler, 4) == lost


def test_resumed_search_proposes_new_params_up_to_the_total():
    first, _ = run_scheduler(trials=6)
    earlier, later = [result.to_finished_trial(PROBLEM).record for result in first], []
    scheduler = make_scheduler(later.append, trials=12, stored_trials=earlier)
    while not scheduler.is_done:
        scheduler.record_results(map(simulate_job, take_jobs(scheduler, 4)))
    assert len({result.record.params["signal"] for result in first + later}) == 12


def list_kept_scores(scores, fold_count):
    study = optuna.create_study(direction="maximize", pruner=FoldPruner())
    trials = [study.ask() for _ in scores]
    for trial, score in zip(trials, scores, strict=True):
        trial.report(score, fold_count)
    return [score for trial, score in zip(trials, scores, strict=True) if not trial.should_prune()]


def test_pruning_keeps_the_best_fifth_then_a_quarter_then_half():
    scores = [rank / 20 for rank in range(20, 0, -1)]
    assert [list_kept_scores(scores, fold_count) for fold_count in (1, 2, 3)] == [scores[:4], scores[:5], scores[:10]]


def test_ties_do_not_count_against_a_trial():
    assert list_kept_scores([0.5] * 8 + [0.4] * 2, 1) == [0.5] * 8


def test_infeasible_trials_do_not_count_against_a_trial():
    study = optuna.create_study(direction="maximize", pruner=FoldPruner())
    trials = [study.ask() for _ in range(10)]
    for trial in trials:
        trial.set_constraint("size", trial.number - 4)
        trial.report(trial.number / 10, 1)
    assert [trial.should_prune() for trial in trials[:5]] == [True] * 4 + [False]
