"""The batches of one job: read from the host's memory or from disk, or gathered from rows that stay on the device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sealtune_objectives.datasets.loaders import AugmentedRows, iter_prefetched
from sealtune_objectives.datasets.stored_rows import Rows, list_items
from sealtune_objectives.inference.collation import build_item, split_batch
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.program import get_inference_batch_size
from sealtune_objectives.inference.tensors import ItemFormat, NamedArrays
from sealtune_objectives.learner import Job
from sealtune_objectives.module.task import Task
from sealtune_objectives.problem import LearnerError

# On a GPU, threads read stored batches ahead if copying one takes longer than switching threads.
_MIN_PREFETCHED_ELEMENTS, _PREFETCH_THREAD_COUNT = 500_000, 2


class Batch(NamedTuple):
    inputs: list[Tensor]
    labels: Tensor
    weights: Tensor | None


def shuffle_rows(task: Task, job: Job, epoch: int) -> Array:
    """Return row indices `[step, row]`. The last batch is filled from the first, so it never has a single row."""
    permutation = np.random.default_rng([job.seed, epoch]).permutation(task.problem.folds[job.fold].train)
    return np.resize(permutation, (task.count_batches(job), task.get_batch_size(job.params)))


class FoldBatches:
    """Loads the batches of one job from the host's memory or from disk.

    No method may advance a global random generator, or a resumed fold would differ from an uninterrupted one.
    """

    def __init__(self, task: Task, job: Job, device: str) -> None:
        self._task = task
        self._job = job
        self._device = device
        self._fold = task.problem.folds[job.fold]
        self._labels = task.problem.labels.astype(np.int64)
        self._weights = task.problem.compute_loss_weights(job.fold)
        self.steps_per_epoch = task.count_batches(job)
        is_large = task.get_batch_size(job.params) * task.builder.row_element_count >= _MIN_PREFETCHED_ELEMENTS
        self._prefetch_count = _PREFETCH_THREAD_COUNT if is_large and device != "cpu" else 0
        validation = self._fold.validation
        self._validation_order = (
            task.collated.argsort_shapes(validation) if task.collated else np.arange(len(validation))
        )

    def start_epoch(self, epoch: int, first_step: int) -> None:
        rows = self._task.training_rows[self._job.fold]
        batches = shuffle_rows(self._task, self._job, epoch)[first_step:]
        if isinstance(rows, AugmentedRows):
            seeds = np.random.SeedSequence([self._job.seed, epoch]).spawn(1)[0].generate_state(self.steps_per_epoch)
            requests = zip(batches, seeds[first_step:].tolist(), strict=True)
            parts = iter_prefetched(rows.read, requests, rows.prefetch_count)
        else:
            parts = iter_prefetched(rows.take, batches, self._prefetch_count)
        self._training_rows = zip(parts, batches, strict=True)

    def load_next_batch(self, collate_fn: Callable[[list[Any]], Any] | None = None) -> Batch:
        parts, indices = next(self._training_rows)
        labels = self._labels[indices]
        if collate_fn and self._task.collated:
            item_format = self._task.collated.collator.item_format
            if self._weights is None:
                parts, labels = self._collate_items(collate_fn, item_format, parts, labels)
            else:  # `collate_fn` may reorder the items, so it gets their positions as labels
                item_format = {**item_format, "label": {**item_format["label"], "dtype": "int64"}}
                parts, order = self._collate_items(collate_fn, item_format, parts, np.arange(len(indices)))
                if sorted(order) != list(range(len(indices))):
                    raise LearnerError("With `weight`, `collate_fn` must return any integer labels unchanged.")
                indices, labels = indices[order], labels[order]
        return self._move_to_device(parts, labels, indices)

    def _collate_items(
        self, collate_fn: Callable[[list[Any]], Any], item_format: ItemFormat, parts: NamedArrays, labels: Array
    ) -> tuple[NamedArrays, Array]:
        rows = zip(list_items(parts), labels.tolist(), strict=True)
        _, inputs, labels = split_batch(collate_fn([build_item(item_format, *row) for row in rows]), len(labels))
        return {name: inputs[name] for name in self._task.builder.shapes}, labels.astype(np.int64).ravel()

    def iter_validation_batches(self) -> Iterator[Batch]:
        """Yield the fold's validation rows. With `collate_fn` they are sorted by shape, so that none needs padding."""
        return self._iter_evaluation_batches(self._fold.validation[self._validation_order])

    def restore_validation_order(self, values: Array) -> Array:
        """Reorder one value for each row of `iter_validation_batches` to the order of the fold."""
        return values[np.argsort(self._validation_order)]

    def load_example_batch(self) -> Batch:
        indices = np.resize(self._fold.train[:1] if self._task.collated else self._fold.train, 2)
        return next(self._iter_evaluation_batches(indices))

    def _iter_evaluation_batches(self, indices: Array) -> Iterator[Batch]:
        task = self._task
        if task.collated:
            batches = task.collated.iter_batches(indices)
        else:
            batch_size = get_inference_batch_size(task.builder.row_element_count)
            chunks = np.split(indices, range(batch_size, len(indices), batch_size))
            batches = iter_prefetched(task.validation_rows.take, chunks, self._prefetch_count)
        start = 0
        for parts in batches:
            stop = start + len(next(iter(parts.values())))
            yield self._move_to_device(parts, self._labels[indices[start:stop]], indices[start:stop])
            start = stop

    def _move_to_device(self, parts: NamedArrays, labels: Array, indices: Array) -> Batch:
        def move_array(array: Array) -> Tensor:
            tensor = torch.from_numpy(array)
            return tensor if self._device == "cpu" else tensor.pin_memory().to(self._device, non_blocking=True)

        weights = None if self._weights is None else move_array(self._weights[indices])
        return Batch(list(map(move_array, parts.values())), move_array(labels), weights)


