"""Run the one test: check the model, claim the rows, score them, and store the result before it is shown."""

import getpass
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from sealtune.data.table import Origin
from sealtune.errors import RefusedError, TrackingError
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import History, build_splitter, load_history
from sealtune.guard.ledger import Ledger
from sealtune.guard.records import Partition, is_sealed
from sealtune.guard.scoring import predict_sealed_rows, score_rows
from sealtune.guard.sealed_rows import SealedTable, open_sealed_tensors
from sealtune.guard.sealing import NEGLIGIBLE_FRACTION, describe_retest_options
from sealtune.guard.shared_claims import SharedClaims
from sealtune.guard.status import get_test_status, load_own_claim, load_split_record
from sealtune.storage.claims import Claim
from sealtune.storage.io import read_row_labels
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.store import Tracking
from sealtune_objectives.datasets.stored_rows import StoredRows
from sealtune_objectives.inference.network import Array


@dataclass(frozen=True)
class EvaluationRequest:
    trial: int | None
    digest: str
    load: Callable[[], Any]
    """Loads the logged model through the same interface that users call."""
    model_description: str | None = None


def evaluate_once(study: StudyStore, tracking: Tracking, candidate: EvaluationRequest) -> Claim:
    """Score the sealed rows and return the claim with its result, stored in the ledger and in the study.

    Raise `RefusedError` if the test is spent or the claim cannot be written. The ledger is unlocked while the model and
    the metrics run: the stored claim refuses every other test of these rows.
    """
    ledger, manifest = Ledger(), study.manifest
    sealed_table = SealedTable.open(study.path)
    claims = _RowClaims(study, candidate, sealed_table, ledger, tracking)
    with _refuse_on_tracking_error(tracking):
        with ledger.lock():
            ledger.import_study(study.path, manifest.split, load_own_claim(study))
            claims.check_available()
        model = candidate.load()
    frame = sealed_table.frame[claims.sealed]
    predictions = predict_sealed_rows(study, model, frame)

    with ledger.lock_scoring(manifest.split):
        with ledger.lock():
            with _refuse_on_tracking_error(tracking):
                claim = claims.acquire()
            claims.store(claim)
        claim.result = score_rows(study, predictions, frame, sealed_table.labels[claims.sealed], sealed_table.clusters)
        # Another study may have tuned on these rows since they were sealed.
        claim.result.later_look |= bool(claims.history.tuned_on[claims.sealed].mean() > NEGLIGIBLE_FRACTION)
        with ledger.lock():
            claims.store(claim)
            # The claim is already in the tracking store. If this fails, the next `test` publishes the result.
            with suppress(TrackingError), tracking.translate_errors():
                claims.shared.publish(claim)
    return claim


class SpentRows(NamedTuple):
    """The rows that a study's own test has scored."""

    frame: pd.DataFrame
    """Its index holds the rows' positions in the study's full table."""
    labels: Array
    clusters: Array
    row_labels: pd.Index
    tensors: tuple[StoredRows, Array] | None
    """Stored rows, and the indices in them."""


def load_spent_rows(study: StudyStore) -> SpentRows:
    """Return the study's test rows for training. Raise `RefusedError` unless its own test has a result."""
    claim = get_test_status(study).own
    if claim is None or claim.result is None:
        raise RefusedError(f"The test rows of study {study.name!r} cannot be trained on before its own test.")
    table = SealedTable.open(study.path)
    positions = np.flatnonzero(is_sealed(table.partitions))
    row_labels = read_row_labels(study.path / "sealed")
    return SpentRows(
        frame=table.frame.iloc[positions],
        labels=table.labels[positions],
        clusters=table.clusters,
        row_labels=pd.Index(positions) if row_labels is None else row_labels[positions],
        tensors=open_sealed_tensors(study.path, positions) if study.has_tensors else None,
    )


