"""Promotion and rollback. Test scores are attached to a version, and never compared."""

from importlib.metadata import version as installed_version
from typing import Annotated

from mlflow.entities import LoggedModel
from mlflow.exceptions import MlflowException
from pydantic import BaseModel, Field

from sealtune.candidates.candidate import Candidate
from sealtune.errors import InputError, PromotionDeclinedError
from sealtune.registry.challenge import (
    PromotionDecision,
    compare_with_champion,
    get_recorded_rule,
    log_validation_artifacts,
)
from sealtune.registry.registered_model import CHALLENGER, RegisteredModel
from sealtune.review.publishing import (
    build_test_tags,
    describe_members,
    describe_test,
    log_and_verify_candidate,
    update_version,
)
from sealtune.review.summary import Summary
from sealtune.storage.claims import Claim
from sealtune.storage.manifest import Manifest
from sealtune.tracking.internals import use_as_global_store
from sealtune.tracking.models import DIGEST_TAG, get_library_versions, tag_model_versions
from sealtune.tracking.runs import CHAMPION, TEST_TAG, StudyRuns
from sealtune.tracking.store import Tracking
from sealtune.tracking.trial_runs import MAX_TAG_LENGTH
from sealtune.tracking.ui import FINAL_TEST_LABEL, escape_markdown
from sealtune_objectives.formatting import format_value


class Promotion(BaseModel):
    """The result of a promotion or a rollback.

    Attributes:
        model: The name of the registered model.
        version: The number of the model version.
        alias: The alias that the version has, "champion" or "challenger".
        tested: Whether the version has a test result.
        reason: The reason for the decision, as a sentence.
        final: Whether the version is a final fit. Its test result is that of the same recipe before the final fit.
    """

    model: str
    version: int
    alias: str
    tested: bool
    reason: str
    final: bool = False

    @property
    def uri(self) -> str:
        """The URI of the alias, which `predict`, `load_models` and MLflow accept."""
        return f"models:/{self.model}@{self.alias}"


class PromotionOptions(BaseModel):
    """The keyword arguments of `Study.promote`."""

    replace: bool
    require_tested: bool
    min_f1: Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)] | None


def promote_candidate(runs: StudyRuns, summary: Summary, name: str, options: PromotionOptions) -> Promotion:
    tracking, candidate = runs.tracking, summary.candidate
    registered = RegisteredModel(tracking, name)
    model = log_and_verify_candidate(runs, candidate)
    claim = next(
        (claim for claim in summary.test_status.history if candidate.is_scored_by(claim) and claim.result), None
    )
    unmet_requirement = _find_unmet_requirement(summary, claim, options)
    registered.ensure_exists()
    with registered.lock() as check_lock_held:
        number = _register_version(runs, candidate, registered, model, claim)
        champion = registered.get_aliases().get(CHAMPION)
        if unmet_requirement:
            decision = PromotionDecision(False, unmet_requirement)
        elif champion == number:
            decision = PromotionDecision(True, "It was already the champion.")
        elif champion is None:
            decision = PromotionDecision(True, "It is the first champion.")
        elif options.replace:
            decision = PromotionDecision(True, f"It replaces version {champion}, as requested by `replace=True`.")
        elif candidate.is_final and champion == registered.find_version_by_digest(
            str(candidate.selection.tested_digest)
        ):
            decision = PromotionDecision(True, f"It is the final fit of the champion, version {champion}.")
        else:
            decision = compare_with_champion(tracking, runs.study, candidate, registered.get_version(champion))
        if champion != number:
            if decision.is_promoted and not options.replace and (floor_warning := _find_floor_warning(summary)):
                decision = PromotionDecision(False, floor_warning)
            check_lock_held()
            if decision.is_promoted:
                registered.set_champion_alias([*registered.get_history(), number])
            else:
                tracking.client.set_registered_model_alias(name, CHALLENGER, str(number))
        registered.update_overviews([number] if champion is None else [number, champion])
    alias = CHAMPION if decision.is_promoted or champion == number else CHALLENGER
    promotion = Promotion(
        model=name,
        version=number,
        alias=alias,
        tested=claim is not None,
        reason=decision.reason,
        final=candidate.is_final,
    )
    if not decision.is_promoted:
        hint = "" if unmet_requirement else " Set `replace=True` to make it the champion regardless."
        state = "remains the champion" if alias == CHAMPION else f"is registered as {CHALLENGER}"
        raise PromotionDeclinedError(f"Version {number} of {name!r} {state}. {decision.reason}{hint}", promotion)
    return promotion


def _find_unmet_requirement(summary: Summary, claim: Claim | None, options: PromotionOptions) -> str | None:
    metrics = summary.candidate.metrics
    if options.min_f1 is not None and metrics.f1 < options.min_f1:
        return f"Its validation {metrics.headline()} is below `min_f1={options.min_f1}`."
    if options.require_tested and claim is None:
        cause = ""
        if summary.test_status.is_available:
            cause = f" Run `{summary.get_next_command()}` first."
        elif summary.changed_since_test:
            cause = " The study's test was of another trial or threshold."
        return f"It is untested, and `require_tested=True` is set.{cause}"
    return None


