"""A registered model in MLflow, with its aliases and its champion history."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from mlflow.exceptions import MlflowException

from sealtune.errors import InputError
from sealtune.registry.lock import lock_promotion
from sealtune.tracking.models import DIGEST_TAG
from sealtune.tracking.overview import CHAMPION, PARENT_RUN_TAG, update_overview
from sealtune.tracking.store import Tracking, fetch_all_pages

CHALLENGER = "challenger"
_HISTORY_TAG = "sealtune.champions"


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
