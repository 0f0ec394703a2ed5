"""Renders the report, a self-contained HTML page without scripts."""

import html
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import joblib
import numpy as np
from optuna.trial import FrozenTrial

from sealtune.candidates.candidate import Candidate
from sealtune.data.header import find_column
from sealtune.errors import SealtuneError
from sealtune.review.analysis import BLUE, GREY, ORANGE, Calibration, compute_class_scores, compute_operating_points
from sealtune.review.description import get_column_roles
from sealtune.review.importances import compute_column_importances, compute_param_importances, get_comparable_scores
from sealtune.review.messages import format_message
from sealtune.review.summary import Summary, list_members
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics
from sealtune.tracking.ui import FINAL_TEST_LABEL
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.formatting import format_value
from sealtune_objectives.inference.network import Array, softmax
from sealtune_objectives.learner import Curves
from sealtune_objectives.scoring.metrics import Ranking, compute_class_f1
from sealtune_objectives.scoring.predictions import SliceMetrics

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sealtune.review"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters |= {"value": format_value, "score": "{:.3f}".format, "count": "{:,}".format}
_TEMPLATES.filters["f1_by_class"] = lambda confusion: compute_class_f1(np.array(confusion))
_TEMPLATES.filters["to_html"] = partial(
    format_message, format_text=html.escape, format_code=lambda code: f"<code>{html.escape(code)}</code>"
)
_TEMPLATES.globals |= {"BLUE": BLUE, "GREY": GREY, "ORANGE": ORANGE, "FINAL_TEST_LABEL": FINAL_TEST_LABEL}
_CACHE_FORMAT = 1  # part of every cache key; increase it when a cached computation changes
_MAX_COLUMNS_PERMUTED = 100  # the cost is quadratic in the column count


@dataclass(frozen=True)
class Losses:
    """The losses per epoch, averaged over folds."""

    training: Array
    validation: Array
    best_epoch: int | None

    @classmethod
    def from_trial(cls, trial: FrozenTrial, curves: Curves) -> "Losses | None":
        if not {"train_loss", "val_loss"} <= curves.keys() or len(curves["train_loss"]) != len(curves["val_loss"]):
            return None
        best_epoch = TrialMetrics.from_trial(trial).best_epoch
        return cls(curves["train_loss"], curves["val_loss"], None if best_epoch is None else int(best_epoch))


def render_summary(summary: Summary) -> str:
    return _TEMPLATES.get_template("summary.html").render(summary=summary)


def render_report(summary: Summary, slice_by: str | None = None) -> str:
    study, candidate = summary.study, summary.candidate
    manifest = summary.manifest
    names = summary.manifest.class_names
    predictions = candidate.predictions
    is_binary = len(names) == 2
    if is_binary:
        rankings = [Ranking.from_scores(predictions.log_odds, predictions.labels == 1)]
    else:
        probabilities = softmax(predictions.logits)
        rankings = [
            Ranking.from_scores(probabilities[:, label], predictions.labels == label) for label in range(len(names))
        ]
    score_name, scored = get_comparable_scores(summary.trials)
    return _TEMPLATES.get_template("report.html").render(
        summary=summary,
        candidate=candidate,
        manifest=manifest,
        members=list_members(study, candidate) if candidate.selection.ensemble else [],
        call_chart_function=partial(_call_chart_function, study),
        score_name=score_name.replace("F1", candidate.metrics.f1_name),
        scored=scored,
        param_importances=compute_param_importances(summary.trials),
        roles=get_column_roles(study),
        importances=_compute_importances(study, candidate),
        losses=Losses.from_trial(candidate.trial, study.trials.load_outputs(candidate.trial.number).curves),
        rankings=rankings,
        points=compute_operating_points(study.name, candidate, rankings[0]) if is_binary else [],
        classes=[] if is_binary else compute_class_scores(names, predictions),
        calibration=Calibration.from_predictions(predictions),
        slices=_compute_validation_slices(study, candidate, slice_by),
    )


def _call_chart_function(study: StudyStore, name: str, *arguments: object) -> Any:
    """Return the cached result of the function `name` of `charts`. A cache hit avoids importing matplotlib."""

    def call() -> Any:
        from sealtune.review import charts

        return getattr(charts, name)(*arguments)

    return _load_or_compute(study.path, (name, arguments), call)


def _compute_importances(study: StudyStore, candidate: Candidate) -> dict[str, float]:
    """Return the column importances, or an empty dictionary if there are too many columns or they fail."""
    if len(study.manifest.features) <= _MAX_COLUMNS_PERMUTED:
        with suppress(SealtuneError):
            key = "importances", candidate.out_of_fold_logits
            return dict(
                _load_or_compute(study.path, key, lambda: dict(compute_column_importances(study, candidate).items()))
            )
    return {}


def _compute_validation_slices(
    study: StudyStore, candidate: Candidate, slice_by: str | None
) -> dict[str, dict[str, SliceMetrics]]:
    """Return metrics by `slice_by`. It defaults to `slices`, then `stratify`, then the first categorical feature."""
    settings = study.manifest.settings
    categories = [name for name, kind in study.manifest.features.items() if kind == "category"]
    names = list(settings.slices) or ([settings.stratify] if settings.stratify else categories[:1])
    if slice_by is not None:
        names = [find_column(slice_by, study.list_development_columns(), "`slice_by`")]
    frame = study.load_development_frame(names)
    return {
        name: candidate.predictions.compute_slice_metrics(frame[name].iloc[study.rows.validation_indices])
        for name in names
    }


def _load_or_compute(directory: Path, key: object, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, stored under `key`, which must identify everything that it depends on."""
    path = directory / "cache" / f"{joblib.hash((_CACHE_FORMAT, key))}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(OSError):  # the workspace may be read-only
        write_atomic(path, json.dumps(value).encode())
    return value