class ResidentRows:
    """The rows of `task` on `device`, which all jobs of a worker share."""

    def __init__(self, task: Task, device: str) -> None:
        def upload(rows: Rows) -> list[Tensor]:
            chunks = [
                [torch.from_numpy(array).to(device) for array in rows.take(indices).values()]
                for indices in task.list_row_chunks()
            ]
            return [torch.cat(tensors) for tensors in zip(*chunks, strict=True)]

        self.labels = torch.tensor(task.problem.labels, dtype=torch.int64, device=device)
        self.validation = upload(task.validation_rows)
        self.training = [
            self.validation if rows is task.validation_rows else upload(rows) for rows in task.training_rows
        ]


class ResidentBatches:
    """Gives the batches of `FoldBatches`. Loading one reads no value on the host, so a CUDA graph can replay it."""

    def __init__(self, task: Task, job: Job, rows: ResidentRows) -> None:
        fold, device = task.problem.folds[job.fold], rows.labels.device
        self._rows = rows
        weights = task.problem.compute_loss_weights(job.fold)
        self._weights = None if weights is None else torch.from_numpy(weights).to(device)
        self._training_inputs = rows.training[job.fold]
        self._shuffle = functools.partial(shuffle_rows, task, job)
        self.steps_per_epoch = task.count_batches(job)
        self._batch_indices = torch.empty(
            self.steps_per_epoch, task.get_batch_size(job.params), dtype=torch.int64, device=device
        )
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._example_indices = torch.tensor(np.resize(fold.train, 2), dtype=torch.int64, device=device)
        validation_indices = torch.tensor(fold.validation, dtype=torch.int64, device=device)
        self._validation_indices = torch.split(
            validation_indices, get_inference_batch_size(task.builder.row_element_count)
        )

    def start_epoch(self, epoch: int, first_step: int) -> None:
        self._batch_indices.copy_(torch.from_numpy(self._shuffle(epoch)))
        self._step.fill_(first_step)

    def load_next_batch(self, collate_fn: object = None) -> Batch:
        indices = self._batch_indices.index_select(0, self._step)[0]
        self._step += 1
        return self._gather(self._training_inputs, indices)

    def iter_validation_batches(self) -> Iterator[Batch]:
        return (self._gather(self._rows.validation, indices) for indices in self._validation_indices)

    def restore_validation_order(self, values: Array) -> Array:
        return values

    def load_example_batch(self) -> Batch:
        return self._gather(self._rows.validation, self._example_indices)

    def _gather(self, inputs: list[Tensor], indices: Tensor) -> Batch:
        labels = self._rows.labels.index_select(0, indices)
        weights = None if self._weights is None else self._weights.index_select(0, indices)
        return Batch([tensor.index_select(0, indices) for tensor in inputs], labels, weights)
