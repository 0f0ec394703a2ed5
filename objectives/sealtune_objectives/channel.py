"""Communication between the driver and a worker while a round is in progress, which can take hours."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from sealtune_objectives.learner import EpochReport, FoldResult

ReportListener = Callable[[list[EpochReport]], None]

_POLL_INTERVAL_SECONDS = 0.1


class Channel:
    """Collects the epoch reports and fold results of one round.

    The driver receives all of them when the round ends. Until then, it can poll for the reports.
    """

    def __init__(self) -> None:
        self.cancelled_trials: set[int] = set()
        self.listener: ReportListener | None = None
        """Receives each report immediately, in the training thread."""
        self._events: list[EpochReport | FoldResult] = []
        self._taken_count = 0
        self._lock = threading.Lock()

    def add_event(self, event: EpochReport | FoldResult) -> None:
        with self._lock:
            self._events.append(event)
        if self.listener and isinstance(event, EpochReport):
            self.listener([event])

    def wait_for_reports(self) -> list[EpochReport]:
        """Return the next reports of the round in progress. Polling combines frequent reports into one message."""
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            with self._lock:
                events, self._taken_count = self._events[self._taken_count :], len(self._events)
            if reports := [event for event in events if isinstance(event, EpochReport)]:
                return reports

    def end_round(self) -> list[EpochReport | FoldResult]:
        with self._lock:
            events, self._events, self._taken_count = self._events, [], 0
        return events


active_channel: ContextVar[Channel | None] = ContextVar("active_channel", default=None)
"""The channel of the worker whose round is in progress."""
