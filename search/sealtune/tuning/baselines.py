"""Fits the baselines on a study's folds, in a process of their own, while the workers start and train.

Unlike a thread, a process can be stopped during a fit. It also shares no state with the user's process, such as
MLflow's autologging, warning filters or the size of thread pools.
"""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from sealtune.execution.local_cluster import WorkerProcess
from sealtune.storage.trial_file import TrialOutputs
from sealtune.tuning.learners import make_baseline
from sealtune_objectives.datasets.stored_rows import Inputs
from sealtune_objectives.learner import FoldResult, Job, Learner, Params
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Problem, TableInputs
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions, average_curves


class BaselineThread:
    """Sends the baselines to their process one at a time, and passes each result to `on_fitted`."""

    def __init__(
        self,
        names: Iterable[str],
        inputs: Inputs,
        problem: Problem,
        study_directory: Path,
        on_fitted: Callable[[str, TrialOutputs], None],
    ) -> None:
        self._on_fitted = on_fitted
        self._error_messages: list[str] = []
        self._is_cancelled = False
        self._worker = WorkerProcess()
        arguments = (names, inputs, problem, study_directory)
        self._thread = threading.Thread(target=self._fit_baselines, args=arguments, daemon=True)
        self._thread.start()

    def join(self, deadline: float) -> list[str]:
        """Wait until `deadline` (in `time.monotonic` seconds), and return a message for each missing baseline."""
        self._thread.join(deadline - time.monotonic() if math.isfinite(deadline) else None)
        self.cancel()
        return self._error_messages

    def cancel(self) -> None:
        self._is_cancelled = True
        self._worker.close()
        self._thread.join()

    def _fit_baselines(self, names: Iterable[str], inputs: Inputs, problem: Problem, study_directory: Path) -> None:
        for name in names:
            try:
                if self._is_cancelled:
                    raise TimeoutError
                with tempfile.TemporaryDirectory(dir=study_directory) as temp_directory:
                    directory = Path(temp_directory) if isinstance(inputs, TableInputs) else study_directory
                    learner, params, _ = make_baseline(name, inputs, problem, directory)
                    self._fit_baseline(name, learner, params)
            except Exception as error:  # the study is still useful without this baseline
                self._error_messages.append(
                    f"The {name} baseline was not fitted within `timeout`. Run the same command without it to add it."
                    if self._is_cancelled
                    else f"The {name} baseline could not be fitted: {error}"
                )
        self._worker.close()

    def _fit_baseline(self, name: str, learner: Learner, params: Params) -> None:
        make_trainer = learner.make_trainer_factory()
        jobs = [Job(0, fold_index, params, seed=fold_index) for fold_index in range(len(learner.problem.folds))]

        def fit_folds() -> list[FoldResult]:  # pickled by value, so the worker imports neither Optuna nor torch
            events = make_trainer(ExecutionPlan("cpu", slots=1), 0).advance(jobs, epochs=len(jobs))

            return [event for event in events if isinstance(event, FoldResult)]

        results = self._worker.call("run", fit_folds).result()
        if failure := next((result.failure for result in results if result.failure), None):
            raise ValueError(failure)
        pooled = OutOfFoldPredictions.from_folds(learner.problem, results)
        self._on_fitted(name, TrialOutputs(average_curves(results), pooled.logits, pooled.offsets))
