"""A study that is interrupted continues its unfinished trials, and ends as an uninterrupted one does."""

import json
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from sealtune.storage.trials import TrialStore
from sealtune.storage.workspace import Workspace
from sealtune.tuning.optimizer import SearchOptions
from sealtune.tuning.scheduler import Scheduler
from sealtune.tuning.search import SearchWriter
from sealtune_objectives.planning import ExecutionPlan
from simulation import PROBLEM, SPACE, simulate_job

pytestmark = pytest.mark.usefixtures("databases")


def open_store(name):
    return TrialStore(Workspace(), name, name, Path(name, "trials").absolute())


def run_jobs(name, job_count=None, slots=1, trial_count=7, **options):
    """Run `job_count` jobs of the study, start one more without finishing it, and return the finished ones."""
    store, finished_jobs = open_store(name), []
    search_options = SearchOptions(SPACE, trial_count, seed=0, prune=True, **options)
    with closing(SearchWriter(store, PROBLEM, lambda _: None)) as writer:
        state = store.load_search_state(trial_count)
        scheduler = Scheduler(PROBLEM, search_options, state, writer.add_trial, writer.set_state, store.checkpoints)
        scheduler.set_plans([ExecutionPlan("cpu", 1)] * slots)
        store.move_displaced_trials(scheduler.optimizer.study)
        queue = []
        while True:
            while len(queue) <= slots and (job := scheduler.get_next_job(speculative=not queue)):
                queue.append(job)
            if not queue:
                break
            job = queue.pop(0)
            Path(job.checkpoint_directory).mkdir(parents=True, exist_ok=True)
            if len(finished_jobs) == job_count:
                break
            scheduler.save_results([simulate_job(job)])
            assert not (scheduler.is_running(job.trial) and Path(job.checkpoint_directory).exists())
            scheduler.record_results([simulate_job(job)])
            finished_jobs.append((job.trial, job.fold, json.dumps(job.params)))
    store.remove_stale_checkpoints()
    return finished_jobs


def describe_trials(name):
    trials = open_store(name).optuna_study.trials
    return [(trial.state, trial.params, trial.value, trial.intermediate_values, trial.user_attrs) for trial in trials]


@pytest.mark.parametrize(
    "make_options",
    [
        dict,
        pytest.param(lambda: {"pruner": optuna.pruners.HyperbandPruner(reduction_factor=2)}, marks=pytest.mark.system),
        pytest.param(lambda: {"sampler": "qmc"}, marks=pytest.mark.system),
        pytest.param(
            lambda: {
                "sampler": optuna.samplers.NSGAIISampler(population_size=2, seed=1),
                "pruner": optuna.pruners.SuccessiveHalvingPruner(1, 2),
            },
            marks=pytest.mark.system,
        ),
    ],
)
def test_search_interrupted_after_every_fold_equals_an_uninterrupted_one(make_options):
    expected_jobs = run_jobs("whole", **make_options())
    actual_jobs = [job for _ in expected_jobs for job in run_jobs("pieces", job_count=1, **make_options())]
    assert actual_jobs == expected_jobs
    assert describe_trials("pieces") == describe_trials("whole")
    assert TrialState.PRUNED in [state for state, *_ in describe_trials("whole")]
    assert not Path("pieces/checkpoints").exists()


def test_trial_behind_a_gap_is_stored_and_the_gap_is_filled_later():
    run_jobs("s", job_count=12, slots=3, trial_count=12)
    stored = open_store("s").optuna_study.trials
    waiting = {trial.number: trial.params for trial in stored if trial.state == TrialState.WAITING}
    assert waiting
    assert not waiting.keys() & {trial.number for trial in open_store("s").list_trials()}
    run_jobs("s", slots=3, trial_count=12)
    trials = open_store("s").list_trials()
    assert [trial.number for trial in trials] == list(range(12))
    assert {number: trials[number].params for number in waiting} == waiting


def test_unfinished_trials_keep_their_numbers_when_a_trial_is_enqueued_in_the_storage():
    earlier_jobs = run_jobs("s", job_count=4, slots=3)
    stored = open_store("s").optuna_study
    assert len(stored.trials) == 1
    stored.enqueue_trial({"signal": 2.5})  # takes the row of trial 1
    jobs = earlier_jobs + run_jobs("s", slots=3)
    trials = open_store("s").list_trials()
    assert len(jobs) == len(set(jobs))
    assert {(number, json.loads(params)["signal"]) for number, _, params in jobs} == {
        (trial.number, trial.params["signal"]) for trial in trials
    }
    assert [trial.params["signal"] for trial in trials].count(2.5) == 1
    assert len(trials) == 7
