"""Replaces a study's tested model by one fit of the same recipe on its development and test rows."""

from sealtune.candidates.candidate import load_candidate
from sealtune.candidates.extra_models import complete_candidate, get_refit_settings
from sealtune.errors import RefusedError
from sealtune.guard.status import get_test_status
from sealtune.storage import upgrades
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.progress import Reporter


def finalize_study(study: StudyStore, allow_code_change: bool, reporter: Reporter) -> None:
    """Train the final fit and select it. The selection is stored last, so a kill leaves the tested model in place."""
    candidate, claim = load_candidate(study), get_test_status(study).own
    if claim is None or claim.result is None:
        raise RefusedError(
            f"Study {study.name!r} has no test result of its own. The final fit trains on the test rows, so run the "
            f"test first."
        )
    if not candidate.is_scored_by(claim):
        raise RefusedError(
            f"The selection of study {study.name!r} has changed since its test, which was of "
            f"{claim.model_description or f'trial {claim.trial}'}. Select that model and its threshold again.",
            claim,
        )
    upgrades.check_trainable(study.manifest.format, study.name)
    final = load_candidate(study, candidate.selection.model_copy(update={"tested_digest": claim.model_digest}))
    complete_candidate(study, final, reporter, get_refit_settings(study, allow_code_change))
