"""The record of one test: its user, split, model and result."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from sealtune_objectives.scoring.predictions import Metrics, SliceMetrics

CLAIM_FILE_NAME = "test.json"
"""The name of the claim's copy in a study's directory."""
RETEST_HINT = (
    "Another test needs other rows: unused ones, which `fresh_test=True` seals, or former development rows, which "
    "`resplit=True` seals as a later look at used data. `dry_run=True` shows whether enough are left."
)


class TestResult(Metrics):
    """The scores on the sealed test rows. With more than two classes, each score is the mean over the classes.

    Attributes:
        f1: The F1 at the model's threshold.
        f1_interval: The 95% confidence interval of `f1`.
        precision: The precision at the model's threshold.
        recall: The recall at the model's threshold.
        roc_auc: The area under the ROC curve.
        average_precision: The average precision.
        rows: The number of test rows.
        positives: The number of rows of the positive class or, with more than two classes, of the rarest class.
        confusion: Row counts, indexed by `[actual][predicted]`.
        later_look: Whether other studies had tuned on these rows, as after `resplit`.
        slices: The fields `f1` to `confusion`, indexed by `[column][level]` for each column in `slices`.
        metrics: The values that the functions in `metrics` returned, by name.
        metric_errors: A message for each function in `metrics` that failed.
    """

    later_look: bool
    slices: dict[str, dict[str, SliceMetrics]]
    metrics: dict[str, float | None]
    metric_errors: list[str]


class Claim(BaseModel):
    """The record of a test. It is written before any sealed row is scored, and `result` before any score is shown.

    Attributes:
        format: The version of the record's format.
        id: The identifier of this claim.
        split: The identifier of the tested split.
        ledger: The identifier of the ledger that the claim was written to.
        table_digest: The digest of the table that was split.
        model_digest: The digest of the tested model.
        study: The name of the study.
        study_id: The identifier of the study.
        trial: The number of the tested trial, or None for a model that was trained outside sealtune.
        model_description: A phrase such as "the refit of trial 3". Older claims have only `trial`.
        user: The user who ran the test.
        time: The time of the test, in UTC.
        result: The `TestResult`, or None while the test has not finished.
    """

    format: Literal[2] = 2
    # `id` and `split` are validated because they become file names and may come from a shared server.
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    split: Annotated[str, Field(pattern=r"^\d+-[0-9a-f]{32}$")]
    ledger: str
    table_digest: str
    model_digest: str
    study: str
    study_id: str
    trial: int | None
    model_description: str | None = None
    user: str
    time: datetime
    result: TestResult | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, values: Any) -> Any:
        """Replace the zeros that format 1 stored for a slice's undefined metrics with None."""
        if not isinstance(values, dict) or values.get("format") != 1:
            return values
        if result := values.get("result"):
            slices = {
                column: {level: SliceMetrics.from_metrics(Metrics(**stored)) for level, stored in levels.items()}
                for column, levels in result["slices"].items()
            }
            result = result | {"slices": slices}
        return values | {"format": 2, "result": result}

    def describe_model(self) -> str:
        return self.model_description or ("a model" if self.trial is None else f"trial {self.trial}")

    def describe(self) -> str:
        prefix = f"{self.user} tested {self.describe_model()} of study {self.study!r} on {self.time:%Y-%m-%d %H:%M} UTC"
        if self.result is None:
            return f"{prefix}; it has no result yet, and only that model may finish it."
        label = ", a later look at used data" if self.result.later_look else ""
        return f"{prefix}: {self.result.headline()}{label}."

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` prints, with the metrics prefixed by `test_`."""
        metadata = self.model_dump(mode="json", include={"study", "trial", "user", "time", "model_digest"})
        scores = self.result.model_dump(mode="json") if self.result else {"f1": None, "f1_interval": None}
        prefixed = {name: f"test_{name}" for name in Metrics.model_fields}
        metadata["model"] = self.describe_model()
        return metadata | {prefixed.get(key, key): value for key, value in scores.items()}
