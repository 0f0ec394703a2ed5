"""The public interface to a stored study."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sealtune.candidates.candidate import Candidate, load_candidate
from sealtune.errors import RefusedError, SealtuneError, TrackingError
from sealtune.guard.status import get_test_status
from sealtune.review.summary import Summary, describe_split
from sealtune.settings import validate_settings
from sealtune.storage.claims import Claim, TestResult
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.selection import Rule
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import build_trial_row
from sealtune.storage.workspace import Workspace, to_directory_name
from sealtune.tuning.progress import Reporter
from sealtune_objectives.atomic_write import write_atomic

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from sealtune.registry.promotion import Promotion
    from sealtune.review.comparison import Comparison
    from sealtune.tracking.runs import StudyRuns
    from sealtune.tracking.store import Tracking


class Study:
    """A stored study, as `sealtune.tune` returns it.

    Its candidate is the best trial's model, unless `select` has chosen another trial, the ensemble or a threshold.

    Args:
        name: The name of a study in the current directory.
    """

    def __init__(self, name: "str | StudyStore") -> None:
        self.store = StudyStore.open_existing(Workspace(), name) if isinstance(name, str) else name
        self.name = self.store.name

    @property
    def val_f1(self) -> float:
        """The candidate's validation F1, which selection biases upward. `summary()` has its interval."""
        return load_candidate(self.store).metrics.f1

    @property
    def params(self) -> dict[str, Any]:
        """The params of the candidate's trial. For the ensemble, they are those of its best trial."""
        return dict(load_candidate(self.store).trial.params)

    @property
    def trials(self) -> "pd.DataFrame":
        """One row for each finished trial, indexed by its number, with its state, params and validation metrics."""
        import pandas as pd

        trials = self.store.trials.list_trials()
        return pd.DataFrame(map(build_trial_row, trials), index=[trial.number for trial in trials])

    @property
    def optuna_study(self) -> "optuna.Study":
        """The stored Optuna study. A trial that is enqueued in it runs when the study is resumed."""
        return self.store.trials.optuna_study

    @property
    def validation_predictions(self) -> "pd.DataFrame":
        """The candidate's out-of-fold predictions, indexed by the rows' labels in the original data."""
        from sealtune.review.analysis import build_validation_frame

        return build_validation_frame(self.store, load_candidate(self.store))

    @property
    def importances(self) -> "pd.Series":
        """The permutation importance of each column (decrease in validation average precision), largest first."""
        from sealtune.review.importances import compute_column_importances

        return compute_column_importances(self.store, load_candidate(self.store))

    def summary(self) -> dict[str, Any]:
        """Return the summary that `sealtune status STUDY --json` prints."""
        return Summary(self.store).as_dict()

    def report(self, output: str | os.PathLike[str] | None = None, slice_by: str | None = None) -> Path:
        """Write a self-contained HTML report, and return its path.

        Args:
            output: The path to write. Default: `<study>-report.html` in the workspace.
            slice_by: A column by which the validation metrics are broken down.
        """
        from sealtune.review.report import render_report

        path = Path(output) if output else self.store.workspace.root / f"{to_directory_name(self.name)}-report.html"
        with translate_storage_errors():
            write_atomic(path, render_report(Summary(self.store), slice_by).encode())
        return path

    def select(
        self,
        trial: int | None = None,
        *,
        ensemble: bool = False,
        threshold: float | None = None,
        min_precision: float | None = None,
        min_recall: float | None = None,
        false_alarm_cost: float | None = None,
        miss_cost: float | None = None,
        allow_code_change: bool = False,
    ) -> dict[str, Any]:
        """Choose the model or the threshold for all later steps, and return the new `summary()`.

        Without arguments, restore the best trial and its tuned threshold or, after `finalize`, the tested model. At
        most one threshold rule may be given, and it requires two classes. With `refit`, the chosen trials are
        refitted now, which requires the user's code.

        Args:
            trial: The number of a complete trial. Default: the best one, also after the study is resumed. A threshold
                rule alone keeps the `trial` or `ensemble` of an earlier call.
            ensemble: Average the logits of the four best trials and, if the study has it, of the trees baseline.
            threshold: The probability above which a row is predicted positive.
            min_precision: Maximize validation recall subject to this precision.
            min_recall: Maximize validation precision subject to this recall.
            false_alarm_cost: The cost of a false positive. With `miss_cost`, minimize the total validation cost.
            miss_cost: The cost of a false negative.
            allow_code_change: Train a refit although your code has changed since `tune`.
        """
        from sealtune.candidates.candidate import select_candidate
        from sealtune.candidates.extra_models import complete_candidate, get_refit_settings
        from sealtune.review.publishing import refresh_studies

        constraints = {"threshold": threshold, "min_precision": min_precision, "min_recall": min_recall}
        rule = validate_settings(Rule, constraints | {"false_alarm_cost": false_alarm_cost, "miss_cost": miss_cost})
        with translate_storage_errors(), self.store.lock_exclusive():
            candidate = select_candidate(self.store, trial, ensemble, rule)
            complete_candidate(self.store, candidate, Reporter(), get_refit_settings(self.store, allow_code_change))
        refresh_studies([self.store], Reporter().warn)
        return self.summary()

    def test(self) -> TestResult:
        """Score the logged model on the sealed test rows, which is allowed once, and return the `TestResult`.

        Raises:
            RefusedError: The rows have already been tested. Its `earlier` attribute is the `Claim` of that test.
        """
        result = self.claim_test().result
        assert result is not None
        return result

    def claim_test(self) -> Claim:
        """Run `test`, and return the `Claim`, which also records the user, the time and the model's digest."""
        from sealtune.guard.evaluation import EvaluationRequest, evaluate_once
        from sealtune.review.publishing import load_logged_candidate, open_runs, publish_test

        with translate_storage_errors(), self.store.lock_exclusive():
            candidate = self._load_complete_candidate()
            tracking = self._open_tracking_for_test()
            request = EvaluationRequest(
                candidate.trial.number,
                candidate.model.digest,
                lambda: load_logged_candidate(open_runs(tracking, self.store), candidate),
                candidate.describe_model(),
            )
            claim = evaluate_once(self.store, tracking, request)
            self.store.trials.checkpoints.remove_others(())  # a tested study never resumes its unfinished trials
        publish_test(claim, self.store.workspace, Reporter().warn)
        return claim

    def finalize(self, *, allow_code_change: bool = False) -> dict[str, Any]:
        """After the test, train the tested recipe once more on the development and test rows. Return the `summary()`.

        The result becomes the candidate, with the same encoding and threshold. `select()` returns to the tested model.

        Args:
            allow_code_change: Train although your code has changed since `tune`.

        Raises:
            RefusedError: The study has not been tested, or the selection has changed since its test.
        """
        from sealtune.lifecycle.finalize import finalize_study
        from sealtune.review.publishing import refresh_studies

        with translate_storage_errors(), self.store.lock_exclusive():
            finalize_study(self.store, allow_code_change, Reporter())
        refresh_studies([self.store], Reporter().warn)
        return self.summary()

    def promote(
        self,
        model: str | None = None,
        *,
        replace: bool = False,
        require_tested: bool = False,
        min_f1: float | None = None,
    ) -> "Promotion":
        """Register the candidate in MLflow, and give it the `champion` alias if it beats the current champion.

        Args:
            model: The name of the registered model. Default: the study's name.
            replace: Take the alias without a comparison with the current champion or with the all-positive floor.
            require_tested: Decline unless this model, at this threshold, has a test result. The score is not read.
            min_f1: Decline if `val_f1` is below this value. Both requirements also apply with `replace`.

        Returns:
            The `Promotion`.

        Raises:
            PromotionDeclinedError: The candidate was declined. Its `promotion` attribute has the version and reason.
        """
        from sealtune.registry.promotion import PromotionOptions, promote_candidate

        options = validate_settings(
            PromotionOptions, {"replace": replace, "require_tested": require_tested, "min_f1": min_f1}
        )
        with translate_storage_errors(), self.store.lock_exclusive(), self._open_runs() as runs:
            self._load_complete_candidate()
            return promote_candidate(runs, Summary(self.store), model or self.name, options)

    def predict(self, data: Any, *, encoding: str | None = None) -> "pd.DataFrame":
        """Return `prediction` and `probability_<label>` columns, with one row for each row of `data`.

        Args:
            data: A DataFrame, a path, or arrays in the form that the study was given.
            encoding: The encoding of a text file that has no byte-order mark. Default: UTF-8.

        Raises:
            SealtuneError: The stored model does not reproduce its validation predictions.
        """
        from sealtune.data.new_rows import predict_rows
        from sealtune.registry.lookup import resolve_study_model

        return predict_rows(*resolve_study_model(self.store), data, encoding)

    def load_models(self) -> list[Any]:
        """Return the candidate's members: your modules, on the CPU and in evaluation mode, or what `fit` returned.

        The candidate's logits are the mean of theirs. In an ensemble they are in the order of `summary()["members"]`,
        whose `weight` is shared by that entry's folds. Each call returns new copies, and reads a pickle of the study.
        """
        from sealtune.tracking.pickled_models import load_user_models

        self.store.workspace.make_importable()
        return load_user_models(load_candidate(self.store).model, self.store.path)

    def preprocess(self, data: Any) -> list[Any]:
        """Return `data` as the inputs of each of `load_models()`. A network takes a table as encoded float32 rows.

        Args:
            data: Rows in any form that `predict` accepts.
        """
        from sealtune.data.new_rows import preprocess_rows

        return preprocess_rows(load_candidate(self.store).model, data)

    def delete(self) -> list[str]:
        """Delete the study and its files. Tested rows stay spent.

        Returns:
            The URIs of its registered model versions, which are kept.
        """
        from sealtune.lifecycle.delete import delete_study

        with translate_storage_errors(), self.store.lock_exclusive():
            return delete_study(self.store)

    def __repr__(self) -> str:
        if self.store.manifest.guard_only:
            return "\n".join(describe_split(self.store, get_test_status(self.store)))
        try:
            return "\n".join(Summary(self.store).build_sentences())
        except SealtuneError as error:
            return str(error)

    def _repr_html_(self) -> str | None:
        from sealtune.review.report import render_summary

        with suppress(SealtuneError):
            return render_summary(Summary(self.store))
        return None

    def _load_complete_candidate(self) -> Candidate:
        """Return the candidate, training its refit first if `tune` was interrupted. Requires the study's lock."""
        from sealtune.candidates.extra_models import complete_candidate, get_refit_settings

        candidate = load_candidate(self.store)
        complete_candidate(self.store, candidate, Reporter(), get_refit_settings(self.store))
        return candidate

    @contextmanager
    def _open_runs(self) -> Iterator["StudyRuns"]:
        from sealtune.review.publishing import open_runs
        from sealtune.tracking.runs import open_tracking

        tracking = open_tracking(self.store)
        with tracking.translate_errors():
            yield open_runs(tracking, self.store)

    def _open_tracking_for_test(self) -> "Tracking":
        from sealtune.tracking.runs import open_tracking

        try:
            return open_tracking(self.store)
        except TrackingError as error:
            status = get_test_status(self.store)
            earlier = status.own or status.spent_by
            if earlier and earlier.result:
                raise RefusedError(f"Refused: these test rows are spent. {earlier.describe()}", earlier) from None
            raise RefusedError(f"The claim cannot be written, so nothing was scored. {error}", earlier) from None


def open_study(study: "str | Study") -> Study:
    return study if isinstance(study, Study) else Study(study)


def compare_studies(studies: Iterable["str | Study"]) -> "Comparison":
    from sealtune.review.comparison import Comparison

    return Comparison([open_study(study).store for study in studies])
