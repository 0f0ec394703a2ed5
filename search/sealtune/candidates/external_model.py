"""Adapts a model that was trained outside sealtune to the prediction interface of the guard."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

from sealtune.errors import InputError
from sealtune_objectives.function.adapters import adapt_model, as_classifier, get_fitted_columns, get_predict_proba
from sealtune_objectives.inference.cells import normalize_level
from sealtune_objectives.inference.members import (
    LogitFunction,
    wrap_classifier,
)
from sealtune_objectives.inference.model import DESCRIPTION_FILE, DecisionRule
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.predictor import build_prediction_frame
from sealtune_objectives.inference.schema import Label
from sealtune_objectives.inference.tensors import as_array, flatten_inputs, get_structure, unflatten_inputs
from sealtune_objectives.scoring.decision import threshold_to_offsets
from sealtune_objectives.serialization.user_code import is_module

if TYPE_CHECKING:
    from sealtune.tracking.store import Tracking

_MAX_RANK_GAIN = 0.25
_MIN_Z_SCORE = 3


class ExternalModel:
    def __init__(
        self,
        model: Any,
        threshold: float | None,
        class_order: Sequence[Any] | None,
        iter_inputs: Callable[[Array], Iterator[Any]],
        classes: list[Label],
    ) -> None:
        """`class_order` labels the model's probability columns. `iter_inputs` yields the user's rows in batches."""
        if threshold is not None and not (0 < threshold < 1 and (len(classes) == 2 or threshold == 0.5)):
            raise InputError(f"`threshold` requires two classes and a value between 0 and 1, got {threshold}.")
        self._model = as_classifier(model)
        self._compute_logits: LogitFunction | None = None
        if predict_proba := get_predict_proba(self._model):
            self._compute_logits = wrap_classifier(lambda inputs: as_array(predict_proba(inputs)))
        elif not is_module(model):
            raise InputError(
                f"The model must have predict_proba, or be an nn.Module or an MLflow URI, got {type(model).__name__}."
            )
        self._iter_inputs = iter_inputs
        self._classes = classes
        self._values = [label["value"] for label in classes]
        self._model_classes = np.asarray(getattr(self._model, "classes_", []), object).tolist()
        self._columns, self._is_order_assumed = self._match_class_columns(class_order)
        has_threshold = threshold is not None and len(classes) == 2
        offsets = threshold_to_offsets(threshold) if threshold and has_threshold else np.zeros(len(classes))
        self._decision_rule = DecisionRule(offsets.tolist())
        # Only `predict` reflects a tuned threshold, wherever a pipeline or a search object keeps it.
        self._uses_predict = not has_threshold and hasattr(self._model, "predict_proba")
        self._uses_predict &= hasattr(self._model, "predict")

    def run_preflight_check(self, positions: Array, labels: Array) -> pd.DataFrame:
        """Return predictions for the development rows at `positions`, so that a faulty model fails before the test."""
        try:
            predictions = self._predict_positions(positions)
        except Exception as error:
            raise InputError(
                f"On development rows the model raised {type(error).__name__}: {error}\nIt is given the inputs of "
                f"`development` without the target. The test is still sealed."
            ) from error
        probabilities = predictions.iloc[:, 1:]
        if (probabilities.nunique() > 1).any():
            self._check_class_order(probabilities, labels)
        if predictions["prediction"].nunique() == 1:
            column = probabilities.iloc[:, -1]
            remedy = (
                ", or pass a `threshold` in that range" if len(self._classes) == 2 and np.ptp(column) > 1e-6 else ""
            )
            raise InputError(
                f"The model predicts {predictions['prediction'].tolist()[0]!r} for all {len(positions):,} development "
                f"rows that were checked; its probability of {self._values[-1]!r} ranges from {column.min():.3g} to "
                f"{column.max():.3g}. Include all preprocessing, such as scaling, in the model{remedy}. The test is "
                "still sealed."
            )
        return predictions

    def predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return predictions for the user's original rows at the positions in `rows.index`."""
        return self._predict_positions(rows.index.to_numpy())

    def _predict_positions(self, positions: Array) -> pd.DataFrame:
        order = np.argsort(positions)
        batches = [self._predict_batch(inputs) for inputs in self._iter_inputs(positions[order])]
        return pd.concat(batches).iloc[np.argsort(order)].reset_index(drop=True)

    def _predict_batch(self, inputs: Any) -> pd.DataFrame:
        if isinstance(inputs, pd.DataFrame):
            inputs = inputs[get_fitted_columns(self._model, inputs.columns) or inputs.columns]
        logits = self._compute_model_logits(inputs)
        if logits.shape[1] != len(self._classes):
            raise ValueError(f"it returns {logits.shape[1]} probabilities for {len(self._classes)} classes")
        predictions = build_prediction_frame(logits[:, self._columns], self._decision_rule, self._classes)
        if self._uses_predict and (class_indices := self._predict_class_indices(inputs)) is not None:
            predictions["prediction"] = pd.Series(self._values).array.take(class_indices)
        return predictions

    def _compute_model_logits(self, inputs: Any) -> Array:
        if not get_predict_proba(self._model):  # a module, of which a float32 copy runs on the CPU
            parts = {name: as_array(part) for name, part in flatten_inputs(inputs).items()}
            parts = {name: part.astype(np.float32) if part.dtype.kind == "f" else part for name, part in parts.items()}
            inputs = unflatten_inputs(get_structure(inputs), parts)
        if self._compute_logits is None:
            self._compute_logits = adapt_model(copy.deepcopy(self._model).float(), inputs).compute_logits
        return self._compute_logits(inputs)

    def _predict_class_indices(self, inputs: Any) -> Array | None:
        """Return the classes that the model's `predict` chooses, or None if it returns scores instead of labels."""
        outputs = as_array(self._model.predict(inputs))
        if outputs.size != len(outputs):
            return None
        codes, distinct = pd.factorize(outputs.ravel())
        column_labels = [self._values[index] for index in np.argsort(self._columns)]
        for known in [self._model_classes] if self._model_classes else [column_labels, range(len(column_labels))]:
            if (columns := _find_labels(distinct.tolist(), list(known))) is not None:
                return np.asarray(np.argsort(self._columns)[columns[codes]])
        if outputs.dtype.kind == "f":
            return None
        raise ValueError(f"its predict returns {distinct.tolist()[:5]}, but the labels are {self._values}")

    def _match_class_columns(self, class_order: Sequence[Any] | None) -> tuple[Array, bool]:
        """Return the index of each class's column in the model's probabilities, and whether that is an assumption."""
        provided = self._model_classes if class_order is None else np.asarray(class_order, object).tolist()
        columns = _find_labels(self._values, provided or list(range(len(self._values))))
        if columns is not None and len(provided) in (0, len(columns)):
            return columns, False
        if class_order is not None:
            raise InputError(
                f"`classes` must list each of {self._values} once, in the order of the model's probabilities."
            )
        if len(self._values) == 2 and isinstance(self._values[0], str):
            return np.arange(2), True
        return np.argsort(np.argsort(self._values)), True

    def _check_class_order(self, probabilities: pd.DataFrame, labels: Array) -> None:
        """Raise `InputError` if development rows contradict the class order, or do not confirm an assumed one."""
        indices = np.arange(len(self._classes))
        ranks = (probabilities.rank() - 0.5) / len(labels)
        mean_ranks = ranks.groupby(labels).mean().reindex(indices).fillna(0.5).to_numpy()  # [class, column]
        counts = np.bincount(labels, minlength=len(indices))
        z_scores = (np.diag(mean_ranks) - 0.5) * np.sqrt(12 * counts / (1 - counts / len(labels)))
        _, best_columns = scipy.optimize.linear_sum_assignment(mean_ranks, maximize=True)
        rank_gain = (mean_ranks[indices, best_columns] - np.diag(mean_ranks)).max()
        if rank_gain > _MAX_RANK_GAIN or (rank_gain > 0 and z_scores.min() < -_MIN_Z_SCORE):
            class_order = [self._values[index] for index in np.argsort(self._columns[best_columns])]
            raise InputError(
                f"On development rows the model's probabilities fit the classes in another order. If they are for "
                f"{class_order}, pass that as `classes`. The test is still sealed."
            )
        if self._is_order_assumed and (rank_gain > 0 or z_scores.min() < _MIN_Z_SCORE):
            raise InputError(
                f"The model does not name the labels {sorted(self._values)}, and development rows do not determine the "
                "order of its probabilities. Pass the labels in that order as `classes`, such as the `classes_` of a "
                "LabelEncoder. The test is still sealed."
            )


