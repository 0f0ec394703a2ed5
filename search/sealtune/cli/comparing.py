"""Formats the output of `sealtune compare`."""

from typing import TYPE_CHECKING, Any

from sealtune.cli.tables import View, build_table

if TYPE_CHECKING:
    from sealtune.review.comparison import Comparison

_MAX_ROWS_PER_TOPIC = 20
_MAX_VALUE_LENGTH = 40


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
            rows.append([topic, name, *(_truncate_value(values[study] or "-") for study in names)])
        if len(differences) > _MAX_ROWS_PER_TOPIC:
            rows.append([topic, f"and {len(differences) - _MAX_ROWS_PER_TOPIC} more, which --json lists"])
    return build_table(["what differs", "", *names], rows)


def _truncate_value(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_LENGTH else f"{value[: _MAX_VALUE_LENGTH - 1]}…"
