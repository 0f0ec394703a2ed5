"""Validates the arguments of `tune` and `seal`. Imports no heavy library, so that a worker can start early."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sealtune.errors import InputError
from sealtune.settings import (
    ENCODER_AUGMENTATION_MESSAGE,
    RECIPE_FUNCTIONS,
    Settings,
    check_space_is_unambiguous,
    read_config,
    validate_settings,
)
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.workspace import Workspace

if TYPE_CHECKING:
    from sealtune.storage.study_store import StudyStore

# Lambdas are named in this order, so the settings that may change on resumption come last.
_FUNCTION_SETTINGS = ("network", "fit", "encoder", *RECIPE_FUNCTIONS, "space", "metrics", "callbacks")


@dataclass(frozen=True)
class Request:
    settings: Settings
    sources: list[Any]
    """The main, validation and test data, each None if not provided."""
    source_name: str
    workspace: Workspace
    functions: FunctionRegistry

    def open_store(self) -> "StudyStore":
        from sealtune.storage.study_store import StudyStore

        return StudyStore(self.workspace, self.settings.name, self.functions)


def parse_request(settings_type: type[Settings], arguments: Mapping[str, Any], default_name: str) -> Request:
    """Merge the defaults, the `config` file and the `arguments` that are not None, in increasing priority."""
    keywords = dict(arguments)
    data, config, eval_dataset = keywords.pop("data"), keywords.pop("config"), keywords.pop("eval_dataset", None)
    del keywords["quiet"]
    check_space_is_unambiguous(keywords.get("space"))
    values: dict[str, Any] = {"name": default_name}
    is_table = True
    if isinstance(data, str | os.PathLike):
        source_name = Path(data).name
        values["name"] = Path(re.sub(r"(?i)\.(gz|zip)$", "", source_name)).stem
    else:
        from sealtune.data.arrays import is_tensor_data

        source_name = type(data).__name__
        if is_tensor_data(data):
            values["target"], is_table = "label", False
    if config:
        values |= read_config(Path(config))
    values |= {name: value for name, value in keywords.items() if value is not None}
    sources = [data, values.pop("validation_data", None), values.pop("test_data", None)]
    workspace = Workspace()
    functions = FunctionRegistry(workspace)
    for name in _FUNCTION_SETTINGS:
        if name in values:
            if name in (*RECIPE_FUNCTIONS, "encoder") and not (callable(values[name]) or isinstance(values[name], str)):
                raise InputError(
                    f"`{name}` must be a function, or its name as module:function, got {type(values[name]).__name__}."
                )
            # Another process would instantiate a bare class name for `loss`, without the instance's arguments.
            values[name] = functions.register(values[name], " instance" if name in ("loss", "encoder") else "")
    values |= {name: functions.register_instance(values[name]) for name in ("sampler", "pruner") if name in values}
    if tune_only := sorted(values.keys() & Settings.model_fields.keys() - keywords.keys()):  # keys of a `config` file
        raise InputError(f"Only `tune` takes {', '.join(tune_only)}. Remove that from the `config` file.")
    settings = validate_settings(settings_type, values)
    for name, reason in _iter_unused_settings(settings, data):
        # A study's exported settings.toml lists every setting, with `standardise = true` also for a table.
        default = True if name == "standardise" else settings_type.model_fields[name].default
        if keywords.get(name) is not None or (name in values and getattr(settings, name) != default):
            raise InputError(f"`{name}` has no effect {reason}. Remove it.")
    if settings.encoding:
        from sealtune.data.files import check_encoding_is_used

        check_encoding_is_used(settings.encoding, sources)
    if eval_dataset is not None and settings.encoder:
        raise InputError(ENCODER_AUGMENTATION_MESSAGE)
    if eval_dataset is not None or (settings.collate_fn and not (settings.encoder and is_table)):
        from sealtune.data.arrays import DatasetSource

        collate_fn = functions.resolve(settings.collate_fn) if settings.collate_fn else None
        sources[0] = DatasetSource(data, eval_dataset, collate_fn)
    if settings.network or settings.fit or settings.encoder:
        workspace.make_importable()
    return Request(settings, sources, source_name, workspace, functions)


def _iter_unused_settings(settings: Settings, data: Any) -> Iterator[tuple[str, str]]:
    """Yield each setting that cannot affect this call, with the reason."""
    if settings.fit:
        yield "max_epochs", "with `fit`, which runs its own training loop"
    # `keeps_text` holds for a user's `fit` or `encoder`, and for `seal`.
    if not (settings.network or settings.keeps_text):
        yield "collate_fn", "without your own `network`, `fit` or `encoder`"
    if settings.pickle and settings.fit in ("trees", "linear"):
        yield "pickle", f"with `fit={settings.fit!r}`, whose models are never pickled"
    if not isinstance(data, str | os.PathLike):
        from sealtune.data.arrays import is_tensor_data

        if is_tensor_data(data):
            yield from _iter_unused_tensor_settings(settings, data)
            return
    yield "loader_workers", "on a table: it applies to a Dataset"
    if not settings.encoder:
        yield "standardise", "on a table: it applies to inputs that are a single array"


def _iter_unused_tensor_settings(settings: Settings, data: Any) -> Iterator[tuple[str, str]]:
    import pandas as pd

    from sealtune_objectives.inference.cells import normalize_name
    from sealtune_objectives.inference.tensors import get_structure, is_dataset

    parts = data if isinstance(data, tuple) and data else (data,)
    if settings.standardise and not settings.encoder and (is_dataset(parts[0]) or get_structure(parts[0]) != "tensor"):
        yield "standardise", "on a Dataset or on several arrays: it applies to inputs that are a single array"
    if not (is_dataset(parts[0]) or len(parts) > 3):
        yield "loader_workers", "on arrays: it applies to a Dataset"
    if settings.baselines and not settings.encoder:
        yield "baselines", "on arrays or a Dataset: baselines are fitted only on tables and on an encoder's outputs"
    # The column settings still apply to the frame in `(inputs, labels, frame)`, but none of its columns is a feature.
    frame = parts[2] if len(parts) == 3 and isinstance(parts[2], pd.DataFrame) else pd.DataFrame()
    frame_columns = set(map(normalize_name, [*frame.columns, settings.target]))
    unused = ["keep", *(["decimal", "date_order"] if frame.empty else [])]
    for name in ("drop", "category", "number"):
        if not frame_columns.issuperset(map(normalize_name, getattr(settings, name))):
            unused.append(name)
    for name in unused:
        yield name, "on arrays or a Dataset, whose elements are not columns"
