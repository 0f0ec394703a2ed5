"""The row indices of each slot's batches, and the random noise for dropout."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.mlp.inputs import Batch, DeviceTable

_NOISE_OFFSET_COUNT = 1024
_GPU_VALIDATION_CHUNK_ROWS = 4096


class Epoch(NamedTuple):
    """The random draws of all steps of one epoch, on the device.

    The step counter is a device tensor too, so a captured step can be replayed without arguments from the host.
    """

    rows: Tensor
    """Row indices, `[step, fold, row]`."""
    noise: Tensor
    """A pool of uniform noise, `[noise index, row]`. Sampling new noise for each step would add 10% to its time."""
    noise_indices: Tensor
    """Indices into `noise`, `[step, hidden unit]`."""
    step: Tensor

    def get_next_batch(self, table: DeviceTable, folds: Tensor) -> Batch:
        """Return the current step's batch, with one group for each entry of `folds`, and increment `step`."""
        row_indices = self.rows.index_select(0, self.step)[0].index_select(0, folds)
        noise = self.noise.index_select(0, self.noise_indices.index_select(0, self.step)[0])
        self.step.add_(1)
        return Batch(table.gather_rows(row_indices, folds), table.labels[row_indices], noise)


class Batches:
    """The training batches and validation rows of all folds.

    Every batch is full and every fold takes the same number of steps: a fold's permutation repeats when exhausted.
    """

    def __init__(self, problem: EncodedProblem, device: torch.device, noise_dtype: torch.dtype, seed: int) -> None:
        n_steps, batch_size, n_units = problem.steps_per_epoch, problem.config.batch_size, sum(problem.config.hidden)
        self._generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)
        self._train_rows = [torch.from_numpy(fold.train).to(device) for fold in problem.folds]
        noise = torch.rand(n_units + _NOISE_OFFSET_COUNT, batch_size, generator=self._generator, device=device)
        self.epoch = Epoch(
            rows=torch.zeros(n_steps, len(problem.folds), batch_size, dtype=torch.int64, device=device),
            noise=noise.to(noise_dtype),
            noise_indices=torch.zeros(n_steps, n_units, dtype=torch.int64, device=device),
            step=torch.zeros(1, dtype=torch.int64, device=device),
        )

        max_fold_size = max(len(fold.validation) for fold in problem.folds)
        self.validation_chunk = min(
            max_fold_size, _GPU_VALIDATION_CHUNK_ROWS if device.type == "cuda" else 2 * batch_size
        )
        rows = np.stack([np.resize(fold.validation, max_fold_size) for fold in problem.folds])
        validation_mask = np.stack([np.arange(max_fold_size) < len(fold.validation) for fold in problem.folds])
        self.validation_rows = torch.from_numpy(rows).to(device)
        """Row indices, `[fold, row]`. Shorter folds are padded to the length of the longest."""
        self.validation_mask = torch.from_numpy(validation_mask).to(device)

    def shuffle(self) -> None:
        """Sample the row order and the noise indices of the next epoch, in place."""
        epoch, device = self.epoch, self.epoch.rows.device
        for fold, rows in enumerate(self._train_rows):
            batch_rows = epoch.rows[:, fold]
            shuffled = rows.take(torch.randperm(len(rows), generator=self._generator, device=device))
            batch_rows.copy_(
                shuffled.repeat(-(-batch_rows.numel() // len(rows)))[: batch_rows.numel()].view(batch_rows.shape)
            )
        n_steps, n_units = epoch.noise_indices.shape
        offsets = torch.randint(_NOISE_OFFSET_COUNT, (n_steps, 1), generator=self._generator, device=device)
        epoch.noise_indices.copy_(offsets + torch.arange(n_units, device=device))
        epoch.step.zero_()
