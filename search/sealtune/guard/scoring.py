"""Score a loaded model. The preflight check and the test share this code."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sealtune.errors import InputError
from sealtune.guard.sealed_rows import open_sealed_tensors
from sealtune.settings import Settings
from sealtune.storage.claims import TestResult
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.study_store import StudyStore
from sealtune_objectives.inference.model import DecisionRule
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.predictor import build_prediction_frame
from sealtune_objectives.inference.schema import Label
from sealtune_objectives.scoring.predictions import Predictions

_MIN_PROBABILITY = 1e-300
_MAX_PREFLIGHT_ROWS, _MAX_ENCODED_PREFLIGHT_ROWS = 5000, 32


def score_rows(
    study: StudyStore, prediction_frame: pd.DataFrame, frame: pd.DataFrame, labels: Array, clusters: Array
) -> TestResult:
    """Score a model's predictions for the rows of `frame`."""
    manifest, settings = study.manifest, study.manifest.settings
    prediction_frame = prediction_frame.reset_index(drop=True)
    frame = frame.reset_index(drop=True)
    logits = np.log(np.maximum(prediction_frame.iloc[:, 1:].to_numpy(), _MIN_PROBABILITY))
    class_values = _get_class_values(manifest.classes)
    predictions = Predictions(labels, logits, class_values.get_indexer(prediction_frame["prediction"]), clusters)
    prediction_frame[settings.target] = class_values[labels]
    metrics, errors = _compute_custom_metrics(settings, study.functions, frame, prediction_frame)
    return TestResult(
        **predictions.compute_metrics().model_dump(),
        later_look=manifest.later_look,
        slices={name: predictions.compute_slice_metrics(frame[name]) for name in settings.slices},
        metrics=metrics,
        metric_errors=list(errors),
    )


def predict_sealed_rows(study: StudyStore, model: Any, sealed: pd.DataFrame) -> pd.DataFrame:
    """Score development rows, and then predict `sealed`. This precedes the claim, so that a failure spends no test."""
    settings = study.manifest.settings
    row_count = _MAX_ENCODED_PREFLIGHT_ROWS if settings.encoder else _MAX_PREFLIGHT_ROWS
    rows = slice(None if settings.metrics else row_count)
    frame = study.load_development_frame().iloc[rows]
    predictions = model.predict(_build_model_input(study, frame))
    result = score_rows(study, predictions, frame, study.rows.labels[rows], study.rows.clusters[rows])
    if result.metric_errors:
        raise InputError(
            f"In a preflight check on development rows, {result.metric_errors[0]}. The test is still sealed."
        )
    try:
        return model.predict(_build_model_input(study, sealed))
    except Exception as error:  # a user's model may raise anything
        raise InputError(
            f"The model cannot predict every sealed row ({type(error).__name__}: {error}). It must accept missing "
            f"values and unseen categories. Nothing was scored, and the test is still sealed."
        ) from error


def check_custom_metrics(
    settings: Settings, functions: FunctionRegistry, frame: pd.DataFrame, labels: Array, classes: list[Label]
) -> None:
    """Raise `InputError` if a custom metric fails on development rows with synthetic, mostly correct predictions."""
    if not settings.metrics:
        return
    logits = 3 * np.eye(len(classes))[labels] + np.random.default_rng(0).normal(size=(len(labels), len(classes)))
    prediction_frame = build_prediction_frame(logits, DecisionRule([0.0] * len(classes)), classes)
    prediction_frame[settings.target] = _get_class_values(classes)[labels]
    if errors := _compute_custom_metrics(settings, functions, frame.reset_index(drop=True), prediction_frame)[1]:
        message, error = next(iter(errors.items()))
        raise InputError(
            f"In a preflight check on development rows, the metric {message}. A metric must take one DataFrame of "
            "the scored rows, with their `prediction` and probability columns, and return a number or a dict of "
            "numbers."
        ) from error


def _build_model_input(study: StudyStore, frame: pd.DataFrame) -> Any:
    if study.manifest.guard_only:  # an external model reads the user's own rows by position
        return frame
    if study.has_tensors and frame.index[0] not in study.rows.positions:
        rows, indices = open_sealed_tensors(study.path, frame.index.to_numpy())
        return rows.load_model_input(indices)
    return study.to_model_input(frame)


def _get_class_values(classes: list[Label]) -> pd.Index:
    return pd.Index([label["value"] for label in classes])


def _compute_custom_metrics(
    settings: Settings, functions: FunctionRegistry, frame: pd.DataFrame, outcomes: pd.DataFrame
) -> tuple[dict[str, float | None], dict[str, Exception]]:
    """Return the metric values by name, and the exception of each metric that raised, keyed by its description."""
    metrics: dict[str, float | None] = {}
    errors = {}
    for name in settings.metrics:
        function = functions.resolve(name)
        rows = pd.concat([frame.drop(columns=outcomes.columns, errors="ignore"), outcomes], axis=1)
        short_name = re.split(r"[:.]", name)[-1]
        try:
            result = function(rows)
            named = result if isinstance(result, Mapping) else {short_name: result}
            metrics |= {str(key): float(value) if math.isfinite(value) else None for key, value in named.items()}
        except Exception as error:  # a failing metric must not discard the result of the only test
            errors[f"{name} raised {type(error).__name__}: {error}"[:500]] = error
    return metrics, errors
