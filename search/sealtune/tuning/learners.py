"""Builds the learner that a study's settings select."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sealtune.data.collate import read_collate_fn, store_collate_fn
from sealtune.errors import InputError
from sealtune.execution.cluster import Cluster, make_runner
from sealtune.execution.local_cluster import WorkerProcess
from sealtune.settings import RECIPE_FUNCTIONS, Settings
from sealtune.storage import upgrades
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.search_state import SearchState
from sealtune.tuning.default_spaces import build_fit_space, build_search_space
from sealtune.tuning.optimizer import SearchOptions
from sealtune.tuning.scheduler import Scheduler
from sealtune.tuning.search_space import SearchSpace, get_extremes
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.datasets.stored_rows import Inputs, StoredRows
from sealtune_objectives.function import learner as function
from sealtune_objectives.function.builtin import BUILTIN_FIT_FUNCTIONS
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.learner import Learner, LoadFunctions, Params, Preprocessing, Runner
from sealtune_objectives.mlp import learner as mlp
from sealtune_objectives.module import learner as module
from sealtune_objectives.module.task import LoopSettings
from sealtune_objectives.planning import DeviceInfo, WorkloadEstimate
from sealtune_objectives.problem import (
    TENSOR_DIRECTORY,
    LearnerError,
    Problem,
    TableInputs,
    TrainingConfig,
    choose_batch_size,
)
from sealtune_objectives.serialization.user_code import Snapshot

# A user's network has no `hidden` setting, but stored studies are resumed only if their config is equal.
_MODULE_HIDDEN_SIZES = (128, 128)
# An encoder's many dense features need strong regularization. With 31 bins instead of 255, trees scored no worse on
# four sets of such features, in less than half the time.
_ENCODER_BASELINE_PARAMS: dict[str, dict[str, Any]] = {"linear": {"C": 0.01}, "trees": {"max_bins": 31}}


def prepare_inputs(settings: Settings, inputs: Inputs, problem: Problem, directory: Path) -> Preprocessing:
    """Fit the preprocessing that all trials share, and write the learner's files to `directory`."""
    learner_module = function if settings.fit else module if settings.network else mlp
    with translate_learner_errors():
        preprocessing: Preprocessing = learner_module.prepare_inputs(inputs, problem, directory)
    return preprocessing


def make_learner(
    settings: Settings,
    problem: Problem,
    directory: Path,
    preprocessing: Preprocessing,
    functions: FunctionRegistry,
    augmented_rows: AugmentedRows | None = None,
    cluster: Cluster | None = None,
    *,
    study_directory: Path | None = None,
    is_export_only: bool = False,
    is_new_study: bool = False,
) -> Learner:
    """Return the learner for a `directory` that `prepare_inputs` has filled. `cluster` is where it will train.

    `study_directory` defaults to `directory`. With `is_export_only`, `network` is the only function that must resolve.
    With `is_new_study`, the preflight check also finds the searched hyperparameters that have no effect.
    """
    settings = _get_head_settings(settings)
    space = build_search_space(settings, problem.n_training_rows, functions)
    examples = space.list_examples(study_directory or directory)
    searched_values = space.get_searched_values(directory) if is_new_study else {}

    def capture_functions() -> LoadFunctions:
        unused = dict.fromkeys(RECIPE_FUNCTIONS if is_export_only else ())
        return Snapshot(resolve_user_functions(settings.model_copy(update=unused), functions)).load

    if settings.collate_fn and not is_export_only:
        _store_collate_fn(settings, directory, functions)
    load_stored_collate_fn = partial(load_collate_fn, settings, directory, preprocessing, functions)
    if settings.fit:
        builtin = BUILTIN_FIT_FUNCTIONS.get(settings.fit)
        fit_options = function.FitOptions(
            capture_functions=_capture_builtin(settings.fit) if builtin else capture_functions,
            default_params=examples[0],
            allow_pickle=settings.pickle,
            device=settings.device,
            augmented_rows=None if builtin else augmented_rows,
            load_collate_fn=load_stored_collate_fn,
        )
        return function.FunctionLearner(problem, directory, preprocessing, fit_options)
    config = TrainingConfig(
        hidden=_MODULE_HIDDEN_SIZES if settings.network else settings.hidden or mlp.DEFAULT_HIDDEN_SIZES,
        batch_size=choose_batch_size(settings.batch_size, problem.n_training_rows),
        max_epochs=settings.max_epochs,
        decay_form=space.defaults["decay_form"],
    )
    if not settings.network:
        return mlp.MlpLearner(problem, directory, config, embeds_numbers=not settings.encoder)
    module_options = module.ModuleOptions(
        config=config,
        study_directory=study_directory or directory,
        has_default_batch_size=settings.batch_size is None,
        standard_param_names=(*space.specs, "batch_size"),
        preflight_params=_list_preflight_params(space) if space.distributions else [*examples],
        capture_functions=capture_functions,
        choose_device=partial(_choose_device, settings, space, cluster),
        start_process=_start_process,
        augmented_rows=augmented_rows,
        function_names=tuple(name for name in RECIPE_FUNCTIONS if getattr(settings, name)),
        load_collate_fn=load_stored_collate_fn,
        allow_pickle=settings.pickle,
        loop=LoopSettings(settings.grad_clip, settings.scheduler_interval == "epoch", settings.precision == "bfloat16"),
        checks_schedule=is_new_study and settings.scheduler_interval is None,
        cuda_graphs=settings.cuda_graphs and settings.workers != 0,  # a failed capture would break the caller's CUDA
        searched_values=_select_user_applied_values(searched_values, space, bool(settings.optimizer)),
    )
    return module.ModuleLearner(problem, directory, preprocessing, module_options)


