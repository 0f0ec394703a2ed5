"""Hyperparameter search and tracking for PyTorch classifiers, with a test score that can be believed."""

import importlib
from typing import TYPE_CHECKING, Any

from sealtune.errors import InputError, PromotionDeclinedError, RefusedError, SealtuneError, TrackingError

if TYPE_CHECKING:
    from sealtune.api import compare, delete, load_models, predict, rollback, seal, studies, tune
    from sealtune.estimator import SealtuneClassifier
    from sealtune.guard.sealing import Preview
    from sealtune.registry.promotion import Promotion
    from sealtune.split import Split
    from sealtune.storage.claims import Claim, TestResult
    from sealtune.study import Study
    from sealtune.tuning.default_spaces import REGULARIZATION_SPACE
    from sealtune.tuning.optimizer import FoldPruner

__version__ = "0.4.0"
__all__ = [
    "REGULARIZATION_SPACE",
    "Claim",
    "FoldPruner",
    "InputError",
    "Preview",
    "Promotion",
    "PromotionDeclinedError",
    "RefusedError",
    "SealtuneClassifier",
    "SealtuneError",
    "Split",
    "Study",
    "TestResult",
    "TrackingError",
    "compare",
    "delete",
    "load_models",
    "predict",
    "rollback",
    "seal",
    "studies",
    "tune",
]
_MODULES = {
    "REGULARIZATION_SPACE": "tuning.default_spaces",
    "Claim": "storage.claims",
    "FoldPruner": "tuning.optimizer",
    "Preview": "guard.sealing",
    "Promotion": "registry.promotion",
    "SealtuneClassifier": "estimator",
    "Split": "split",
    "Study": "study",
    "TestResult": "storage.claims",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `sealtune --help` is fast."""
    if name not in __all__:
        raise AttributeError(f"module 'sealtune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sealtune.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
