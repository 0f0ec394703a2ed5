"""Tests that messages name keywords in Python and flags on the command line."""

import json
from pathlib import Path

import pytest
import typer

import sealtune
from sealtune.cli.app import app
from sealtune.review import messages
from sealtune.settings import Settings
from support import run_cli


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Set `group`, or `random_split=True`.", "Set --group, or --random-split."),
        ("`prune=False`", "--no-prune"),
        ("`trials=40` `min_recall=0.95`", "--trials 40 --min-recall 0.95"),
        ("`group='id'`", "--group id"),
        ('`group="customer id"`', "--group 'customer id'"),
        ("`slices` `slice_by` `metrics`", "--slice --slice --metric"),
    ],
)
def test_keywords_are_replaced_by_flags(text, expected):
    assert messages.replace_keywords(text) == expected


@pytest.mark.parametrize("text", ["`space`", "`select`", "group='id'", "`sealtune select s --trial 1`"])
def test_other_text_is_unchanged(text):
    assert messages.replace_keywords(text) == text


def test_every_flag_exists_on_a_command():
    parameters = [
        parameter for command in typer.main.get_command(app).commands.values() for parameter in command.params
    ]
    existing = {flag for parameter in parameters for flag in [*parameter.opts, *parameter.secondary_opts]}
    # A message has reason to suggest False only for a setting that is True by default.
    negations = [
        f"`{name}=False`"
        for name in messages.build_flag_names()
        if getattr(Settings.model_fields.get(name), "default", None) is True
    ]
    assert negations
    assert {*messages.build_flag_names().values(), *map(messages.replace_keywords, negations)} <= existing


def test_error_names_the_keyword_in_python_and_the_flag_in_the_cli(study):
    with pytest.raises(sealtune.InputError, match="`slice_by`") as raised:
        study.report(slice_by="absent")
    result = run_cli("report", "churn", "--slice", "absent", "--json", expect=2)
    assert result.json["error"] == str(raised.value).replace("`slice_by`", "--slice")
    assert "--slice" in result.stderr


def test_json_warnings_name_flags(study):
    path = Path(".sealtune/studies/churn/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warnings": ["Set `fresh_test=True`."]}))
    assert sealtune.Study("churn").summary()["warnings"] == ["Set `fresh_test=True`."]
    assert run_cli("status", "churn", "--json").json["warnings"] == ["Set --fresh-test."]
