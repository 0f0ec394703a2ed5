"""The exception hierarchy. Each message states the cause and the remedy."""

from typing import Any


class SealtuneError(Exception):
    """The base class of all expected failures."""

    exit_status = 1

    def get_details(self) -> dict[str, Any]:
        """Return the fields that `--json` prints in addition to the message."""
        return {}


class InputError(SealtuneError, ValueError):
    """The data or the settings are invalid."""

    exit_status = 2


class StudyBusyError(InputError):
    """Another process is adding trials to the study."""


class TrackingError(SealtuneError):
    """The MLflow store cannot be reached or used."""


class RefusedError(SealtuneError):
    """The guard refused the operation.

    If the rows were already tested, `earlier` is the `Claim` of that test. Otherwise it is None.
    """

    exit_status = 3

    def __init__(self, message: str, earlier: Any = None) -> None:
        super().__init__(message)
        self.earlier = earlier

    def get_details(self) -> dict[str, Any]:
        return {"refused": True, "earlier": self.earlier.as_dict() if self.earlier else None}


class PromotionDeclinedError(SealtuneError):
    """The candidate failed a check of `promote`. `promotion` is a `Promotion` with the version and the reason."""

    exit_status = 4

    def __init__(self, message: str, promotion: Any) -> None:
        super().__init__(message)
        self.promotion = promotion

    def get_details(self) -> dict[str, Any]:
        return dict(self.promotion.model_dump())
