"""Formats each command's result as JSON values and for the terminal."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from sealtune.candidates.candidate import load_candidate, sort_trials
from sealtune.candidates.operating_point import Costs
from sealtune.guard.status import get_test_status
from sealtune.review.description import get_column_roles
from sealtune.review.messages import VerbatimText, replace_keywords
from sealtune.review.summary import LeaderboardEntry, Summary, describe_status
from sealtune.storage.claims import Claim
from sealtune.study import Study
from sealtune.tracking.ui import FINAL_TEST_LABEL
from sealtune.tuning.progress import escape_control_characters
from sealtune_objectives.formatting import format_value, truncate_text
from sealtune_objectives.scoring.metrics import compute_class_f1
from sealtune_objectives.scoring.predictions import Metrics

if TYPE_CHECKING:
    from sealtune.guard.sealing import Preview
    from sealtune.registry.promotion import Promotion
    from sealtune.review.comparison import Comparison

View = tuple[dict[str, Any], list[Any]]
"""A command's result, both as JSON values and as lines and tables."""
_MAX_ROWS_PER_TOPIC = 20
_MAX_VALUE_LENGTH = 40


def build_table(headings: list[str], rows: Iterable[Iterable[Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(escape_control_characters(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    return table


def format_with_interval(f1: float, interval: Iterable[float]) -> str:
    low, high = interval
    return f"{f1:.3f} ({low:.3f}-{high:.3f})"


def build_tune_view(outcome: "Study | Preview") -> View:
    if isinstance(outcome, Study):
        return build_study_view(outcome, with_leaderboard=False)
    columns = {name: replace_keywords(role) for name, role in outcome.columns.items()}
    return outcome.as_dict() | {"columns": columns}, [repr(outcome)]


def build_study_view(study: Study, with_leaderboard: bool) -> View:
    if not sort_trials(study.store.trials.list_trials()):
        return _build_untrained_view(study)
    summary = Summary(study.store)
    parts: list[Any] = [  # only a `str` has its keywords replaced by flags
        Text(escape_control_characters(sentence)) if isinstance(sentence, VerbatimText) else sentence
        for sentence in summary.build_sentences()
    ]
    if with_leaderboard:
        rows = [_build_leaderboard_row(entry, summary.param_names) for entry in summary.leaderboard]
        parts.insert(
            -1,
            build_table(
                ["trial", f"validation {summary.candidate.metrics.f1_name} (95%)", *summary.param_names, ""],
                rows,
            ),
        )
        if summary.test_status.history:
            parts.append("Tests of this table's rows:")
            parts += [f"  {summary.describe_claim(claim)}" for claim in summary.test_status.history]
    parts.append(f"Next: sealtune ui {shlex.quote(study.name)} to review, then {summary.get_next_command()}")
    return summary.as_dict(), parts


def _build_leaderboard_row(entry: LeaderboardEntry, param_names: list[str]) -> list[Any]:
    values = entry.as_dict()
    f1 = format_with_interval(values["val_f1"], values["val_f1_interval"])
    params = [format_value(entry.trial.params.get(name, "")) for name in param_names]
    remark = "tie" if entry.is_tied else ""
    return [entry.trial.number, f1, *params, "member" if entry.is_member else "winner" if entry.is_winner else remark]


def _build_untrained_view(study: Study) -> View:
    status = get_test_status(study.store)
    manifest = study.store.manifest
    values = {
        "study": study.name,
        "trials": len(study.store.trials.list_trials()),
        "val_f1": None,
        "rows": manifest.rows,
        "test_state": status.state,
        "test": status.own.as_dict() if status.own else None,
    }
    if manifest.guard_only:
        return values, [repr(study)]
    return values, [repr(study), describe_status(status, manifest.rows["test"], manifest.later_look)]


def build_features_view(study: Study) -> View:
    roles = get_column_roles(study.store)
    table = build_table(["column", "role"], roles.items()) if roles else "This study has no tabular input."
    return {"study": study.name, "features": list(study.store.manifest.features), "columns": roles}, [table]


def build_studies_view(studies: list[Study]) -> View:
    if not studies:
        return {"studies": []}, ["No studies in this directory. Start one: sealtune tune DATA --target COL"]
    entries = [_build_list_entry(study) for study in studies]
    headings = ["study", "trials", "validation F1 (optimistic)", "operating point", "split", "test"]
    table = build_table(headings, [row for _, row in entries])
    return {"studies": [values for values, _ in entries]}, [table]


def _build_list_entry(study: Study) -> tuple[dict[str, Any], list[Any]]:
    """Return the study's JSON values and its table row."""
    trials = study.store.trials.list_trials()
    status = get_test_status(study.store)
    candidate = load_candidate(study.store) if sort_trials(trials) else None
    values = {
        "study": study.name,
        "trials": len(trials),
        "val_f1": candidate and candidate.metrics.f1,
        "val_f1_interval": candidate and candidate.metrics.f1_interval,
        "threshold": candidate and candidate.threshold,
        "rule": candidate and candidate.selection.rule.model_dump(exclude_none=True),
        "operating_point": candidate and candidate.describe_operating_point(),
        "final": bool(candidate and candidate.is_final),
        "test_state": status.state,
        "history": [claim.as_dict() for claim in status.history],
    }
    test = f"{status.state} by {status.spent_by.study}" if status.spent_by else status.state
    if status.own and status.own.result:
        test = _format_f1_with_positives(status.own.result)
        if candidate and not candidate.is_scored_by(status.own):
            test += ", before `select`"
        elif candidate and candidate.is_final:
            test += f", for {FINAL_TEST_LABEL}"
    if study.store.manifest.later_look:
        test += ", later look"
    validation = (
        [_format_f1_with_positives(candidate.metrics), candidate.describe_operating_point()] if candidate else ["", ""]
    )
    return values, [study.name, len(trials), *validation, study.store.manifest.split_kind, test]


def build_test_view(study: Study, claim: Claim) -> View:
    result = claim.result
    names = study.store.manifest.class_names
    assert result is not None
    candidate = load_candidate(study.store)
    rule = candidate.selection.rule
    costs = Costs.from_confusion(result.confusion, *rule.costs) if rule.costs else None
    operating_point = "" if candidate.threshold is None else f", at {candidate.describe_operating_point()}"
    later_look = ", a later look at used data" if result.later_look else ""
    parts: list[Any] = [
        f"Test {result.headline()}, on {result.rows:,} rows{later_look}{operating_point}.",
        f"Precision {result.precision:.3f}, recall {result.recall:.3f}, ROC-AUC {result.roc_auc:.3f}, average "
        f"precision {result.average_precision:.3f}.",
        build_table(
            ["", *(f"predicted {name}" for name in names)],
            ([f"actual {name}", *counts] for name, counts in zip(names, result.confusion, strict=True)),
        ),
    ]
    if costs:
        parts.append(f"Cost: {costs.describe()}.")
    if len(names) > 2:
        confusion = np.array(result.confusion)
        by_class = zip(names, confusion.sum(axis=1), compute_class_f1(confusion).round(3), strict=True)
        parts.append(build_table(["class", "rows", "F1"], by_class))
    for column, levels in result.slices.items():
        rows = [
            [
                level,
                metrics.rows,
                metrics.positives,
                format_with_interval(metrics.f1 or 0, metrics.f1_interval) if metrics.f1_interval else "undefined",
                "undefined" if metrics.recall is None else f"{metrics.recall:.3f}",
            ]
            for level, metrics in levels.items()
        ]
        parts.append(build_table([column, "rows", "positives", f"{result.f1_name} (95%)", "recall"], rows))
    parts += [f"{name}: {format_value(value)}" for name, value in result.metrics.items()]
    quoted_name = shlex.quote(study.name)
    parts += [*result.metric_errors, f"These rows are now spent. To train on them too: sealtune finalize {quoted_name}"]
    parts.append(f"Next: sealtune promote {quoted_name}")
    values = {
        "refused": False,
        "classes": names,
        "threshold": candidate.threshold,
        "rule": rule.model_dump(exclude_none=True),
        "operating_point": candidate.describe_operating_point(),
        "cost": asdict(costs) if costs else None,
    }
    return claim.as_dict() | values, parts


def build_promotion_view(promotion: "Promotion") -> View:
    remark = "" if promotion.tested else " It is tagged untested."
    if promotion.final:
        remark = f" Its test result is that of {FINAL_TEST_LABEL}."
    return promotion.model_dump(), [
        f"Version {promotion.version} of {promotion.model!r} is the {promotion.alias}. {promotion.reason}{remark}",
        f"Next: sealtune predict {shlex.quote(promotion.uri)} NEW_ROWS.csv",
    ]


def build_deletion_view(name: str, kept_uris: list[str]) -> View:
    lines = [f"Study {name!r} was deleted, and its name can be reused. The ledger still records its test rows."]
    if kept_uris:
        lines.append(f"Its registered models were kept: {', '.join(kept_uris)}")
    return {"deleted": name, "spared": kept_uris}, lines


def _format_f1_with_positives(metrics: Metrics) -> str:
    averaging = metrics.f1_name.removesuffix("F1")
    return f"{averaging}{format_with_interval(metrics.f1, metrics.f1_interval)}, {metrics.positives:,} pos."


def build_comparison_view(comparison: "Comparison") -> View:
    measure = comparison.measure
    rows = []
    for entry in comparison.entries:
        candidate = entry.candidate
        score = f"{entry.score:,.{measure.decimals}f}"
        is_best = entry.study_name == comparison.best
        difference = "best" if is_best else entry.difference.describe(measure.decimals)
        rows.append([entry.study_name, score, difference, candidate.describe_operating_point()])
    parts: list[Any] = [
        f"On {comparison.rows:,} shared validation rows ({comparison.positives:,} positives):",
        build_table(["study", measure.name, "against the best (95%)", "operating point"], rows),
    ]
    if not comparison.has_common_rule:
        parts.append("Their rules differ, so each is compared at the threshold of its best F1.")
    ties = f"within noise of {', '.join(map(repr, comparison.ties))}" if comparison.ties else "by more than noise"
    parts.append(f"The best is {comparison.best!r}, {ties}.")
    parts.append(
        _build_differences_table(comparison) if comparison.differences else "Their configurations are identical."
    )
    return comparison.as_dict(), parts


def _build_differences_table(comparison: "Comparison") -> Any:
    names = [entry.study_name for entry in comparison.entries]
    rows = []
    for topic, differences in comparison.differences.items():
        for name, values in list(differences.items())[:_MAX_ROWS_PER_TOPIC]:
            rows.append([topic, name, *(truncate_text(values[study] or "-", _MAX_VALUE_LENGTH) for study in names)])
        if len(differences) > _MAX_ROWS_PER_TOPIC:
            rows.append([topic, f"and {len(differences) - _MAX_ROWS_PER_TOPIC} more, which --json lists"])
    return build_table(["what differs", "", *names], rows)