def _find_floor_warning(summary: Summary) -> str | None:
    """Return a message if the candidate is no better than a prediction that ignores the inputs."""
    predictions = summary.candidate.predictions
    if not summary.beats_floor:
        return summary.format_floor_warning()
    if predictions.n_classes == 2 and predictions.predicted.min() == predictions.predicted.max():
        label = "positive" if predictions.predicted[0] else "negative"
        return f"It predicts every validation row {label} at {summary.candidate.describe_operating_point()}."
    return None


def rollback_champion(tracking: Tracking, name: str) -> Promotion:
    registered = RegisteredModel(tracking, name)
    with registered.lock() as check_lock_held:
        history = registered.get_history()
        remaining = history[:-1]
        while remaining:
            try:
                restored = registered.get_version(remaining[-1])
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                remaining.pop()  # the version was deleted
                continue
            check_lock_held()
            registered.set_champion_alias(remaining)
            registered.update_overviews([remaining[-1], history[-1]])
            test = restored.tags.get(TEST_TAG, "")
            return Promotion(
                model=name,
                version=remaining[-1],
                alias=CHAMPION,
                tested=test.startswith("tested"),
                reason=f"It replaces version {history[-1]}.",
                final=FINAL_TEST_LABEL in test,
            )
    raise InputError(f"Model {name!r} has no earlier champion to roll back to.")


def _register_version(
    runs: StudyRuns, candidate: Candidate, registered: RegisteredModel, model: LoggedModel, claim: Claim | None
) -> int:
    """Find or create the version with the candidate's digest, and return its number. `claim` is its test."""
    client = runs.tracking.client
    digest = candidate.model.digest
    number = registered.find_version_by_digest(digest)
    card = _build_model_card(runs.study.name, runs.study.manifest, candidate)
    # Lists of versions show the start of the description unrendered, so the links come last.
    lines = {key: f"{key.capitalize()}: {escape_markdown(value)}" for key, value in card.items() if key != "val_f1"}
    test_tags, test_line = build_test_tags(claim, candidate.is_final), describe_test(claim, candidate.is_final)
    if number is None:
        paragraphs = [test_line, *lines.values(), *describe_members(runs, candidate)]
        description = "\n\n".join(paragraphs)[:MAX_TAG_LENGTH]
        tags = test_tags | {key: value[:MAX_TAG_LENGTH] for key, value in card.items()}
        tags |= {DIGEST_TAG: digest} | log_validation_artifacts(runs, candidate)
        source = f"models:/{model.model_id}"
        with use_as_global_store(runs.tracking.uri):  # MLflow looks `source` up there, and not in the client's store
            created = client.create_model_version(
                registered.name, source, model.source_run_id, tags, description=description, model_id=model.model_id
            )
        # A request that was retried after a lost response creates two versions. Later searches find the first.
        number = registered.find_version_by_digest(digest) or int(created.version)
    else:
        version = registered.get_version(number)
        tags, paragraphs = (test_tags, [test_line]) if claim else ({}, [])
        if get_recorded_rule(version) != candidate.selection.rule:  # two rules can give the same threshold and digest
            tags |= {key: card[key] for key in ("rule", "threshold")} | log_validation_artifacts(runs, candidate)
            paragraphs += [lines["rule"], lines["threshold"]]
        if tags:
            update_version(runs.tracking, version, tags, paragraphs)
    tag_model_versions(runs.tracking, model)
    return number


def _build_model_card(study_name: str, manifest: Manifest, candidate: Candidate) -> dict[str, str]:
    """Return the model card. It omits test metrics, because a test may follow the promotion."""
    metrics = candidate.metrics
    scope = f" by the fold models, not this {candidate.refit_name}" if candidate.is_refit else ""
    versions = {name: installed_version(name) for name in ("sealtune", "torch", "optuna")}
    versions |= get_library_versions(candidate.model)
    return {
        "study": f"{study_name}, {candidate.describe_model()}",
        "data": f"{manifest.source}, digest {manifest.data_digest}",
        "target": f"{manifest.settings.target}: {', '.join(manifest.class_names)}",
        "split": f"{manifest.split_kind}; {manifest.rows['development']:,} development rows in {manifest.n_folds} "
        f"folds, {manifest.rows['test']:,} test rows",
        "params": ", ".join(f"{name} {format_value(value)}" for name, value in candidate.params.items()),
        "threshold": str(
            candidate.rounded_threshold or f"offsets {[round(offset, 2) for offset in candidate.decision_rule.offsets]}"
        ),
        "rule": candidate.selection.rule.describe(),
        "val_f1": repr(metrics.f1),
        "validation": f"{metrics.headline()}{scope}, optimistic; precision {metrics.precision:.3f}, "
        f"recall {metrics.recall:.3f}",
        "libraries": ", ".join(f"{name} {number}" for name, number in versions.items()),
    }