class _RowClaims:
    """Finds and creates the claims on a study's sealed rows. Each method requires the ledger's lock."""

    def __init__(
        self, study: StudyStore, candidate: EvaluationRequest, table: SealedTable, ledger: Ledger, tracking: Tracking
    ) -> None:
        self.study, self.candidate, self.ledger = study, candidate, ledger
        self.shared, self.sealed = SharedClaims(tracking, ledger), is_sealed(table.partitions)
        in_test_file = (table.partitions != Partition.DEVELOPMENT) & (study.manifest.split_kind == "test-data")
        origins = np.where(in_test_file, Origin.TEST_DATA, Origin.VALIDATION_DATA)
        origins[: study.manifest.main_rows] = Origin.MAIN
        self.splitter = build_splitter(study.manifest, table.frame, table.labels, origins)
        self._history_revision: object = None

    def check_available(self) -> Claim | None:
        """Raise `RefusedError` if the test is spent. Return this model's unfinished claim, if any."""
        ledger, manifest = self.ledger, self.study.manifest
        self.shared.copy_to_ledger()
        if ledger.get_revision() != self._history_revision:
            self.history = load_history(TableFingerprint(self.splitter), ledger)
            self._history_revision = ledger.get_revision()
        earlier = find_claims_on_rows(self.sealed, manifest.split, self.history, ledger)
        # A claim without a result is known to be interrupted only if its scoring lock is in this ledger.
        resumable = ledger.id, manifest.split, self.candidate.digest
        blocking = [old for old in earlier if old.result or (old.ledger, old.split, old.model_digest) != resumable]
        spent_by = min(blocking, key=lambda claim: claim.study_id != manifest.id, default=manifest.spent_by)
        if spent_by is None:
            return next(iter(earlier), None)
        if spent_by.result and spent_by.ledger == ledger.id:
            with suppress(MlflowException):
                self.shared.publish(spent_by)  # the tracking store may lack its result
        self.study.write_claim(spent_by)  # `status` reads this copy
        advice = describe_retest_options(self.splitter, self.history)
        raise RefusedError(f"Refused: these test rows are spent. {spent_by.describe()}\n{advice}", spent_by)

    def acquire(self) -> Claim:
        """Claim the rows in the tracking store. Check again if another user's claim takes effect concurrently.

        The caller must hold the split's scoring lock, which proves that an unfinished claim was interrupted.
        """
        while (interrupted := self.check_available()) is None:
            if self.shared.try_to_claim(claim := _create_claim(self.study, self.candidate, self.ledger)):
                return claim
        return interrupted

    def store(self, claim: Claim) -> None:
        self.ledger.write_claim(claim)
        self.study.write_claim(claim)


@contextmanager
def _refuse_on_tracking_error(tracking: Tracking) -> Iterator[None]:
    try:
        with tracking.translate_errors():
            yield
    except TrackingError as error:
        raise RefusedError(f"The claim cannot be written, so nothing was scored. {error}") from None


def find_claims_on_rows(sealed: Array, split: str, history: History, ledger: Ledger) -> list[Claim]:
    """Return the claims on `split`, then those on any row in the mask `sealed`, largest overlap first."""
    by_overlap = sorted(history.tests, key=lambda test: -test.count_overlap(sealed))
    return ledger.list_claims([split]) + [test.claim for test in by_overlap if test.spends(sealed)]


def _create_claim(study: StudyStore, candidate: EvaluationRequest, ledger: Ledger) -> Claim:
    user = "an unnamed user"
    with suppress(KeyError, OSError):  # a container's UID may have no user name
        user = getpass.getuser()
    return Claim(
        id=uuid.uuid4().hex,
        ledger=ledger.id,
        split=study.manifest.split,
        table_digest=load_split_record(study).header.table_digest,
        model_digest=candidate.digest,
        study=study.name,
        study_id=study.manifest.id,
        trial=candidate.trial,
        model_description=candidate.model_description,
        user=user,
        time=datetime.now(UTC),
    )
