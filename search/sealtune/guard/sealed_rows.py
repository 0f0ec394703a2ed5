"""A study's copy of its full table and of its held-out tensor rows. Only the guard may import this module."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from sealtune.storage.io import write_frame, write_row_labels
from sealtune_objectives.atomic_write import open_atomic, write_atomic
from sealtune_objectives.datasets.stored_rows import IndexedRows, StoredRows
from sealtune_objectives.inference.network import Array

_DIRECTORY = Path("sealed", "inputs")
_POSITIONS = "positions.npy"


@dataclass(frozen=True)
class SealedTable:
    frame: pd.DataFrame
    labels: Array
    partitions: Array
    clusters: Array
    """The cluster id of each sealed row."""

    def store(self, study_directory: Path, row_labels: pd.Index) -> None:
        directory = study_directory / "sealed"
        arrays = {"labels": self.labels, "sides": self.partitions, "units": self.clusters}
        write_atomic(directory / "sides.safetensors", safetensors.numpy.save(arrays))
        write_frame(self.frame, directory / "table.parquet")
        write_row_labels(row_labels, directory)

    @classmethod
    def open(cls, study_directory: Path) -> "SealedTable":
        directory = study_directory / "sealed"
        arrays = safetensors.numpy.load_file(directory / "sides.safetensors")
        frame = pd.read_parquet(directory / "table.parquet")
        return cls(frame, arrays["labels"], arrays["sides"], arrays["units"])


def store_sealed_tensors(study_directory: Path, tensors: IndexedRows, development: Array) -> None:
    held_out = np.setdiff1d(np.arange(len(tensors.source_indices)), development)
    StoredRows.write(study_directory / _DIRECTORY, tensors.subset(held_out))
    with open_atomic(study_directory / _DIRECTORY / _POSITIONS) as file:
        np.save(file, held_out)


def open_sealed_tensors(study_directory: Path, positions: Array) -> tuple[StoredRows, Array]:
    """Return the held-out rows, and the indices in them of `positions` in the study's full table."""
    held_out = np.load(study_directory / _DIRECTORY / _POSITIONS)
    return StoredRows(study_directory / _DIRECTORY), np.searchsorted(held_out, positions)
