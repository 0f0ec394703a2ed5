"""A registered model in MLflow: its aliases, its champion history and its promotion lock."""

import logging
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from mlflow.exceptions import MlflowException

from sealtune.errors import InputError, TrackingError
from sealtune.storage.library_scope import enter_library_scope
from sealtune.tracking.models import DIGEST_TAG
from sealtune.tracking.runs import CHAMPION, PARENT_RUN_TAG, update_overview
from sealtune.tracking.store import Tracking, fetch_all_pages

CHALLENGER = "challenger"
_HISTORY_TAG = "sealtune.champions"
_OWNER_PREFIX, _HEARTBEAT_PREFIX = "sealtune.lock.", "sealtune.heartbeat."
_LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_MAX_WAIT_SECONDS = 300.0
_MAX_POLL_INTERVAL_SECONDS = 0.5


class RegisteredModel:
    def __init__(self, tracking: Tracking, name: str) -> None:
        if not name.strip() or not name.isprintable() or set(name) & set("/:@"):
            raise InputError(
                f"Invalid model name {name!r}: it must be printable, not blank, and free of '/', ':' and '@', "
                f"which are delimiters in `models:/` URIs. Set `model` to another name."
            )
        self._tracking = tracking
        self._client = tracking.client
        self.name = name

    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        self._fetch_model()
        return lock_promotion(self._client, self.name)

    def ensure_exists(self) -> None:
        try:
            self._client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

    def get_aliases(self) -> dict[str, int]:
        return {alias: int(version) for alias, version in self._fetch_model().aliases.items()}

    def get_version(self, number: int) -> Any:
        return self._client.get_model_version(self.name, str(number))

    def find_version_by_digest(self, digest: str) -> int | None:
        # Filter by name on the client, because a name may contain quotes.
        versions = fetch_all_pages(self._client.search_model_versions, f"tags.`{DIGEST_TAG}` = '{digest}'")
        return min((int(version.version) for version in versions if version.name == self.name), default=None)

    def get_history(self) -> list[int]:
        """Return the version numbers of all champions, oldest first.

        A current champion that was not recorded, because it was set manually or just before a crash, is appended.
        """
        recorded = [int(number) for number in self._fetch_model().tags.get(_HISTORY_TAG, "").split()]
        current = self.get_aliases().get(CHAMPION)
        return [*recorded, current] if current is not None and recorded[-1:] != [current] else recorded

    def set_champion_alias(self, history: list[int]) -> None:
        """Assign the champion alias to the last version in `history`, and record `history`."""
        self._client.set_registered_model_alias(self.name, CHAMPION, str(history[-1]))
        self._client.set_registered_model_tag(self.name, _HISTORY_TAG, " ".join(map(str, history[-500:])))
        if self.get_aliases().get(CHALLENGER) == history[-1]:
            self._client.delete_registered_model_alias(self.name, CHALLENGER)

    def update_overviews(self, numbers: list[int]) -> None:
        """Update the leaderboards of the studies that the versions `numbers` come from."""
        for number in numbers:
            with suppress(MlflowException):  # the version may be deleted, or its experiment belong to another user
                if parent_id := self.get_version(number).tags.get(PARENT_RUN_TAG):
                    update_overview(self._tracking, parent_id)

    def _fetch_model(self) -> Any:
        try:
            return self._client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            raise InputError(f"No model {self.name!r} is registered. `sealtune promote` registers one.") from None


@contextmanager
def lock_promotion(client: Any, model: str) -> Iterator[Callable[[], None]]:
    """Lock the registered model `model`. Yield a function that raises `TrackingError` if the lease was lost."""
    lock = _Lock(client, model)
    is_released = threading.Event()
    heartbeat = threading.Thread(target=lock.renew_until, args=(is_released,), daemon=True)
    try:
        lock.acquire()
        heartbeat.start()
        yield lock.check_held
    finally:
        is_released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with suppress(MlflowException):  # the lease expires if the store is unreachable
            lock.release()


class _Lock:
    """A lease-based lock on a registered model, stored in its tags. Whoever may promote may also write those.

    A client writes a tag with a unique key and then reads all tags. It holds the lock if it finds no other client's.
    Two clients cannot both find none, and every request is idempotent, so a retry after a lost response is harmless.

    The holder renews its lease by changing a heartbeat tag. A waiting client removes tags that have not changed for
    `_LEASE_SECONDS` on its own monotonic clock, so the clocks of different machines are never compared.
    """

    def __init__(self, client: Any, model: str) -> None:
        self._client = client
        self._model = model
        self._renewal_lock = threading.Lock()
        token = uuid.uuid4().hex
        self._owner_key, self._heartbeat_key = _OWNER_PREFIX + token, _HEARTBEAT_PREFIX + token

    def acquire(self) -> None:
        start = last_change = time.monotonic()
        previous_tags: dict[str, str] = {}
        has_warned = False
        while True:
            if not (tags := self._fetch_foreign_tags()):
                self._client.set_registered_model_tag(self._model, self._owner_key, socket.gethostname())
                if not (tags := self._fetch_foreign_tags()):
                    return
                self.release()
            now = time.monotonic()
            if tags != previous_tags:
                previous_tags, last_change = tags, now
            elif now - last_change > _LEASE_SECONDS:
                self._delete_tags(tags)
                last_change = now
            host = next((value for key, value in tags.items() if key.startswith(_OWNER_PREFIX)), "unknown")
            if now - start > _MAX_WAIT_SECONDS:
                raise TrackingError(
                    f"Model {self._model!r} is still locked after {_MAX_WAIT_SECONDS:g} s, by a promotion that is "
                    f"running on host {host!r}. Try again when it has finished."
                )
            if not has_warned:
                has_warned = True
                logging.getLogger(__name__).warning(
                    "Waiting for another promotion of %r on host %r. If it was killed, its lock expires in %g s.",
                    self._model,
                    host,
                    _LEASE_SECONDS,
                )
            # Jitter separates clients that collided. `SystemRandom` leaves the user's seeded generator unchanged.
            time.sleep(random.SystemRandom().uniform(0, _MAX_POLL_INTERVAL_SECONDS))

    @enter_library_scope()
    def renew_until(self, is_released: threading.Event) -> None:
        while not is_released.wait(_LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(MlflowException):  # `check_held` detects a lease that has expired as a result
                self._renew()

    def check_held(self) -> None:
        self._renew()
        if self._owner_key not in self._client.get_registered_model(self._model).tags:
            raise TrackingError(
                f"The lock on model {self._model!r} expired, because it was not renewed for {_LEASE_SECONDS:g} s. No "
                f"alias was changed. Run the same command again."
            )

    def release(self) -> None:
        self._delete_tags([self._heartbeat_key, self._owner_key])

    def _renew(self) -> None:
        with self._renewal_lock:  # MLflow fails if two threads insert one tag at once
            self._client.set_registered_model_tag(self._model, self._heartbeat_key, uuid.uuid4().hex)

    def _fetch_foreign_tags(self) -> dict[str, str]:
        return {
            key: value
            for key, value in self._client.get_registered_model(self._model).tags.items()
            if key.startswith((_OWNER_PREFIX, _HEARTBEAT_PREFIX)) and key != self._owner_key
        }

    def _delete_tags(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._client.delete_registered_model_tag(self._model, key)
