"""The commands as Python functions. Heavy modules are imported where they are used, so that a worker starts early."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from sealtune.errors import InputError
from sealtune.lifecycle.request import parse_request
from sealtune.settings import SealSettings, Settings, suggest_close_match
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.workspace import Workspace
from sealtune.tuning.progress import Reporter

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from sealtune.registry.promotion import Promotion
    from sealtune.split import Split
    from sealtune.study import Study

P = ParamSpec("P")
R = TypeVar("R")
Columns = str | Sequence[str]
Function = Callable[..., Any] | str
"""A function, or its name as `module:function`."""


def _reject_unknown_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Report a misspelled setting as an `InputError` with a suggestion, like any other invalid setting."""
    known_names = inspect.signature(function).parameters

    @functools.wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in known_names:
                hint = (
                    " Only `tune` takes it."
                    if name in Settings.model_fields
                    else suggest_close_match(name, known_names)
                )
                raise InputError(f"`{function.__name__}` has no setting {name!r}.{hint}")
        return function(*args, **kwargs)

    return call_checked


@_reject_unknown_keywords
def tune(
    data: Any,
    *,
    target: str | int | None = None,
    name: str | None = None,
    positive: str | float | None = None,
    drop: Columns | None = None,
    keep: Columns | None = None,
    category: Columns | None = None,
    number: Columns | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["day-first", "month-first"] | None = None,
    test_data: Any = None,
    validation_data: Any = None,
    id: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    time: str | None = None,
    gap: float | str | None = None,
    stratify: str | None = None,
    random_split: bool | None = None,
    fresh_test: bool | None = None,
    resplit: bool | None = None,
    folds: int | None = None,
    seed: int | None = None,
    slices: Columns | None = None,
    metrics: str | Sequence[Function] | None = None,
    trials: int | None = None,
    timeout: float | str | None = None,
    prune: bool | None = None,
    space: Mapping[str, Any] | Function | None = None,
    sampler: "optuna.samplers.BaseSampler | str | None" = None,
    pruner: "optuna.pruners.BasePruner | str | None" = None,
    callbacks: Function | Sequence[Function] | None = None,
    enqueue: Sequence[dict[str, Any]] | None = None,
    hidden: int | str | Sequence[int] | None = None,
    batch_size: int | None = None,
    max_epochs: int | None = None,
    network: Function | None = None,
    augment: Function | None = None,
    loss: Function | None = None,
    optimizer: Function | None = None,
    scheduler: Function | None = None,
    scheduler_interval: Literal["step", "epoch"] | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    grad_clip: float | None = None,
    collate_fn: Function | None = None,
    eval_dataset: Any = None,
    encoder: Function | None = None,
    fit: Function | None = None,
    pickle: bool | None = None,
    standardise: bool | None = None,
    baselines: bool | None = None,
    refit: bool | None = None,
    device: str | None = None,
    workers: int | None = None,
    loader_workers: int | None = None,
    ray: str | None = None,
    cuda_graphs: bool | None = None,
    allow_code_change: bool | None = None,
    dry_run: bool | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> "Study | Any":
    """Run a study in the current directory, or resume the study of that name until it has `trials` trials.

    A setting that is None takes its value from `config`, or else its default.

    Args:
        data: A DataFrame, a path, a map-style Dataset, or a tuple `(inputs, labels)` or `(inputs, labels, groups)`.
        target: The column to predict. Required for a table.
        name: The name of the study and of its MLflow experiment. Default: the file's stem, or "study".
        positive: The label that F1 is computed for. Default: 1 or True, and of other labels the rarer one.
        drop: Columns that are not features.
        keep: Columns that are features even if they look like identifiers or free text.
        category: Columns to read as categories.
        number: Columns to read as numbers.
        encoding: The encoding of a text file that has no byte-order mark. Default: UTF-8.
        decimal: The decimal separator, for a file in which it is ambiguous.
        date_order: The order of day and month, for a file in which it is ambiguous.
        test_data: Rows to seal as the test set, in the same form as `data`. Default: a fifth of `data`.
        validation_data: Rows to validate on instead of cross-validation folds.
        id: The column that identifies a row to the guard. `predict` passes it through.
        weight: A column that weights each row in the training loss. It is never a feature, and F1 ignores it.
        group: A column whose groups each stay in one partition and one fold.
        time: A column to split by: the test takes the latest rows, and folds validate on later rows.
        gap: The time to leave out before each later partition, such as "7d". Requires `time`.
        stratify: A column to balance between partitions, in addition to the target.
        random_split: Split at random even if rows seem to depend on each other. Default: False.
        fresh_test: Seal rows that no earlier study has used. Default: False.
        resplit: Seal former development rows. The result is labeled as a later look. Default: False.
        folds: The number of folds; 1 is a single holdout. Default: 1, 3 or 5, by the size of the data.
        seed: The seed of the sampler, the folds and the weights. It never affects the test rows. Default: 0.
        slices: Columns by which the test result is broken down.
        metrics: Functions of the scored test rows. Each returns a number or a dict of numbers.
        trials: The total number of trials. Default: 24, or 1 for a fit function without a `space`.
        timeout: Seconds, or a duration such as "10m", after which baselines stop, as does the search once a trial
            is complete.
        prune: Let `pruner` stop unpromising trials. Default: True.
        space: For each hyperparameter an Optuna distribution, a tuple of bounds, a list of choices or a fixed value.
            Or `suggest(trial)`, which suggests the params of an Optuna trial, and may return others as a dict.
        sampler: An Optuna sampler, or "tpe", "random", "qmc" or "grid". Default: "tpe".
        pruner: An Optuna pruner. It receives the pooled F1 after each fold, or with a single holdout the validation F1
            after each epoch. Default: `FoldPruner()`.
        callbacks: Functions `callback(study, trial)`, which Optuna's study and each finished trial are passed to.
        enqueue: The params of trials to run after trial 0. The sampler chooses those that are missing.
        hidden: The sizes of the built-in network's hidden layers. Default: (96, 64).
        batch_size: The number of rows per training step. Default: 64 to 1024, by the size of the data.
        max_epochs: The epoch limit for one fold of a network. Default: 150.
        network: `build(input_shape, n_outputs, dropout, norm)`, which returns an `nn.Module` that outputs logits.
        augment: A function that transforms each training batch. Requires `network`.
        loss: `loss(outputs, labels)`, which returns a scalar. Requires `network`. Default: cross-entropy.
        optimizer: `optimizer(module, params)`, which returns an `Optimizer`. Requires `network`. Default: Adam.
        scheduler: `scheduler(optimizer, total_steps)`, which returns an `LRScheduler`. Requires `network`.
        scheduler_interval: Step the scheduler after each batch ("step") or after each "epoch". Default: "step".
        precision: "bfloat16" runs the forward pass of `network` under autocast. Default: "float32".
        grad_clip: The maximum norm of the gradient. Requires `network`.
        collate_fn: A function from a list of a Dataset's items to `(inputs, labels)`, as for a DataLoader.
        eval_dataset: The rows of `data` without random transforms, for validation, the test and the guard.
        encoder: A frozen `nn.Module`, or a function that returns one, from a batch of inputs to `[row, feature]`. It
            runs once for each row, and the built-in network, `network` or `fit` is trained on its outputs.
        fit: `fit(params, train, validation)`, which returns a trained model; or "trees" or "linear".
        pickle: Store the models of `fit` with pickle, and let a pickle hold data that your code refers to. Default:
            False.
        standardise: Standardize each feature of a single array. Default: only for the built-in network.
        baselines: Also fit a logistic regression and boosted trees on the same folds. Default: True.
        refit: Train the chosen params once on all development rows, and use that model. Default: only with `time`.
        device: "auto", "cpu", "cuda" (all GPUs) or "cuda:N". Default: "auto".
        workers: The number of worker processes; 0 trains in the calling process. Default: by the workload.
        loader_workers: The number of processes that read a Dataset's items. Default: one per core, up to 8.
        ray: The address of a Ray cluster to train on.
        cuda_graphs: Train many copies of a small `network` on each GPU at once, as CUDA graphs. Default: False.
        allow_code_change: Resume although your code, or a value that it captures, has changed. Default: False.
        dry_run: Write nothing, and return a `Preview` of the columns and the split. Default: False.
        config: A TOML file of settings.
        quiet: Print no progress and no warnings.

    Returns:
        The `Study`, or a `Preview` if `dry_run` is set.

    Raises:
        InputError: The data or the settings are invalid, or a setting has no effect in this call.
        RefusedError: The study has been tested, and more trials were requested.
    """
    request = parse_request(Settings, locals(), default_name="study")
    settings = request.settings
    if settings.dry_run:
        from sealtune.guard.ledger import Ledger
        from sealtune.guard.sealing import preview_split
        from sealtune.tuning.inputs import load_sources

        return preview_split(*load_sources(request.sources, settings), Ledger())
    from sealtune.execution.local_cluster import open_cluster

    with translate_storage_errors():
        cluster = open_cluster(settings.device, settings.workers, settings.ray, bool(settings.network))
        with closing(cluster):
            from sealtune.lifecycle.run import run_study
            from sealtune.study import Study

            store = request.open_store()
            run_study(store, request.sources, request.source_name, settings, cluster, Reporter(quiet))
    return Study(store)


@_reject_unknown_keywords
def seal(
    data: Any,
    *,
    target: str | int | None = None,
    name: str | None = None,
    positive: str | float | None = None,
    drop: Columns | None = None,
    keep: Columns | None = None,
    category: Columns | None = None,
    number: Columns | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["day-first", "month-first"] | None = None,
    test_data: Any = None,
    validation_data: Any = None,
    id: str | None = None,
    group: str | None = None,
    time: str | None = None,
    gap: float | str | None = None,
    stratify: str | None = None,
    random_split: bool | None = None,
    fresh_test: bool | None = None,
    resplit: bool | None = None,
    folds: int | None = None,
    seed: int | None = None,
    slices: Columns | None = None,
    metrics: str | Sequence[Function] | None = None,
    collate_fn: Function | None = None,
    eval_dataset: Any = None,
    loader_workers: int | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> "Split":
    """Seal test rows for a model that is trained elsewhere, or reopen the split of that name.

    A setting that is None takes its value from `config`, or else its default.

    Args:
        data: A DataFrame, a path, a map-style Dataset, or a tuple `(inputs, labels)` or `(inputs, labels, groups)`.
        target: The column to predict. Required for a table.
        name: The name of the split and of its MLflow experiment. Default: the file's stem, or "split".
        positive: The label that F1 is computed for. Default: 1 or True, and of other labels the rarer one.
        drop: Columns to remove from `Split.development` and from the model's inputs.
        keep: Columns that the model uses even if they look like identifiers.
        category: Columns to read as categories.
        number: Columns to read as numbers.
        encoding: The encoding of a text file that has no byte-order mark. Default: UTF-8.
        decimal: The decimal separator, for a file in which it is ambiguous.
        date_order: The order of day and month, for a file in which it is ambiguous.
        test_data: Rows to seal as the test set. Default: a fifth of `data`.
        validation_data: Rows that form the one validation fold.
        id: The column that identifies a row to the guard.
        group: A column whose groups each stay in one partition and one fold.
        time: A column to split by: the test takes the latest rows, and folds validate on later rows.
        gap: The time to leave out before each later partition, such as "7d". Requires `time`.
        stratify: A column to balance between partitions, in addition to the target.
        random_split: Split at random even if rows seem to depend on each other. Default: False.
        fresh_test: Seal rows that no earlier study has used. Default: False.
        resplit: Seal former development rows. The result is labeled as a later look. Default: False.
        folds: The number of `Split.folds`. Default: 1, 3 or 5, by the size of the data.
        seed: The seed of the folds. It never affects the test rows. Default: 0.
        slices: Columns by which the test result is broken down.
        metrics: Functions of the scored test rows. Each returns a number or a dict of numbers.
        collate_fn: A function from a list of a Dataset's items to `(inputs, labels)`, as for a DataLoader.
        eval_dataset: The rows of `data` without random transforms, for validation, the test and the guard.
        loader_workers: The number of processes that read a Dataset's items. Default: one per core, up to 8.
        config: A TOML file of settings.
        quiet: Print no summary and no warnings.

    Returns:
        The `Split`.

    Raises:
        InputError: The data or the settings are invalid, or a setting has no effect in this call.
    """
    request = parse_request(SealSettings, locals(), default_name="split")
    from sealtune.lifecycle.seal import seal_source
    from sealtune.split import Split

    store = request.open_store()
    with translate_storage_errors():
        return Split(store, seal_source(store, request.sources, request.source_name, request.settings, Reporter(quiet)))


def studies() -> list["Study"]:
    """Return the studies of the current directory."""
    from sealtune.storage.study_store import StudyStore
    from sealtune.study import Study

    return [Study(store) for store in StudyStore.list_all(Workspace())]


def predict(model: "str | Study", data: Any, encoding: str | None = None) -> "pd.DataFrame":
    """Return `prediction` and `probability_<label>` columns, with one row for each row of `data`.

    Args:
        model: A `Study`, a study's name, `models:/NAME@champion` or `models:/NAME/VERSION`.
        data: A DataFrame, a path, or arrays in the form that the study was given.
        encoding: The encoding of a text file that has no byte-order mark. Default: UTF-8.
    """
    if not isinstance(model, str):
        return model.predict(data, encoding=encoding)
    from sealtune.data.new_rows import predict_rows
    from sealtune.registry.lookup import resolve_model

    return predict_rows(*resolve_model(Workspace(), model), data, encoding)


def load_models(model: "str | Study") -> list[Any]:
    """Return your own trained modules, or what `fit` returned. This unpickles, so load only a model that you trust.

    Args:
        model: A `Study`, a study's name, `models:/NAME@champion` or `models:/NAME/VERSION`.
    """
    from sealtune.registry.lookup import load_registered_pickled_models
    from sealtune.study import open_study

    if isinstance(model, str) and model.startswith("models:/"):
        return load_registered_pickled_models(Workspace(), model)
    return open_study(model).load_models()


def compare(*studies: "str | Study") -> dict[str, Any]:
    """Compare studies on their shared validation rows, and return what `sealtune compare --json` prints.

    Args:
        *studies: Two or more studies, each a `Study` or its name.
    """
    from sealtune.study import compare_studies

    return compare_studies(studies).as_dict()


def delete(study: "str | Study") -> list[str]:
    """Delete a study and its files, and return the URIs of its registered versions, which are kept.

    Args:
        study: A `Study`, or its name.
    """
    from sealtune.lifecycle.delete import open_for_deletion
    from sealtune.study import Study

    return (Study(open_for_deletion(Workspace(), study)) if isinstance(study, str) else study).delete()


def rollback(model: str) -> "Promotion":
    """Move the `champion` alias back to the version that held it before, and return that version's `Promotion`.

    Args:
        model: The name of a registered model.
    """
    from sealtune.registry.promotion import rollback_champion
    from sealtune.tracking.store import Tracking

    tracking = Tracking.from_environment(Workspace())
    with tracking.translate_errors():
        return rollback_champion(tracking, model)
