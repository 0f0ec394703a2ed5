"""Writes each trial to one MLflow run, over any number of updates and resumptions."""

from dataclasses import replace

from mlflow.entities import Experiment, Run

from sealtune.tracking.internals import insert_runs
from sealtune.tracking.store import Tracking
from sealtune.tracking.trial_runs import TrialRun, send_run

TRIAL_TAG = "sealtune.trial"


class TrialRunWriter:
    def __init__(self, tracking: Tracking, experiment: Experiment, study_runs: list[Run]) -> None:
        self._tracking = tracking
        self._client = tracking.client
        self._experiment = experiment
        runs = {int(run.data.tags[TRIAL_TAG]): run for run in study_runs if TRIAL_TAG in run.data.tags}
        self.run_ids = {number: str(run.info.run_id) for number, run in runs.items()}
        self._interrupted_runs = {number: run for number, run in runs.items() if _is_unfinished(run)}
        self.final_numbers = runs.keys() - self._interrupted_runs.keys()
        """The trials whose runs have ended, or were deleted by the user."""
        self._running_numbers = {
            number for number, run in self._interrupted_runs.items() if run.info.status == "RUNNING"
        }
        self._logged_steps: dict[int, set[tuple[str, int]]] = {}
        """The key and the step of each point that an unfinished run has."""

    def write_runs(self, runs: dict[int, TrialRun]) -> None:
        """Create or update the run of each trial number, with the points that it lacks."""
        updates = {number: update for number, run in runs.items() if (update := self._build_update(number, run))}
        ids = None
        if updates and self._tracking.is_workspace_store:
            existing_ids = [self.run_ids.get(number) for number in updates]
            ids = insert_runs(self._client, self._experiment, list(updates.values()), existing_ids)
        for index, (number, run) in enumerate(updates.items()):
            run_id = ids[index] if ids else send_run(self._client, self._experiment, run, self.run_ids.get(number))
            self.run_ids[number] = run_id
            if run.end_time is None:
                self._running_numbers.add(number)
                self._logged_steps.setdefault(number, set()).update((point.key, point.step) for point in run.points)
            else:
                self.final_numbers.add(number)
                self._running_numbers.discard(number)
                self._logged_steps.pop(number, None)

    def kill_running_runs(self) -> None:
        """Mark them as KILLED without an end time, so that a resumed trial can continue its run."""
        while self._running_numbers:
            self._client.update_run(self.run_ids[self._running_numbers.pop()], "KILLED")

    def _build_update(self, number: int, run: TrialRun) -> TrialRun | None:
        if number in self.final_numbers:
            return None
        is_update = number in self._logged_steps and run.end_time is None
        if interrupted := self._interrupted_runs.pop(number, None):
            self._reopen_run(number, interrupted, run.params)
        logged_steps = self._logged_steps.get(number, ())
        points = [point for point in run.points if (point.key, point.step) not in logged_steps]
        if is_update:
            return replace(run, points=points, tags={}, params={}) if points else None
        return replace(run, points=points)

    def _reopen_run(self, number: int, run: Run, params: dict[str, str]) -> None:
        run_id = run.info.run_id
        if run.data.params.items() <= params.items():
            self._client.update_run(run_id, "RUNNING")
            histories = (self._client.get_metric_history(run_id, key) for key in run.data.metrics)
            self._logged_steps[number] = {(point.key, point.step) for history in histories for point in history}
        else:  # the interrupted trial was lost and its number reused, but MLflow cannot change a run's params
            self._client.update_run(run_id, "KILLED")
            self._client.delete_tag(run_id, TRIAL_TAG)
            self._client.delete_run(run_id)
            del self.run_ids[number]


def _is_unfinished(run: Run) -> bool:
    is_killed = run.info.status == "KILLED" and not run.info.end_time
    return bool(run.info.lifecycle_stage == "active" and (run.info.status == "RUNNING" or is_killed))
