"""The encoded table on the device, its batches with their dropout noise, and their conversion to network inputs.

Row indices have shape `[group, row]`. There is either one group that all slots share, or one group per slot.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.inference.network import Array
from sealtune_objectives.mlp.basis import Basis

_MAX_TABULATED_BYTES = 128 << 20
_ROWS_PER_CHUNK = 1024
_NOISE_OFFSET_COUNT = 1024
_GPU_VALIDATION_CHUNK_ROWS = 4096


class Rows(NamedTuple):
    features: Tensor
    """Encoded features, `[group, row, feature]`."""
    functions: Tensor | None
    """The basis function values of these rows, or None if they were not precomputed."""


class Batch(NamedTuple):
    rows: Rows
    labels: Tensor
    noise: Tensor
    """Uniform dropout noise, `[hidden unit, row]`, shared by all slots."""
    weights: Tensor | None = None


class Inputs(NamedTuple):
    functions: Tensor
    """Basis function values, `[embedded feature, group, function, row]`."""
    passthrough: Tensor
    """Passthrough features, `[group, feature, row]`."""


class DeviceBasis(NamedTuple):
    """A `Basis` on the device. Its floating-point tensors have a trailing axis that broadcasts over rows."""

    embedded: Tensor
    lower: Tensor
    upper: Tensor
    center: Tensor
    scale: Tensor
    passthrough: Tensor
    passthrough_center: Tensor
    passthrough_scale: Tensor

    @classmethod
    def from_basis(cls, basis: Basis, device: torch.device) -> "DeviceBasis":
        def to_device(array: Array) -> Tensor:
            tensor = torch.tensor(array, device=device)
            if not tensor.is_floating_point():
                return tensor
            return tensor.to(torch.get_default_dtype())[..., None].contiguous()

        return cls(*(to_device(getattr(basis, name)) for name in cls._fields))

    def evaluate_functions(self, features: Tensor) -> Tensor:
        embedded = features.permute(2, 0, 1).index_select(0, self.embedded)[:, :, None]
        functions = embedded.maximum(self.lower[:, None]).clamp_max_(self.upper[:, None])
        return functions.sub_(self.center[:, None]).mul_(self.scale[:, None])


def build_network_inputs(rows: Rows, basis: DeviceBasis, dtype: torch.dtype) -> Inputs:
    functions = basis.evaluate_functions(rows.features) if rows.functions is None else rows.functions
    passthrough = rows.features.mT.index_select(1, basis.passthrough) - basis.passthrough_center
    return Inputs(functions.to(dtype), passthrough.mul_(basis.passthrough_scale).to(dtype))


class DeviceTable(NamedTuple):
    """The problem's arrays on the device. On a CPU the tensors share memory with the arrays."""

    features: Tensor
    labels: Tensor
    target_columns: Tensor | None = None
    target_values: Tensor | None = None
    """Each fold's target encodings for training, `[fold * n_rows + row, column]`."""
    functions: Tensor | None = None
    """Precomputed basis function values, `[embedded feature, row, function]`."""
    weights: Tensor | None = None
    """Each fold's loss weights, `[fold, row]`."""

    @classmethod
    def from_problem(cls, problem: EncodedProblem, device: torch.device) -> "DeviceTable":
        arrays = [problem.features, problem.labels.astype(np.int64)]
        if encodings := problem.target_encodings:
            arrays += [encodings.columns, encodings.values.reshape(-1, len(encodings.columns))]
        table = cls(*(torch.from_numpy(array).to(device) for array in arrays))
        if problem.weights is None:
            return table
        weights = np.array([problem.compute_loss_weights(index) for index in range(len(problem.folds))])
        return table._replace(weights=torch.from_numpy(weights).to(device))

    def gather_weights(self, row_indices: Tensor, folds: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights.take(row_indices + folds[:, None] * len(self.features))

    def precompute_functions(self, basis: DeviceBasis, dtype: torch.dtype) -> "DeviceTable":
        """Return a table with the basis functions of all rows precomputed, if they fit in `_MAX_TABULATED_BYTES`.

        In eager mode, a lookup is twice as fast as evaluating the functions.
        """
        n_embedded, n_functions, _ = basis.scale.shape
        if len(self.features) * n_embedded * n_functions * dtype.itemsize > _MAX_TABULATED_BYTES:
            return self
        cache = torch.empty(n_embedded, len(self.features), n_functions, dtype=dtype)
        for chunk, features in zip(cache.split(_ROWS_PER_CHUNK, 1), self.features.split(_ROWS_PER_CHUNK), strict=True):
            chunk.copy_(basis.evaluate_functions(features[None])[:, 0].mT)
        return self._replace(functions=cache)

    def gather_rows(self, row_indices: Tensor, training_folds: Tensor | None = None) -> Rows:
        """Gather the rows at `row_indices`, encoded for validation.

        If `training_folds` gives each group's fold, use that fold's target encodings for training instead.
        """
        features = embedding(row_indices, self.features)
        if training_folds is not None and self.target_columns is not None and self.target_values is not None:
            fold_row_indices = row_indices + training_folds[:, None] * len(self.features)
            features.index_copy_(2, self.target_columns, embedding(fold_row_indices, self.target_values))
        if self.functions is None:
            return Rows(features, None)
        return Rows(features, self.functions.index_select(1, row_indices.flatten()).unflatten(1, row_indices.shape).mT)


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
        weights = table.gather_weights(row_indices, folds)
        return Batch(table.gather_rows(row_indices, folds), table.labels[row_indices], noise, weights)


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
