"""A study's saved view of the MLflow runs table, and URLs into the UI. This module does not import MLflow."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

SHARED_METRIC = "first_fold_f1"
"""The metric that pruned trials log too, and therefore the one that is charted.

MLflow plots a missing metric as the best value, and plotting only completed trials would hide poor configurations.
"""

_NAME_COLUMN, _CREATED_COLUMN, _MODELS_COLUMN = "attributes.`Run Name`", "runDateAndNestInfo", "attributes.`Models`"
_WORKFLOW_QUERY = "workflowType=machine_learning"
_MAX_CHARTED_DIMENSIONS = 8


def build_leaderboard_view(study_id: str, dimensions: list[str], created: int) -> tuple[str, str]:
    """Return the key and value of the experiment tag that lists the view under "Views". A URL cannot select columns."""
    columns = ["metrics.`val_f1`", f"metrics.`{SHARED_METRIC}`", *(f"params.`{name}`" for name in dimensions)]
    state = {
        # The parent and the baselines lack the trials' params and metrics, which would break a comparison of all runs.
        "searchFilter": f"tags.`sealtune.study_id` = '{study_id}' AND tags.`sealtune.kind` != 'study' "
        "AND tags.`sealtune.kind` != 'baseline'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": [*columns, _MODELS_COLUMN],
        "columnOrder": [_NAME_COLUMN, _CREATED_COLUMN, *columns, _MODELS_COLUMN, "duration"],
        # These widths fit a laptop screen, even when MLflow's assistant panel takes a quarter of the window.
        "columnWidths": {_NAME_COLUMN: 205, _CREATED_COLUMN: 62} | dict.fromkeys(columns, 92),
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [
            {"uuid": "search", "name": "Search", "display": True, "isReordered": True, "columns": 1}
        ],
        "compareRunCharts": _build_charts(dimensions[:_MAX_CHARTED_DIMENSIONS]),
        "isAccordionReordered": True,
    }
    view = {"name": "Leaderboard", "createdAt": created, "updatedAt": created, "state": json.dumps(state)}
    return get_view_key(study_id), json.dumps(view)


def get_view_key(study_id: str) -> str:
    return f"mlflow.sharedViewState.{study_id}"


def build_runs_table_url(server: str, experiment_id: str | None, study_id: str | None) -> str:
    parts = urlsplit(server)
    base_url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
    if experiment_id is None:
        return f"{base_url}/#/experiments?{_WORKFLOW_QUERY}"
    view = f"&viewStateShareKey={study_id}" if study_id else ""
    return f"{base_url}/#/experiments/{experiment_id}/runs?{_WORKFLOW_QUERY}{view}"


def build_run_url(experiment_id: str, run_id: str, page: str = "") -> str:
    """Return a relative URL of a run, valid inside the MLflow UI on any host."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{page}?{_WORKFLOW_QUERY}"


def escape_markdown(text: str) -> str:
    """Escape `text` for a description. An underscore inside a word is literal, and is left readable in lists."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])", r"\\\g<0>", text)


def _build_charts(dimensions: list[str]) -> list[dict[str, Any]]:
    score = {"key": SHARED_METRIC, "type": "METRIC"}
    charts: list[dict[str, Any]] = [
        {"type": "PARALLEL", "selectedParams": dimensions, "selectedMetrics": [SHARED_METRIC], "showAllRuns": True},
        *({"type": "SCATTER", "xaxis": {"key": name, "type": "PARAM"}, "yaxis": score} for name in dimensions),
    ]
    return [chart | {"uuid": f"search-{index}", "metricSectionId": "search"} for index, chart in enumerate(charts)]
