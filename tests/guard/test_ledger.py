"""The ledger's index, and recovery from corrupt files."""

import shutil

import pytest

from guard_support import seal_frame, spend_test
from sealtune import RefusedError
from sealtune.data.table import Origin, load_table
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import find_candidate_records, read_index
from sealtune.guard.ledger import Ledger
from sealtune.guard.sealing import preview_split
from sealtune.settings import Settings
from support import make_customer_frame

TABLE = make_customer_frame()
CORRUPTIONS = {"emptied": lambda data: b"", "one byte changed": lambda data: data[:-9] + b"~" + data[-8:]}


def corrupt_file(pattern, corruption):
    (path,) = Ledger().directory.glob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))


def test_index_rules_out_other_tables_from_the_same_source(tmp_path):
    names = [seal_frame(make_customer_frame(900 + 20 * seed, seed)).sealed.split_name for seed in range(10)]
    splitter = seal_frame(
        make_customer_frame(960, seed=3).sample(200, random_state=0), ledger=tmp_path / "other"
    ).splitter
    assert find_candidate_records(read_index(Ledger()), TableFingerprint(splitter)) == {names[3]}


def test_record_is_reused_only_for_an_equal_split():
    names = [seal_frame(table).sealed.split_name for table in (TABLE, TABLE, TABLE[:900], TABLE)]
    assert names[0] == names[1] < names[2] < names[3]
    assert len(Ledger().list_split_names()) == 3


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["splits/*", "ranks/*", "claims/*"])
def test_corrupt_file_without_a_copy_blocks_only_its_table(pattern, corruption):
    spend_test(seal_frame(TABLE))
    corrupt_file(pattern, corruption)
    with pytest.raises(RefusedError, match="ledger cannot be read"):
        seal_frame(TABLE.drop(columns="age"))
    assert not seal_frame(make_customer_frame(seed=1)).is_refused


@pytest.mark.system
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["splits/*", "ranks/*", "index/*", "id"])
def test_corrupt_file_is_restored(pattern, corruption, tmp_path):
    spend_test(seal_frame(TABLE, studies=tmp_path / "studies"))
    corrupt_file(pattern, corruption)
    assert seal_frame(TABLE).is_refused
    shutil.rmtree(tmp_path / "studies")
    assert seal_frame(TABLE).is_refused


def test_a_lost_record_of_a_test_still_blocks_its_table():
    Ledger().get_split_path(spend_test(seal_frame(TABLE)).sealed.split_name).unlink()
    with pytest.raises(RefusedError, match="ledger cannot be read"):
        seal_frame(TABLE)
    assert not seal_frame(make_customer_frame(seed=1)).is_refused


def test_dry_run_previews_the_split_and_writes_nothing():
    def run_preview():
        table = TABLE.assign(row=range(1000))
        return preview_split(*load_table({Origin.MAIN: table}, Settings(target="churned", drop="age")), Ledger())

    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in Ledger().directory.rglob("*")}

    preview = run_preview()
    assert not Ledger().directory.exists()
    assert len(preview.columns) == 9
    assert preview.columns.items() >= {"churned": "target", "plan": "category", "age": "not a feature (`drop`)"}.items()
    assert "not a feature (row counter)" in repr(preview)
    outcome = spend_test(seal_frame(TABLE, drop="age"))
    assert list(preview.as_dict()["classes"]["test"].values()) == outcome.sealed.test_counts
    shutil.rmtree(Ledger().directory / "index")
    before = get_mtimes()
    assert preview.test_available
    assert not run_preview().test_available
    assert get_mtimes() == before
