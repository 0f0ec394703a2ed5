"""Checkpoints of a fold in training. They are written by elapsed time, so a short fold writes none.

A checkpoint is one pickle, so its objects keep their references to each other and to their copied globals.
"""

import pickle
import random
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sealtune_objectives.atomic_write import open_atomic
from sealtune_objectives.serialization.user_code import (
    NAMESPACES,
    CopyingPickler,
    dump_with_user_modules,
    reduce_mapped_array,
)
from sealtune_objectives.user_errors import describe_error

# The number is the version of the format. Another Python cannot read the pickled bytecode, so it restarts the fold.
_FILE_NAME = f"network-2-{sys.implementation.cache_tag}.pt"
_FORMAT_1_FILE_NAME = "network-1.pt"
_MIN_INTERVAL_SECONDS = 5
_MAX_WRITING_FRACTION = 0.02


class _CheckpointPickler(CopyingPickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_mapped_array(value) or super().reducer_override(value)


_PICKLE_MODULE: Any = SimpleNamespace(__name__="pickle", Pickler=_CheckpointPickler)


class Checkpointer:
    def __init__(self, directory: str | None, device: str) -> None:
        self._directory = None if directory is None else Path(directory)
        self._device = device
        self._due_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    @property
    def is_due(self) -> bool:
        return self._directory is not None and time.monotonic() >= self._due_time

    def save(self, state: Any) -> None:
        """Write `state` and the global random state. If the write fails, warn and keep the previous checkpoint."""
        assert self._directory is not None
        path, start_time = self._directory / _FILE_NAME, time.monotonic()
        gpu_state = None if self._device == "cpu" else torch.cuda.get_rng_state(self._device)
        random_states = (random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu_state)  # noqa: NPY002

        def write_file() -> None:
            with open_atomic(path) as file:
                torch.save((state, random_states, NAMESPACES), file, _PICKLE_MODULE, pickle.HIGHEST_PROTOCOL)

        try:
            dump_with_user_modules(write_file)
        except Exception as error:  # a full disk, or an object of the user's that cannot be pickled
            warnings.warn(
                f"A checkpoint cannot be written ({describe_error(error)}). After an interruption, the fold will "
                f"repeat the epochs since its last checkpoint.",
                stacklevel=1,
            )
        seconds = time.monotonic() - start_time
        self._due_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, seconds / _MAX_WRITING_FRACTION)

    def restore(self, initial_state: Any) -> Any:
        """Restore the global random state and return the saved state. Without a checkpoint, return `initial_state`."""
        paths = [self._directory / name for name in (_FILE_NAME, _FORMAT_1_FILE_NAME)] if self._directory else []
        if (path := next(filter(Path.exists, paths), None)) is None:
            return initial_state
        state, random_states, *_ = torch.load(path, self._map_storage, weights_only=False)
        python_state, numpy_state, cpu_state, gpu_state = random_states
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(cpu_state)
        if gpu_state is not None and self._device != "cpu":
            torch.cuda.set_rng_state(gpu_state, self._device)
        return state if path.name == _FILE_NAME else _upgrade_format_1(state, initial_state)

    def _map_storage(self, storage: Any, location: str) -> Any:
        """Leave a tensor on the CPU if it was there, and otherwise move it to the device that the fold now has."""
        return storage if "cpu" in (location, self._device) else storage.to(device=torch.device(self._device))


def _upgrade_format_1(stored: dict[str, Any], state: Any) -> Any:
    """Load the separate `state_dict`s of format 1 into the new `state`."""
    for name in stored.keys() & {"network", "optimizer", "scheduler", "loss", "augment"}:
        getattr(state, name).load_state_dict(stored[name])
    for name, buffer in state.network.named_buffers():
        buffer.data = stored["buffers"][name].to(buffer.device)
    state.best_weights, state.loss_sum = stored["best_state"], stored["loss_sum"]
    state.step, state.history = stored["step"], stored["history"]
    return state
