"""Prepares a study's frozen encoder: stores it, and gives the learner its outputs in place of the rows."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from sealtune.data.arrays import build_encoder_rows
from sealtune.data.collate import dump_collate_fn
from sealtune.settings import Settings
from sealtune.storage.functions import FunctionRegistry
from sealtune.tuning.progress import Reporter
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.stored_rows import IndexedRows, StoredRows
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import TensorRows
from sealtune_objectives.problem import RAW_DIRECTORY, TENSOR_DIRECTORY, TableInputs
from sealtune_objectives.serialization.fingerprint import compute_fingerprint
from sealtune_objectives.serialization.pickled_models import decode_pickle, encode_pickle
from sealtune_objectives.worker import Worker

COLLATE_FILE, _ENCODER_FILE, _WEIGHT_FILE = "collate_fn.json", "encoder.json", "encoder.safetensors"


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
    is_table = isinstance(source, TableInputs)
    StoredRows.write(
        directory / RAW_DIRECTORY,
        build_encoder_rows(source.frame, collate_fn) if isinstance(source, TableInputs) else source,
    )
    stored = StoredRows(directory / RAW_DIRECTORY)
    rows = RawRows(stored, collate_fn and dump_collate_fn(collate_fn, stored, settings.pickle))
    encoder = dump_encoder(functions.resolve_encoder(str(settings.encoder)), rows, settings.pickle)
    encoder.options["table"] = source.schema if is_table else None
    if rows.collate_fn:
        write_atomic(directory / COLLATE_FILE, encode_pickle(rows.collate_fn).encode())
    write_atomic(directory / _ENCODER_FILE, encode_pickle(encoder).encode())
    write_atomic(directory / _WEIGHT_FILE, safetensors.numpy.save(encoder.tensors))

    digest = hashlib.sha256(json.dumps(compute_encoder_fingerprint(settings, functions), sort_keys=True).encode())
    for path in sorted((directory / RAW_DIRECTORY).iterdir()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    cache_directory = get_cache_directory(directory) / digest.hexdigest()
    features = encode_rows(directory, stored, np.arange(len(stored)), settings.device, cache_directory, reporter)
    schema = encoder.options["outputs"]
    StoredRows.write(
        directory / TENSOR_DIRECTORY,
        IndexedRows.from_sources(schema, [(TensorRows(features), np.arange(len(features)))]),
    )


def get_cache_directory(study_directory: Path) -> Path:
    """Return the cache of the encoder's outputs. It is outside `study_directory`, which a failed attempt removes."""
    return study_directory.parents[1] / "encoder_cache" / study_directory.name


def load_encoder(directory: Path) -> Parameters:
    encoder = decode_pickle((directory / _ENCODER_FILE).read_text())
    return replace(encoder, tensors=safetensors.numpy.load_file(directory / _WEIGHT_FILE))


def encode_rows(
    directory: Path, rows: StoredRows, indices: Array, device: str, cache_directory: Path, reporter: Reporter
) -> Array:
    """Run the encoder that is stored in `directory` on the rows at `indices`, in this process."""
    from sealtune_objectives.datasets.encoder_outputs import RawRows, compute_features

    cpu, *gpus = Worker().list_devices(device)
    device = next((gpu for gpu in gpus if not gpu.error_message), cpu).device
    collate_fn = decode_pickle((directory / COLLATE_FILE).read_text()) if "collation" in rows.schema else None
    reporter.log_info(f"Encoding {len(indices):,} rows on {device}.")
    return compute_features(
        load_encoder(directory), RawRows(rows, collate_fn), indices, device, cache_directory, reporter.track_chunks
    )
