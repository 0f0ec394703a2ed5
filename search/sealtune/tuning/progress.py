"""Prints progress, notices and warnings to stderr."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn, track

from sealtune_objectives.formatting import get_f1_name

if TYPE_CHECKING:
    from sealtune_objectives.learner import EpochReport

T = TypeVar("T")
_LOG_INTERVAL_SECONDS, _EPOCH_LOG_INTERVAL_SECONDS = 10, 5

message_formatter: ContextVar[Callable[[str], str]] = ContextVar("message_formatter", default=str)
"""Applied to each message. The command line sets it, to name flags instead of keywords."""


def create_console(stderr: bool, quiet: bool = False) -> Console:
    """Return a console with markup disabled, because the text includes the user's names and labels."""
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_control_characters(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class Reporter:
    def __init__(self, quiet: bool = False) -> None:
        self._console = create_console(stderr=True, quiet=quiet)
        self._format = message_formatter.get()

    def log_info(self, text: str) -> None:
        self._console.print(escape_control_characters(self._format(text)))

    def warn(self, text: str) -> None:
        self._console.print(escape_control_characters(f"Warning: {self._format(text)}"), style="yellow")

    def track_chunks(self, chunks: Sequence[T]) -> Iterable[T]:
        """Yield `chunks`, with a progress bar on a terminal."""
        is_live = self._console.is_terminal or self._console.is_jupyter
        return track(chunks, "Encoding", console=self._console, disable=not is_live)

    @contextmanager
    def track_progress(self, initial_count: int, total: int, class_count: int) -> Iterator["SearchProgress"]:
        is_live = self._console.is_terminal or self._console.is_jupyter
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("trials, {task.description},"), TimeRemainingColumn())
        with Progress(*columns, "left", console=self._console, disable=not is_live, refresh_per_second=4) as bar:
            yield SearchProgress(bar, initial_count, total, class_count)


class SearchProgress:
    """Draws a progress bar on a terminal, and otherwise logs periodically. Both show the epochs of long trials."""

    def __init__(self, bar: Progress, initial_count: int, total: int, class_count: int) -> None:
        self._bar = bar
        self._f1_name = get_f1_name(class_count)
        self._task = bar.add_task("no result yet", total=total, completed=initial_count)
        self._initial_count = initial_count
        self._total = total
        self._trial_log_time = self._activity_time = time.monotonic()
        self._printed_epoch: tuple[int, int, int] | None = None
        self._printed_names: set[str] = set()
        self._latest_epochs: dict[tuple[int, int], int] = {}

    def show_trials(self, count: int, best_f1: float | None) -> None:
        status = "no result yet" if best_f1 is None else f"best validation {self._f1_name} {best_f1:.4f}"
        self._activity_time = now = time.monotonic()
        self._bar.update(self._task, completed=count, description=status)
        if count == self._initial_count + 1:  # the first trial includes start-up time
            self._trial_log_time = now
        if self._bar.disable and (now - self._trial_log_time > _LOG_INTERVAL_SECONDS or count == self._total):
            self._trial_log_time = now
            remaining_seconds = self._bar.tasks[0].time_remaining or 0
            self._bar.console.print(f"{count}/{self._total} trials, {status}, {remaining_seconds:.0f} s left")

    def show_epoch(self, report: "EpochReport") -> None:
        """Print the epoch if no trial has ended, and no other epoch was printed, for some seconds.

        A fit function reports the sides of one epoch separately, so the rest of a printed epoch is printed too.
        """
        job_key = (report.job.trial, report.job.fold)
        if report.epoch < self._latest_epochs.get(job_key, 0):  # a round repeats its reports when it ends
            return
        self._latest_epochs[job_key] = report.epoch
        epoch = (*job_key, report.epoch)
        if time.monotonic() - self._activity_time > _EPOCH_LOG_INTERVAL_SECONDS and epoch != self._printed_epoch:
            self._activity_time, self._printed_epoch, self._printed_names = time.monotonic(), epoch, set()
        if epoch == self._printed_epoch and not self._printed_names.issuperset(report.metrics):
            self._printed_names.update(report.metrics)
            values = ", ".join(f"{name} {value:.4g}" for name, value in report.metrics.items())
            text = f"Trial {report.job.trial}, fold {report.job.fold}, epoch {report.epoch}: {values}"
            self._bar.console.print(escape_control_characters(text))
