"""The examples of a user's own recipe run from `tune` to a prediction from the registry."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPOSITORY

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
