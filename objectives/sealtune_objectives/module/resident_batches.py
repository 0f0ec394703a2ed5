"""The batches of one job, gathered from rows that stay on the training device."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sealtune_objectives.datasets.stored_rows import Rows
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.program import get_inference_batch_size
from sealtune_objectives.learner import Job
from sealtune_objectives.module.batches import Batch, shuffle_rows
from sealtune_objectives.module.task import Task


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
        self._training_inputs = rows.training[job.fold]
        self._shuffle = functools.partial(shuffle_rows, task, job)
        self.steps_per_epoch = task.config.count_steps(len(fold.train))
        self._batch_indices = torch.empty(
            self.steps_per_epoch, task.config.batch_size, dtype=torch.int64, device=device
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
        return Batch([tensor.index_select(0, indices) for tensor in inputs], self._rows.labels.index_select(0, indices))