def _find_labels(labels: list[Any], known: list[Any]) -> Array | None:
    """Return the distinct index of each of `labels` in `known`, or None. Exact matches precede normalized ones."""
    for keys, known_keys in ((labels, known), (map(normalize_level, labels), list(map(normalize_level, known)))):
        indices = [known_keys.index(key) for key in keys if known_keys.count(key) == 1]
        if len(set(indices)) == len(labels):
            return np.array(indices)
    return None


class _PyfuncClassifier:
    """Gives `predict_proba` to a pyfunc that returns probabilities, such as a booster's."""

    def __init__(self, pyfunc: Any) -> None:
        self._pyfunc = pyfunc

    def predict_proba(self, inputs: Any) -> Any:
        output = self._pyfunc.predict(inputs)
        if np.asarray(output).dtype.kind != "f":
            raise ValueError("it returns labels, but the test requires probabilities")
        return output


class _LoggedClassifier:
    """Gives scikit-learn's interface to a pyfunc that sealtune logged."""

    def __init__(self, pyfunc: Any, classes: list[Label]) -> None:
        self._pyfunc = pyfunc
        self.classes_ = [label["value"] for label in classes]

    def predict_proba(self, inputs: Any) -> Any:
        return self._pyfunc.predict(inputs).iloc[:, 1:]

    def predict(self, inputs: Any) -> Any:
        return self._pyfunc.predict(inputs)["prediction"]


def load_by_uri(uri: str, tracking: "Tracking") -> Any:
    import mlflow

    from sealtune.tracking.models import PREDICTOR_DIRECTORY, read_model

    with tracking.translate_errors(), tempfile.TemporaryDirectory() as temp_directory:
        uris = {"tracking_uri": tracking.uri, "registry_uri": tracking.uri}
        directory = Path(mlflow.artifacts.download_artifacts(uri, dst_path=temp_directory, **uris))
        pyfunc = mlflow.pyfunc.load_model(str(directory))
        if (directory / PREDICTOR_DIRECTORY / DESCRIPTION_FILE).exists():  # sealtune logged it
            return _LoggedClassifier(pyfunc, read_model(directory).schema.classes)
    with suppress(NotImplementedError):
        if get_predict_proba(raw := as_classifier(pyfunc.get_raw_model())) or is_module(raw):
            return raw
    return _PyfuncClassifier(pyfunc)
