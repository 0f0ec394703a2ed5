"""A trainer that runs one job at a time, for models that cannot be batched together."""

import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from sealtune_objectives.learner import EpochReport, FoldResult, Job
from sealtune_objectives.planning import ExecutionPlan

Training = Callable[[Job], Iterator[EpochReport | FoldResult]]
"""Yields a report after each epoch, where it can be canceled, and then the result."""


def seed_libraries(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and, if it is imported, torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the generators that `seed_libraries` seeds, because the caller may be the user's own process."""
    with ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            cleanup.enter_context(torch.random.fork_rng(gpu_indices))
        yield


class SequentialTrainer:
    def __init__(self, train: Training, plan: ExecutionPlan) -> None:
        self.plan = plan
        self._train = train
        self._queue: deque[tuple[Job, Iterator[EpochReport | FoldResult]]] = deque()

    def advance(
        self, jobs: Iterable[Job], epochs: int, cancelled: Collection[int] = ()
    ) -> list[EpochReport | FoldResult]:
        self._queue.extend((job, self._train(job)) for job in jobs)
        self._queue = deque((job, training) for job, training in self._queue if job.trial not in cancelled)
        events = []
        for _ in range(epochs):
            if not self._queue:
                break
            job, training = self._queue[0]
            try:
                event = next(training)
            except Exception as error:  # an exception in user code fails only this job
                event = FoldResult(
                    job, failure=f"{type(error).__name__}: {error}", has_broken_device=_is_broken(self.plan.device)
                )
            events.append(event)
            if isinstance(event, FoldResult):
                self._queue.popleft()
        return events


def _is_broken(device: str) -> bool:
    """Return whether `device` is a GPU whose context raises on every call."""
    try:
        if device != "cpu":
            sys.modules["torch"].cuda.synchronize(device)
    except RuntimeError:
        return True
    return False
