"""The code that a model carries, and that its digest covers: sealtune's predictor and the user's `collate_fn`."""

import functools
import importlib.util
import json
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sealtune.errors import SealtuneError
from sealtune.storage.upgrades import upgrade_prediction_code
from sealtune_objectives import inference
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.inference.model import MODEL_FORMAT, Model, Parameters
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.serialization.pickled_models import decode_pickle, encode_pickle

ENTRY_FILE = "model_entry.py"
_FORMAT = 2


def attach_prediction_code(model: Model, path: Path, load_collate_fn: Callable[[], Parameters | None]) -> Model:
    """Return `model` with the code that is stored at `path`. The first call stores the present code.

    Claims and registered versions refer to a model by its digest, so an upgrade must not change the model's code.
    """
    if path.exists():
        record = json.loads(path.read_bytes())
    else:
        collate_fn = load_collate_fn()
        record = {
            "format": _FORMAT,
            "model_format": MODEL_FORMAT,
            "sources": {name: source.decode() for name, source in _read_installed_sources().items()},
            "collate_fn": collate_fn and encode_pickle(collate_fn),
        }
        with suppress(OSError):  # a read-only workspace can predict, but cannot test or promote
            write_atomic(path, json.dumps(record).encode())
    if "format" not in record:
        return upgrade_prediction_code(record, model)
    return replace(
        model,
        code={name: source.encode() for name, source in record["sources"].items()},
        collate_fn=record["collate_fn"] and decode_pickle(record["collate_fn"]),
        format=record["model_format"],
    )


def load_predictor(model: Model) -> Predictor:
    """Load `model` with the code that it carries, or with the installed code if it has none."""
    predictor_type = Predictor
    if model.code and model.code != _read_installed_sources():
        predictor_type = _import_predictor(tuple(model.code.items()))[0]
    with translate_loading_errors():
        return predictor_type(model)


@contextmanager
def translate_loading_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError) as error:
        raise SealtuneError(f"The model cannot be loaded: {error}") from error


@functools.cache
def _import_predictor(sources: tuple[tuple[str, bytes], ...]) -> tuple[Any, tempfile.TemporaryDirectory[str]]:
    """Import `sources` as a package of their own. The cache keeps their directory, because they import lazily."""
    directory = tempfile.TemporaryDirectory()
    for file_name, source in sources:
        Path(directory.name, file_name).write_bytes(source)
    name = f"sealtune_shipped_{uuid.uuid4().hex}"
    package = importlib.util.spec_from_file_location(name, Path(directory.name, "__init__.py"))
    assert package is not None
    sys.modules[name] = importlib.util.module_from_spec(package)
    return importlib.import_module(f"{name}.predictor").Predictor, directory


@functools.cache
def _read_installed_sources() -> dict[str, bytes]:
    paths = [*sorted(Path(inference.__file__).parent.glob("*.py")), Path(__file__).with_name(ENTRY_FILE)]
    return {path.name: path.read_bytes() for path in paths}