def load_collate_fn(
    settings: Settings, directory: Path, preprocessing: Preprocessing, functions: FunctionRegistry
) -> Parameters | None:
    """Return the pickle of `collate_fn` that validation and the stored model run, or None if there is no function."""
    if not settings.collate_fn:
        return None
    stored = read_collate_fn(directory) or upgrades.read_inline_collate_fn(preprocessing.input_schema)
    return stored or _store_collate_fn(settings, directory, functions)


def _get_head_settings(settings: Settings) -> Settings:
    """Return the learner's settings, which lack `collate_fn` if that belongs to an encoder."""
    return settings.model_copy(update={"collate_fn": None}) if settings.encoder else settings


def _store_collate_fn(settings: Settings, directory: Path, functions: FunctionRegistry) -> Parameters:
    rows = StoredRows(directory / TENSOR_DIRECTORY)
    return store_collate_fn(functions.resolve(str(settings.collate_fn)), rows, settings.pickle, directory)


def resolve_user_functions(settings: Settings, functions: FunctionRegistry) -> dict[str, Callable[..., Any]]:
    """Return the user's functions that take part in training, by the names of their settings."""
    names = {key: getattr(_get_head_settings(settings), key) for key in ("fit", "network", *RECIPE_FUNCTIONS)}
    return {key: functions.resolve(name) for key, name in names.items() if name and name not in BUILTIN_FIT_FUNCTIONS}


def compute_refit_epoch_count(settings: Settings, problem: Problem, median_best_epoch: float) -> int:
    """Return the number of passes that the median fold of `problem` had made over its rows after its best epoch.

    The built-in network takes as many steps in each fold as in the largest, so its epoch repeats a smaller fold's rows.
    """
    median_row_count = statistics.median(len(fold.train) for fold in problem.folds)
    passes_per_epoch = 1 if settings.network else problem.n_training_rows / median_row_count
    return min(round((median_best_epoch + 1) * passes_per_epoch), settings.max_epochs)


def make_baseline(
    name: str, inputs: Inputs, problem: Problem, directory: Path, stores_models: bool = False
) -> tuple[Learner, Params, Preprocessing]:
    """Return the learner, the params and the preprocessing of a baseline. Only an ensemble needs its models.

    `directory` is a new one for a table. For an encoder's outputs it is the one that holds them.
    """
    params = build_fit_space(name, {}).defaults
    if not isinstance(inputs, TableInputs):
        params = params | _ENCODER_BASELINE_PARAMS[name]
    options = function.FitOptions(_capture_builtin(name), params, stores_models=stores_models)
    preprocessing = function.prepare_inputs(inputs, problem, directory)
    return function.FunctionLearner(problem, directory, preprocessing, options), params, preprocessing


@contextmanager
def translate_learner_errors() -> Iterator[None]:
    try:
        yield
    except LearnerError as error:
        raise InputError(str(error)) from None


def _choose_device(settings: Settings, space: SearchSpace, cluster: Cluster | None, learner: Learner) -> DeviceInfo:
    """Return the device that `cluster` allocates to the first worker of the search."""
    if cluster is None:
        return DeviceInfo("cpu", has_bfloat16=False, can_compile=False)
    options = SearchOptions(space, settings.trials, settings.seed, settings.prune)
    scheduler = Scheduler(learner.problem, options, SearchState(), lambda _: None)
    seconds = scheduler.expected_job_count * learner.estimate_job_seconds()
    width = 1 if settings.ray else scheduler.max_concurrent_jobs  # Ray would start an actor for each concurrent job
    return cluster.allocate_devices(WorkloadEstimate(seconds, width, learner.workers_per_gpu), lambda _: None)[0]


@contextmanager
def _start_process() -> Iterator[Runner]:
    with closing(WorkerProcess()) as worker:
        yield make_runner(worker)


def _capture_builtin(name: str) -> Callable[[], LoadFunctions]:
    return lambda: partial(dict, fit=BUILTIN_FIT_FUNCTIONS[name])  # it has no state, so it needs no copy


def _list_preflight_params(space: SearchSpace) -> list[Params]:
    """Return params that cover each norm, and each bound or choice of the custom hyperparameters."""
    base = space.defaults | {"dropout": max(get_extremes(space.distributions["dropout"]))}
    variants: list[Params] = [base | {"norm": norm} for norm in get_extremes(space.distributions["norm"])]
    for name in space.custom_names:
        variants += [base | {name: value} for value in get_extremes(space.distributions[name]) if value != base[name]]
    return variants


def _select_user_applied_values(
    searched_values: dict[str, tuple[Any, ...]], space: SearchSpace, has_optimizer: bool
) -> dict[str, tuple[Any, ...]]:
    """Return the values of each searched hyperparameter that has no effect unless the user's code applies it."""
    standard_names = ["dropout", "norm", *(["weight_decay", "learning_rate"] if has_optimizer else [])]
    return {
        name: values
        for name, values in searched_values.items()
        if (name in standard_names or name not in (*space.specs, "batch_size"))
        and any(value != values[0] for value in values)
    }
