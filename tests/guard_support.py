"""Helpers that run the real guard and ledger without training."""

import tempfile
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from sealtune.data.table import Origin, load_table
from sealtune.guard.ledger import Ledger
from sealtune.guard.records import is_sealed
from sealtune.guard.sealed_rows import SealedTable
from sealtune.guard.sealing import SealResult, seal_table
from sealtune.settings import Settings
from sealtune.splits.splitter import Splitter
from sealtune.storage.claims import Claim
from support import make_customer_frame


@dataclass
class SealOutcome:
    sealed: SealResult
    sealed_table: SealedTable
    test: set
    """The index labels of the sealed rows. The guard does not use the index."""
    development: set
    splitter: Splitter

    @property
    def is_refused(self):
        return self.sealed.spent_by is not None


def seal_frame(frame, target="churned", test_data=None, validation_data=None, ledger=None, studies=None, **settings):
    """Seal `frame`. The study directory is temporary, unless its parent directory `studies` is provided."""
    provided = {Origin.MAIN: frame, Origin.VALIDATION_DATA: validation_data, Origin.TEST_DATA: test_data}
    sources = {origin: source for origin, source in provided.items() if source is not None}
    table, checked = load_table(sources, Settings(target=target, **settings))
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(studies or temp_directory) / uuid.uuid4().hex
        with seal_table(table, checked, Ledger(ledger), directory) as sealed:
            pass
        sealed_table = SealedTable.open(directory)
    index = np.concatenate([source.index for source in sources.values()])
    test, development = set(index[is_sealed(sealed_table.partitions)]), set(index[sealed.development.positions])
    return SealOutcome(
        sealed,
        sealed_table,
        test,
        development,
        Splitter(table, checked),
    )


def spend_test(outcome, study="earlier"):
    """Claim the split, as `test` does before scoring."""
    ledger, name = Ledger(), outcome.sealed.split_name
    claim_fields = {
        "model_digest": "",
        "study": study,
        "study_id": "",
        "trial": 0,
        "user": "",
        "time": datetime.now(UTC),
    }
    digest = ledger.read_split(name).header.table_digest
    ledger.write_claim(Claim(id=uuid.uuid4().hex, ledger=ledger.id, split=name, table_digest=digest, **claim_fields))
    return outcome


def make_more_rows(frame, extra):
    """Return `frame` with `extra` appended under new index labels."""
    return pd.concat([frame, extra.set_axis(range(frame.index.max() + 1, frame.index.max() + 1 + len(extra)))])


def make_snapshots(months, n=200, stickiness=0.5):
    """Return one frame per month for the same customers. `stickiness` is the constant fraction of risk variance."""
    random = np.random.default_rng(0)
    fixed = make_customer_frame(n)[["age", "income", "plan"]].assign(
        customer=[f"C{7919 * index:07d}" for index in range(n)]
    )
    persistent_risk = random.normal(size=n)
    frames = []
    for month in range(months):
        risk = np.sqrt(stickiness) * persistent_risk + np.sqrt(1 - stickiness) * random.normal(size=n)
        frame = fixed.assign(
            month=pd.Timestamp("2025-01-01") + pd.DateOffset(months=month),
            usage=(risk + random.normal(size=n)).round(3),
            spend=random.lognormal(4, 1, n).round(2),
            churned=risk > 0.7,
        )
        frames.append(frame.set_axis(range(month * n, (month + 1) * n)))
    return frames


def make_category_frame(n, levels, columns, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(levels, size=(n, columns))).add_prefix("q")
    churned = random.random(n) < 0.1 + 0.5 * (frame.q0 == 0)
    return frame.map("level {}".format).assign(churned=churned)
