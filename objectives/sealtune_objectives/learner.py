"""The protocol through which the search trains any kind of model, and the jobs and results that it exchanges."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from sealtune_objectives.inference.model import InputKind, Member, MemberKind, Parameters, Preprocessor
from sealtune_objectives.inference.network import Array
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import Problem

Params = Mapping[str, Any]
Curves = dict[str, Array]
"""One value per epoch, under names such as `train_loss` and `val_loss`. Empty for a learner without epochs."""


class TrackedRun(NamedTuple):
    tracking_uri: str
    experiment_id: str
    run_id: str


@dataclass(frozen=True)
class Job:
    """One model to train: one fold of one trial."""

    trial: int
    fold: int
    params: Params
    seed: int
    checkpoint_directory: str | None = None
    """Where the job may keep its state between runs. It may not exist yet."""
    epoch_count: int | None = None
    """If set, a network trains for exactly this many epochs, and keeps its last weights."""
    reports_epochs: bool = False
    """Whether a pruner needs an `EpochReport` for each epoch. The built-in network sends them only then."""
    run: TrackedRun | None = field(default=None, compare=False)
    """The trial's run, if the job's code logs to MLflow."""


@dataclass(frozen=True)
class EpochReport:
    """The metrics of one epoch of a job that is still running. The first `epoch` is 0."""

    job: Job
    epoch: int
    metrics: Mapping[str, float]


FROZEN_NAMES_KEY = "frozen"
"""In a `FoldModel`'s options: the names of the tensors that are probably equal in every fold and trial."""


class FoldModel(NamedTuple):
    kind: MemberKind
    parameters: Parameters


@dataclass(frozen=True)
class FoldResult:
    """The result of a job. A failed job has a `failure` message, and neither logits nor a model."""

    job: Job
    curves: Curves = field(default_factory=dict)
    model: FoldModel | None = None
    logits: Array = field(default_factory=lambda: np.empty(0))
    """`[row, class]`, for the fold's validation rows."""
    best_epoch: int | None = None
    failure: str | None = None
    has_broken_device: bool = False
    """Whether the failure left the worker's CUDA context unusable, as a device-side assert does."""

    @property
    def epoch_count(self) -> int:
        return max(map(len, self.curves.values()), default=0)


@dataclass(frozen=True)
class Preprocessing:
    """What a learner fits on the development rows before any trial. All trials share it."""

    input_kind: InputKind
    input_schema: Any
    preprocessor: Preprocessor

    def build_members(self, fold_models: Iterable[FoldModel]) -> tuple[Member, ...]:
        """Return one member for each of a trial's models, which are in fold order."""
        return tuple(
            Member(kind, replace(self.preprocessor, target_encoding_index=index), parameters, validation_fold=index)
            for index, (kind, parameters) in enumerate(fold_models)
        )


class Preflight(NamedTuple):
    config: dict[str, Any]
    """What all trials share, as JSON values. Trials are comparable only if it is equal."""
    ignored_names: tuple[str, ...] = ()
    """The searched hyperparameters that have no effect on the user's code."""


class TrialModels(NamedTuple):
    """Trained models of one set of params."""

    key: str
    """Identifies them within their study."""
    params: Params
    models: list[FoldModel]
    logits: Array
    """The logits that the first model gave the first fold's validation rows. Further rows may follow."""


LoadFunctions = Callable[[], Mapping[str, Callable[..., Any]]]
"""Returns a new, private copy of the user's functions, by the names of their settings."""


class Trainer(Protocol):
    """Trains jobs in a worker."""

    @property
    def plan(self) -> ExecutionPlan:
        """The plan in effect, which may be a fallback from the requested one."""

    def advance(
        self, jobs: Iterable[Job], epochs: int, cancelled: Collection[int] = ()
    ) -> Sequence[EpochReport | FoldResult]:
        """Queue `jobs`, drop the jobs of `cancelled` trials, train for `epochs`, and return what happened in order."""


TrainerFactory = Callable[[ExecutionPlan, int], Trainer]
"""Takes the plan and a seed. It is pickled for the worker, and holds all the rows that training needs."""

Runner = Callable[..., Any]
"""`run(function, *arguments)` calls `function` in a worker if there is one, because importing torch takes seconds."""


def run_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Learner(Protocol):
    """The driver's interface to one kind of model. It does not import torch.

    It reads the files that the `prepare_inputs` function of its module has written.
    """

    @property
    def problem(self) -> Problem: ...

    @property
    def workers_per_gpu(self) -> int:
        """How many workers saturate one GPU, or 0 if it cannot use one. Valid after `run_preflight_check`."""

    def run_preflight_check(self, run: Runner, is_minimal: bool = False) -> Preflight:
        """Raise `LearnerError` if a model could not be trained or exported. `is_minimal` checks one set of params."""

    def estimate_job_seconds(self) -> float:
        """Estimate one job's duration on one core. This is never a timing, so that a study is reproducible."""

    def plan_execution(self, device: DeviceInfo, job_count: float, max_concurrent_jobs: int) -> ExecutionPlan:
        """Return the plan for one worker that will train about `job_count` jobs."""

    def make_trainer_factory(self) -> TrainerFactory: ...

    def export_models(self, trial: TrialModels, run: Runner) -> list[FoldModel]:
        """Return the models in loadable form. The result is deterministic, since the digest covers it."""
