"""Workspaces and ledgers that released versions wrote must open with their results and digests."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sealtune
from guard_support import seal_frame
from support import QUICK, assert_stores_agree

FIXTURES = Path(__file__).parent / "fixtures"


def extract_fixture(path, directory):
    """Return the results that the release recorded."""
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-*.tar.gz")), ids=lambda path: path.name)
def test_a_stored_workspace_and_ledger_open_completely(path, tmp_path):
    expected, study = extract_fixture(path, tmp_path), sealtune.Study("churn")
    assert study.val_f1 == expected["val_f1"]
    for model in ("churn", "models:/churn@champion"):
        actual = sealtune.predict(model, "churn.csv").probability_yes[:20].tolist()
        assert actual == pytest.approx(expected["probabilities"], abs=1e-5)
    assert study.promote().version == 1
    if path.name == "format-1.tar.gz":
        with pytest.raises(sealtune.InputError, match="cannot be compared"):
            sealtune.tune("churn.csv", name="open", **QUICK | {"trials": 2})
    else:
        sealtune.tune("churn.csv", name="open", **QUICK | {"trials": 2})
        assert_stores_agree("open", 2)
        for trial_number in (1, 0):  # the study now has trial files of two formats
            sealtune.Study("open").select(trial_number)
        assert len(sealtune.Study("open").select(ensemble=True)["members"]) == 2
    assert sealtune.Study("open").promote().version == 1

    changed = pd.read_csv("churn.csv").drop(columns="age")[::-1]
    assert seal_frame(changed).sealed.spent_by.result.f1 == expected["test_f1"]
    shutil.rmtree(tmp_path / "ledger")
    with pytest.raises(sealtune.RefusedError) as refusal:
        sealtune.Study("open").test()
    assert refusal.value.earlier.result.f1 == expected["test_f1"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("learners-*.tar.xz")), ids=lambda path: path.name)
def test_every_kind_of_stored_model_keeps_its_predictions_and_its_digest(path, tmp_path):
    for name, expected in extract_fixture(path, tmp_path).items():
        inputs = expected["inputs"]
        inputs = pd.DataFrame(inputs) if isinstance(inputs, dict) else np.array(inputs)
        for model in (name, f"models:/{name}@champion"):
            actual = sealtune.predict(model, inputs).iloc[:, 2].tolist()
            assert actual == pytest.approx(expected["probabilities"], abs=1e-5), model
        study = sealtune.Study(name)
        assert study.summary()["rule"] == {"threshold": 0.3}
        assert not study.summary()["changed_since_test"], name  # the claim holds the digest
        promotion = study.promote()
        assert (promotion.version, promotion.tested) == (1, True), name
