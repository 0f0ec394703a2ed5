"""Prepares a study's frozen encoder: stores it, and gives the learner its outputs in place of the rows."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from sealtune.data.arrays import build_encoder_rows
from sealtune.data.collate import read_collate_fn, store_collate_fn
from sealtune.settings import Settings
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.progress import Reporter
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.stored_rows import IndexedRows, ItemRows, StoredRows
from sealtune_objectives.inference.encoder import convert_table
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.tensors import TensorRows
from sealtune_objectives.problem import RAW_DIRECTORY, TENSOR_DIRECTORY, TableInputs
from sealtune_objectives.serialization.fingerprint import compute_fingerprint
from sealtune_objectives.serialization.pickled_models import decode_pickle, encode_pickle
from sealtune_objectives.worker import find_usable_gpu

if TYPE_CHECKING:
    from sealtune.guard.evaluation import SpentRows
    from sealtune_objectives.datasets.encoder_outputs import RawRows

_ENCODER_FILE, _WEIGHT_FILE = "encoder.json", "encoder.safetensors"


def compute_encoder_fingerprint(settings: Settings, functions: FunctionRegistry) -> dict[str, str]:
    """Return the fingerprint of the encoder's module, with its weights, and of `collate_fn`."""
    code = {"encoder": functions.resolve_encoder(str(settings.encoder))}
    return compute_fingerprint(
        code | ({"collate_fn": functions.resolve(settings.collate_fn)} if settings.collate_fn else {})
    )


def prepare_encoder(
    source: IndexedRows | TableInputs,
    settings: Settings,
    directory: Path,
    functions: FunctionRegistry,
    reporter: Reporter,
) -> None:
    """Store the encoder and the development rows in `directory`, and its outputs as the rows that a learner reads."""
    from sealtune_objectives.datasets.encoder_outputs import RawRows, dump_encoder  # imports torch

    collate_fn = functions.resolve(settings.collate_fn) if settings.collate_fn else None
    raw_rows = build_encoder_rows(source.frame, collate_fn) if isinstance(source, TableInputs) else source
    stored = StoredRows.write(directory / RAW_DIRECTORY, raw_rows)
    rows = RawRows(stored, collate_fn and store_collate_fn(collate_fn, stored, settings.pickle, directory))
    encoder = dump_encoder(functions.resolve_encoder(str(settings.encoder)), rows, settings.pickle)
    encoder.options["table"] = source.schema if isinstance(source, TableInputs) else None
    write_atomic(directory / _ENCODER_FILE, encode_pickle(encoder).encode())
    write_atomic(directory / _WEIGHT_FILE, safetensors.numpy.save(encoder.tensors))

    digest = hashlib.sha256(json.dumps(compute_encoder_fingerprint(settings, functions), sort_keys=True).encode())
    for path in sorted((directory / RAW_DIRECTORY).iterdir()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    cache_directory, indices = get_cache_directory(directory) / digest.hexdigest(), np.arange(len(stored))
    features = _encode_rows(encoder, rows, indices, settings.device, cache_directory, reporter)
    outputs = IndexedRows.from_sources(encoder.options["outputs"], [(TensorRows(features), indices)])
    StoredRows.write(directory / TENSOR_DIRECTORY, outputs)


def get_cache_directory(study_directory: Path) -> Path:
    """Return the cache of the encoder's outputs. It is outside `study_directory`, which a failed attempt removes."""
    return study_directory.parents[1] / "encoder_cache" / study_directory.name


def load_encoder(directory: Path) -> Parameters:
    encoder = decode_pickle((directory / _ENCODER_FILE).read_text())
    return replace(encoder, tensors=safetensors.numpy.load_file(directory / _WEIGHT_FILE))


def encode_spent_rows(
    study: StudyStore, spent: "SpentRows", device: str, temp_directory: Path, reporter: Reporter
) -> Array:
    """Run the study's stored encoder on its test rows."""
    from sealtune_objectives.datasets.encoder_outputs import RawRows

    encoder = load_encoder(study.path)
    schema = encoder.options["inputs"]
    if spent.tensors:
        stored, indices = spent.tensors
    else:
        items = convert_table(read_rows(encoder.options["table"], spent.frame), "collation" in schema)
        source = ItemRows(items, schema["collation"]["item_format"]) if "collation" in schema else TensorRows(items)
        indices = np.arange(len(spent.frame))
        stored = StoredRows.write(temp_directory / RAW_DIRECTORY, IndexedRows.from_sources(schema, [(source, indices)]))
    rows = RawRows(stored, read_collate_fn(study.path))
    return _encode_rows(encoder, rows, indices, device, temp_directory / "cache", reporter)


def _encode_rows(
    encoder: Parameters, rows: "RawRows", indices: Array, device: str, cache_directory: Path, reporter: Reporter
) -> Array:
    from sealtune_objectives.datasets.encoder_outputs import compute_features

    device = find_usable_gpu(device) or "cpu"
    reporter.log_info(f"Encoding {len(indices):,} rows on {device}.")
    return compute_features(encoder, rows, indices, device, cache_directory, reporter.track_chunks)
