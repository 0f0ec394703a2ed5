"""For any sequence of table changes, no row is scored by two models, and new rows always get a test."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from guard_support import make_more_rows, seal_frame, spend_test
from sealtune import InputError, RefusedError
from sealtune.guard.evaluation import find_claims_on_rows
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import load_history
from sealtune.guard.ledger import Ledger
from sealtune.guard.records import is_sealed
from support import make_customer_frame


def make_batch(n, seed):
    return make_customer_frame(n, seed).assign(shop=np.arange(n) % 25 + 10 * seed, day=np.arange(n) // 2 + 1000 * seed)


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        os.environ["SEALTUNE_LEDGER"] = self.directory.name
        self.pool = self.table = make_batch(300, 0)
        self.studies, self.scored, self.trained_on, self.batches = [], set(), set(), 0

    def teardown(self):
        self.directory.cleanup()

    @initialize()
    def create_first_study(self):
        self.tune({}, {})
        assert not self.studies[0].is_refused

    @rule(
        kind=st.sampled_from([{}, {}, {"group": "shop"}, {"time": "day"}]),
        retest=st.sampled_from([{}, {}, {"fresh_test": True}, {"resplit": True}]),
    )
    def tune(self, kind, retest):
        try:
            study = seal_frame(self.table, **kind, **retest)
        except (InputError, RefusedError):
            return
        assert study.is_refused or not study.test & self.scored
        assert study.is_refused or study.sealed.later_look or not study.test & self.trained_on
        self.trained_on |= study.development
        self.studies.append(study)

    @rule(seed=st.integers(0, 99), change=st.sampled_from(["shuffle", "cut", "add", "rescale", "reorder", "respell"]))
    def transform(self, seed, change):
        table = self.table
        self.table = {
            "shuffle": lambda: table.sample(frac=1, random_state=seed),
            "cut": lambda: table.sample(frac=0.8, random_state=seed),
            "add": lambda: table.assign(**{f"extra{seed % 3}": table.usage * seed}),
            "rescale": lambda: table.assign(income=table.income * 1.1),
            "reorder": lambda: table.sample(frac=1, axis=1, random_state=seed),
            "respell": lambda: table.assign(plan=table.plan + "!"),
        }[change]()

    @rule(n=st.sampled_from([20, 200]))
    def grow(self, n):
        self.batches += 1
        self.pool = make_more_rows(self.pool, make_batch(n, self.batches))
        self.table = self.table.combine_first(self.pool[-n:]).astype(self.table.dtypes)

    @rule(kind=st.sampled_from([{}, {"group": "shop"}, {"time": "day"}]))
    def seal_fresh_test(self, kind):
        """Liveness: a guard that refused everything would pass every other rule."""
        self.grow(200)
        self.studies.append(study := seal_frame(self.table, fresh_test=True, **kind))
        self.trained_on |= study.development
        assert self.is_granted(study)
        assert len(study.test) >= 40

    @rule(data=st.data())
    def test(self, data):
        study = data.draw(st.sampled_from(self.studies[::-1]))
        if self.is_granted(study):
            assert not study.test & self.scored
            self.scored |= spend_test(study).test
        else:
            assert self.scored

    def is_granted(self, study):
        history = load_history(TableFingerprint(study.splitter), Ledger())
        earlier = find_claims_on_rows(
            is_sealed(study.sealed_table.partitions), study.sealed.split_name, history, Ledger()
        )
        return not study.is_refused and not earlier

    @precondition(lambda self: self.studies)
    @rule(subdirectory=st.sampled_from(["splits", "claims"]))
    def crash_while_writing(self, subdirectory):
        (Path(self.directory.name) / subdirectory).mkdir(exist_ok=True)
        (Path(self.directory.name) / subdirectory / ".0123.draft").write_bytes(b'{"checksum": "half a rec')


@pytest.mark.system
def test_ledger_invariants_hold_for_any_sequence_of_changes():
    run_state_machine_as_test(LedgerMachine, settings=settings(max_examples=10, stateful_step_count=20))
