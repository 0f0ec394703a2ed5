"""The public interface to a sealed split: development rows for any training code, and one test."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from sealtune.candidates.external_model import ExternalModel, load_by_uri
from sealtune.data.user_rows import UserFrames, UserTensors
from sealtune.storage.claims import TestResult
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.progress import Reporter
from sealtune_objectives.inference.network import Array

_MAX_PREFLIGHT_ROWS_PER_CLASS = 5000


class Split:
    """The development rows and the sealed test rows, as `sealtune.seal` returns them.

    Attributes:
        name: The name of the split.
        development: The development rows with their labels, in their original order, form and dtypes: a DataFrame, a
            tuple such as `(inputs, labels)`, or a subset of the Dataset.
        eval_development: The same rows from `eval_dataset`, to validate on. Without that, it is `development`.
        folds: `(train, validation)` positions in `development`, usable as scikit-learn's `cv`.
    """

    def __init__(self, store: StudyStore, user_rows: UserFrames | UserTensors) -> None:
        self.name = store.name
        self._store = store
        self._user_rows = user_rows
        order = np.argsort(store.rows.positions)
        self._positions = store.rows.positions[order]
        self._labels = store.rows.labels[order]
        self.development: Any = user_rows.take(self._positions)
        self.eval_development = self.development
        if isinstance(user_rows, UserTensors) and user_rows.eval_dataset is not None:
            self.eval_development = user_rows.without_augmentation().take(self._positions)
        sorted_indices = np.argsort(order)
        self.folds: list[tuple[Array, Array]] = [
            (np.sort(sorted_indices[fold.train]), np.sort(sorted_indices[fold.validation])) for fold in store.rows.folds
        ]

    def test(self, model: Any, threshold: float | None = None, classes: Sequence[Any] | None = None) -> TestResult:
        """Score `model` on the sealed test rows, which is allowed once, and return the `TestResult`.

        Args:
            model: An object with `predict_proba`, an `nn.Module` that returns logits, or the URI of an MLflow model.
            threshold: The probability above which a row is predicted positive. Default: the labels that the model's
                `predict` returns or, if it has none, the most probable class.
            classes: The labels in the order of the model's probability columns, if it was fitted on class codes.

        Raises:
            InputError: The model fails, predicts a single class, or has an unknown class order. The test is not spent.
            RefusedError: The rows have already been tested. Its `earlier` attribute is the `Claim` of that test.
        """
        from sealtune.guard.evaluation import EvaluationRequest, evaluate_once
        from sealtune.review.publishing import publish_test
        from sealtune.tracking.runs import open_tracking

        store = self._store
        with translate_storage_errors(), store.lock_exclusive():
            tracking = open_tracking(store)
            model = load_by_uri(model, tracking) if isinstance(model, str) else model
            external_model = ExternalModel(
                model, threshold, classes, self._user_rows.iter_inputs, store.manifest.classes
            )
            sample = _sample_by_class(self._labels)
            predictions = external_model.run_preflight_check(self._positions[sample], self._labels[sample])
            digest = hashlib.sha256(f"{threshold} {predictions.round(6).to_csv()}".encode()).hexdigest()
            claim = evaluate_once(store, tracking, EvaluationRequest(None, digest, lambda: external_model))
        publish_test(claim, store.workspace, Reporter().warn)
        assert claim.result is not None
        return claim.result

    def __repr__(self) -> str:
        rows = self._store.manifest.rows
        return f"Split {self.name!r}: {rows['development']:,} development rows and {rows['test']:,} test rows"


def _sample_by_class(labels: Array) -> Array:
    """Return sorted row indices, evenly spaced within each class, so that a rare class keeps all its rows."""
    class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return np.sort(np.concatenate([rows[:: len(rows) // _MAX_PREFLIGHT_ROWS_PER_CLASS + 1] for rows in class_rows]))
