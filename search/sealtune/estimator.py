"""A scikit-learn classifier that tunes itself."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from sealtune.data.files import from_arrow, is_arrow_table
from sealtune.data.table import Origin, load_table
from sealtune.errors import InputError
from sealtune.settings import Settings, check_space_is_unambiguous, validate_settings
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.trials import TrialMetrics
from sealtune.storage.workspace import Workspace
from sealtune.tuning.unsealed import tune_unsealed
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.network import Array, softmax


class SealtuneClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that runs the search of `sealtune.tune` on all the rows passed to `fit`.

    **It seals no test rows**, since in scikit-learn the caller holds those. It writes nothing to the workspace, the
    ledger or MLflow.

    Args:
        trials: The number of trials.
        positive: The label that binary F1 is computed for. Default: 1 if the labels are 0 and 1 or -1 and 1, as in
            scikit-learn, and otherwise the rarer label.
        folds: The number of folds; 1 is a single holdout. Default: 1, 3 or 5, by the size of the data.
        hidden: The sizes of the hidden layers. Default: (96, 64).
        batch_size: The number of rows per training step. Default: 128, 256 or 1024, by the size of the data.
        max_epochs: The epoch limit for one fold.
        space: For each hyperparameter an Optuna distribution, a tuple of bounds, a list of choices or a fixed value.
            Or `suggest(trial)`, which returns the params of an Optuna trial.
        device: "auto", "cpu", "cuda" (all GPUs) or "cuda:N".
        workers: The number of worker processes; 0 trains in the calling process. Default: by the workload.
        random_state: The seed of the sampler, the folds and the weights. None is the same as 0.

    Attributes:
        classes_: The sorted labels.
        best_params_: The params of the best trial.
        val_f1_: The best trial's validation F1, which selection biases upward.
        val_f1_interval_: The confidence interval of `val_f1_`.
        threshold_: The tuned probability threshold, or None with more than two classes.
    """

    def __init__(
        self,
        trials: int = 24,
        *,
        positive: Any = None,
        folds: int | None = None,
        hidden: tuple[int, ...] | None = None,
        batch_size: int | None = None,
        max_epochs: int = 150,
        space: dict[str, Any] | Callable[..., Any] | None = None,
        device: str = "auto",
        workers: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.trials = trials
        self.positive = positive
        self.folds = folds
        self.hidden = hidden
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.space = space
        self.device = device
        self.workers = workers
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Run the search, and keep the fold models of the best trial.

        Args:
            X: The features, of shape `(n_samples, n_features)`. A DataFrame may hold strings and missing values.
            y: The labels, of shape `(n_samples,)`.
            groups: A group for each row. Each group stays in one fold.
        """
        frame = self._validate_frame(X, reset=True)
        if y is None:
            raise ValueError("SealtuneClassifier requires y to be passed, but the target y is None.")
        y = column_or_1d(y, warn=True)
        check_consistent_length(frame, y, groups)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)

        check_space_is_unambiguous(self.space)
        values = {name: value for name, value in self.get_params().items() if value is not None}
        functions = FunctionRegistry(Workspace())
        values["space"] = functions.register(values.get("space", {}))
        values["seed"] = values.pop("random_state", 0)
        values |= {"target": "y", "category": "y", "positive": self._get_positive_index()}
        if groups is not None:
            frame = frame.assign(group=np.asarray(groups))
            values["group"] = "group"
        table, settings = load_table({Origin.MAIN: frame.assign(y=class_indices)}, validate_settings(Settings, values))
        self.predictor_, best = tune_unsealed(table, settings, functions)
        metrics = TrialMetrics.from_trial(best)
        self.best_params_ = best.params
        self.val_f1_ = best.value
        self.threshold_ = metrics.threshold
        self.val_f1_interval_ = metrics.val_f1_low, metrics.val_f1_high
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of each row, with one column for each of `classes_`.

        Args:
            X: The features, in the form that `fit` was given.
        """
        return softmax(self._predict_logits(X))[:, np.argsort(self._get_class_order())]

    def predict(self, X: Any) -> Array:
        """Return a label for each row. It follows the tuned threshold, so it need not be the most probable one.

        Args:
            X: The features, in the form that `fit` was given.
        """
        logits = self._predict_logits(X)
        predicted = self.predictor_.model.decision_rule.predict_classes(logits)
        return np.asarray(self.classes_[self._get_class_order()[predicted]])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _get_positive_index(self) -> int | None:
        labels = self.classes_.tolist()
        if self.positive is None:
            return 1 if labels in ([0, 1], [-1, 1]) else None
        if self.positive not in labels or len(labels) != 2:
            raise InputError(
                f"`positive={self.positive!r}` must be one of two labels, but `y` has {format_list(labels)}."
            )
        return int(labels.index(self.positive))

    def _get_class_order(self) -> Array:
        return np.array([label["value"] for label in self.predictor_.model.schema.classes])

    def _predict_logits(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.predictor_.predict_logits(self._validate_frame(X, reset=False))

    def _validate_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        X = from_arrow(X) if is_arrow_table(X) else X
        is_frame = isinstance(X, pd.DataFrame)
        checked = validate_data(self, X, reset=reset, skip_check_array=is_frame, ensure_all_finite="allow-nan")
        frame = pd.DataFrame(checked).reset_index(drop=True)
        return frame.set_axis([f"x{index}" for index in range(frame.shape[1])], axis=1)
