"""Whether a test is spent, and a study's test status, computed from the ledger without reading any rows."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sealtune.errors import RefusedError
from sealtune.guard.ledger import Ledger, read_study_copy
from sealtune.guard.records import SplitRecord, count_shared_keys, is_sealed
from sealtune.storage.claims import Claim
from sealtune.storage.study_store import StudyStore
from sealtune_objectives.inference.network import Array


@dataclass(frozen=True)
class EarlierTest:
    claim: Claim
    spent: Array
    """A mask of the current table's rows that this test scored."""
    rows_scored: int
    """The row count of the test, including rows that are not in the current table."""

    def count_overlap(self, mask: Array) -> int:
        return int((self.spent & mask).sum())

    def spends(self, sealed: Array, tolerance: float = 0.0) -> bool:
        """Return whether the overlap with the mask `sealed` exceeds the fraction `tolerance` of the smaller test.

        A nonzero `tolerance` is valid only before sealing, when the caller can still unseal the overlapping rows.
        """
        return self.count_overlap(sealed) > tolerance * min(int(sealed.sum()), self.rows_scored)


@dataclass(frozen=True)
class TestStatus:
    own: Claim | None
    """This study's claim."""
    spent_by: Claim | None
    """Another study's claim on this study's sealed rows."""
    history: list[Claim]
    """The claims on any of the table's rows, oldest first."""

    @property
    def state(self) -> str:
        if self.own:
            return "tested" if self.own.result else "claimed"
        return "spent" if self.spent_by else "sealed"

    @property
    def is_available(self) -> bool:
        """Whether `test` can score the sealed rows or resume an interrupted scoring."""
        return self.state in ("sealed", "claimed")


def load_split_record(study: StudyStore) -> SplitRecord:
    """Return the study's copy of its record or, if that is damaged, the ledger's."""
    with suppress(OSError, ValueError):
        return SplitRecord.from_bytes(read_study_copy(study.manifest.split, study.path))
    return Ledger(read_only=True).read_split(study.manifest.split)


def get_test_status(study: StudyStore) -> TestStatus:
    manifest = study.manifest
    stored = [claim for claim in (manifest.spent_by, study.load_claim()) if claim]
    sealed, tests = _load_related_tests(study)
    claims = {claim.id: claim for claim in stored}
    # The ledger may have a result that the study's copy of the claim lacks.
    claims |= {test.claim.id: test.claim for test in tests if test.claim.result or test.claim.id not in claims}
    own = next((claim for claim in claims.values() if claim.study_id == manifest.id), None)
    spending = stored[::-1] + [test.claim for test in tests if test.spends(sealed)]
    history = sorted(claims.values(), key=lambda claim: claim.time)
    return TestStatus(own, claims[spending[0].id] if spending and not own else None, history)


def restore_ledger_entries(study: StudyStore) -> None:
    """Copy the study's record and claim to the ledger if it lacks them, so that deleting the study loses no test.

    Nothing is written otherwise, because the disk may be full.
    """
    ledger, own = Ledger(), load_own_claim(study)
    if ledger.has_split(study.manifest.split) and (own is None or ledger.has_claim(own)):
        return
    try:
        with ledger.lock():
            ledger.import_study(study.path, study.manifest.split, own)
    except (RefusedError, OSError):
        if own:
            raise


def load_own_claim(study: StudyStore) -> Claim | None:
    claim = study.load_claim()
    return claim if claim and claim.study_id == study.manifest.id else None


def _load_related_tests(study: StudyStore) -> tuple[Array, list[EarlierTest]]:
    """Return the mask of the study's sealed rows, and every test that scored any row of its table, oldest first."""
    ledger = Ledger(read_only=True)
    tested = ledger.list_tested_splits().keys()
    if not tested:
        return np.zeros(0, bool), []
    record = load_split_record(study)
    others = (tested & set(ledger.list_split_names())) - {study.manifest.split}
    samples = {name: entry.row_ids for name in others if (entry := ledger.read_index_entry(name))}
    related = others.difference(samples).union(count_shared_keys(samples, record.row_ids))
    spent_ids = {name: ledger.read_split(name).sealed_ids for name in related}
    spent_ids[study.manifest.split] = record.sealed_ids
    masks = {name: np.isin(record.row_ids, ids) for name, ids in spent_ids.items()}
    claims = ledger.list_claims([name for name, mask in masks.items() if mask.any()])
    tests = [EarlierTest(claim, masks[claim.split], len(spent_ids[claim.split])) for claim in claims]
    return is_sealed(record.sides), tests
