"""Workspaces and ledgers that released versions wrote must open with their results and digests."""

import importlib
import json
import shutil
import sys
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


@pytest.fixture
def stored_recipe(tmp_path, workspace, monkeypatch):
    """Extract the studies of `user_recipe.py`. Return their results, and the archive's copy of that module."""
    expected = extract_fixture(FIXTURES / "recipes-3.tar.xz", tmp_path)
    monkeypatch.syspath_prepend(workspace)
    yield expected, importlib.import_module("user_recipe")
    del sys.modules["user_recipe"]


def test_stored_models_of_user_code_keep_their_predictions_and_their_digest(stored_recipe):
    expected, recipe = stored_recipe
    for name, (data, _) in recipe.FINISHED_STUDIES.items():
        for model in (name, f"models:/{name}@champion"):
            actual = sealtune.predict(model, recipe.get_inputs(data))["probability_1"].tolist()
            assert actual == pytest.approx(expected[name], abs=1e-5), model
            assert len(sealtune.load_models(model)) == (1 if name == "refit" else 2)
        study = sealtune.Study(name)
        assert not study.summary()["changed_since_test"], name
        assert study.promote().version == 1, name


def test_stored_study_keeps_its_positive_class(stored_recipe):
    data, settings = stored_recipe[1].FINISHED_STUDIES["majority_of_ones"]
    assert sealtune.tune(data, name="majority_of_ones", **settings).summary()["classes"] == ["1", "0"]


def test_study_that_was_interrupted_within_a_fold_resumes(stored_recipe):
    expected, recipe = stored_recipe
    data, settings = recipe.INTERRUPTED_STUDY
    study = sealtune.tune(data, name="interrupted", **settings)
    assert study.trials["val_f1"].tolist() == pytest.approx(expected["interrupted"], abs=1e-6)
    assert_stores_agree("interrupted", 3)
