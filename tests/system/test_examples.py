"""The examples of a user's own recipe run from `tune` to a prediction from the registry."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import REPOSITORY, make_customer_frame

pytestmark = pytest.mark.system


def run_example(name, *arguments):
    """Return the test F1 that the example prints, its predicted labels, and all its output."""
    output = subprocess.check_output([sys.executable, REPOSITORY / "examples" / name, *arguments], text=True)
    result, _, *predictions = map(str.split, output.splitlines()[:4])
    return float(result[2]), [int(cells[1]) for cells in predictions], output


def test_image_backbone_finds_eights_and_is_returned_as_its_own_class():
    f1, labels, output = run_example("image_backbone.py")
    assert f1 > 0.6
    assert labels == [0, 1]
    assert "__main__.Classifier" in output


def test_image_encoder_finds_eights():
    f1, labels, _ = run_example("image_encoder.py")
    assert f1 > 0.8
    assert labels == [0, 1]


def test_text_encoder_predicts_a_sentence_that_is_longer_than_any_in_training():
    opinions = {"hate": -3, "love": 3, "like": 2, "ordered": 0, "enjoy": 2}
    subjects = ["service", "new phone", "food here", "film that we saw", "weather", "plan for the weekend"]
    parts = itertools.product(opinions, subjects, ["I", "Well, we", "They really", "My friends"], range(4))
    lines = [
        f"{index}\t{opinions[verb]}\t{speaker} {verb} this {subject}{'!' * count}"
        for index, (verb, subject, speaker, count) in enumerate(parts)
    ]
    Path("ratings.txt").write_text("\n".join(lines))
    f1, labels, _ = run_example("text_encoder.py", "ratings.txt")
    assert f1 > 0.8
    assert labels == [1, 0]


def test_lightning_module_classifies_digits():
    output = subprocess.check_output([sys.executable, REPOSITORY / "examples" / "lightning_module.py"], text=True)
    assert float(re.search(r"^Test \D*F1 ([\d.]+)", output, re.MULTILINE)[1]) > 0.9
    assert re.findall(r"^\d +(\d)$", output, re.MULTILINE) == ["0", "1", "2"]


def test_monthly_script_promotes_rolls_back_and_can_be_repeated():
    table = make_customer_frame(3000).assign(day=pd.date_range("2024-01-01", "2024-12-31", periods=3000))
    table.to_parquet("rows.parquet")

    def run_script(*arguments):
        script = [sys.executable, REPOSITORY / "examples" / "monthly.py", "rows.parquet", "churned", "day"]
        return subprocess.check_output([*script, *arguments, "--trials", "1"], text=True)

    assert re.findall(r"version (\d) is", run_script("2024-09-01", "2024-11-01", "2024-11-01")) == ["1", "2", "2"]
    assert "rolled back to version 2" in run_script("2025-01-01", "--max-changed-fraction", "0")
