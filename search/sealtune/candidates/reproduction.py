"""Checks that a loaded model reproduces the logits that were stored during training."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.sources import load_refit_record
from sealtune.errors import SealtuneError
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.prediction_code import load_predictor
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.stored_rows import StoredRows
from sealtune_objectives.inference.model import DecisionRule, Model
from sealtune_objectives.inference.network import Array, softmax
from sealtune_objectives.problem import TENSOR_DIRECTORY

_MAX_ROWS_PER_FOLD, _ENCODED_ROW_COUNT = 500, 4
_LOGIT_TOLERANCE = 0.02  # above the rounding differences between devices, and far below any real fault


def get_verified_model(study: StudyStore, candidate: Candidate) -> Model:
    """Return the candidate's model. Run `check_reproduction` first, unless the model passed it the last time."""
    if not _get_marker_path(study, candidate).exists():
        check_reproduction(study, candidate, candidate.model)
    return candidate.model


def check_reproduction(study: StudyStore, candidate: Candidate, model: Model) -> None:
    """Raise `SealtuneError` unless `model` reproduces the candidate's stored logits. Record the outcome."""
    if upgrades.has_pooled_encodings(study.manifest.format, study.path):
        return
    marker_path = _get_marker_path(study, candidate)
    try:
        _compare_logits(study, candidate, model)
    except SealtuneError:
        with suppress(OSError):
            marker_path.unlink()
        raise
    with suppress(OSError):  # the workspace may be read-only
        write_atomic(marker_path, b"")


def _get_marker_path(study: StudyStore, candidate: Candidate) -> Path:
    """Return the file that exists if the model has passed. The logits do not depend on the decision rule."""
    return study.path / "reproduced" / replace(candidate.model, decision_rule=DecisionRule([])).digest


def _iter_references(
    study: StudyStore, candidate: Candidate, model: Model
) -> Iterator[tuple[str, Model, Array, Array]]:
    """Yield a name, a part of `model`, indices of development rows, and the logits that the part gave in training."""
    if candidate.is_refit:
        for index, (source, member) in enumerate(zip(candidate.sources, model.members, strict=True)):
            record = load_refit_record(study, source)
            assert record
            logits = study.extra_models.load_outputs(source.refit_key).logits
            yield f"member {index}", replace(model, members=(member,)), np.array(record.reference_indices), logits
        return
    rows = candidate.rows
    for fold_index in range(len(rows.folds)):
        in_fold = np.flatnonzero(rows.validation_folds == fold_index)
        sample = in_fold[:: len(in_fold) // _MAX_ROWS_PER_FOLD + 1]
        logits = candidate.out_of_fold_logits[sample]
        yield f"fold {fold_index}", model.select_fold(fold_index), rows.validation_indices[sample], logits


def _iter_cases(study: StudyStore, candidate: Candidate, model: Model) -> Iterator[tuple[str, Model, Any, Array]]:
    """Yield the items of `_iter_references`, with the rows' inputs in place of their indices.

    An encoder is slow, so it is checked on `_ENCODED_ROW_COUNT` rows. The members get its stored outputs.
    """
    for number, (name, part, indices, logits) in enumerate(_iter_references(study, candidate, model)):
        if not model.encoder:
            yield name, part, study.load_model_input(indices), logits
            continue
        yield name, part.without_encoder(), StoredRows(study.path / TENSOR_DIRECTORY).load_model_input(indices), logits
        if number == 0:
            yield name, part, study.load_model_input(indices[:_ENCODED_ROW_COUNT]), logits[:_ENCODED_ROW_COUNT]


def _compare_logits(study: StudyStore, candidate: Candidate, model: Model) -> None:
    for name, part, inputs, expected in _iter_cases(study, candidate, model):
        try:
            actual = load_predictor(part).predict_logits(inputs)
        except Exception as error:  # a user's model can raise anything
            raise _make_error(candidate, f"{name} raises {type(error).__name__}: {error}") from None
        if actual.shape[1] == 2:  # only the difference matters, and the stored logit of class 0 is 0
            actual = actual - actual[:, :1]
        if not np.allclose(actual, expected, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE):
            difference = np.abs(softmax(actual) - softmax(expected)).max()
            raise _make_error(candidate, f"the probabilities of {name} differ by up to {difference:.3f}")


def _make_error(candidate: Candidate, cause: str) -> SealtuneError:
    return SealtuneError(
        f"After loading, {candidate.describe_model()} does not reproduce its validation predictions: "
        f"{cause}. It cannot be tested, promoted or used for prediction, and no test was spent on it. If the model is "
        f"your own, keep all its state in parameters and buffers, and tune under a new `name`."
    )
