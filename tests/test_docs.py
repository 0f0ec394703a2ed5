"""The docs' commands and code run, and their references are complete."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import build_api
import sealtune
from sealtune.cli.app import app
from sealtune.settings import Settings, read_config, validate_settings
from support import REPOSITORY, make_customer_frame

HYPERPARAMETER_NAMES = (
    "dropout",
    "weight_decay",
    "decay_form",
    "norm",
    "patience",
    "learning_rate",
    "class_weight",
    "embedding_rate",
    "sparsity",
    "gate_penalty",
)
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]


def extract_code_blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.system
@pytest.mark.parametrize(
    ("page", "language"),
    [
        (page, language)
        for page in sorted(PAGES)
        for language in ("sh", "python")
        if extract_code_blocks(page, language)
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_code_blocks_run(page, language, request):
    if page.name == "models.md":
        request.getfixturevalue("study").promote()
    for name, seed in (
        ("customers.csv", 0),
        ("more_customers.csv", 1),
        ("new_rows.csv", 2),
        ("other_customers.csv", 3),
    ):
        make_customer_frame(seed=seed).to_csv(name, index=False)
    command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    completed = subprocess.run(
        [*command, extract_code_blocks(page, language)], env=os.environ | path, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout
    assert "no better than" not in completed.stderr


def test_reference_lists_every_setting_and_command():
    settings, commands = (REPOSITORY / "docs" / "settings.md"), typer.main.get_command(app).commands
    assert not [
        name for name in (*Settings.model_fields, *HYPERPARAMETER_NAMES) if f"`{name}`" not in settings.read_text()
    ]
    assert not [name for name in commands if f"| `{name} " not in (REPOSITORY / "docs" / "cli.md").read_text()]
    assert set(Settings.model_fields) - {parameter.name for parameter in commands["tune"].params} == {
        "space",
        "enqueue",
        "standardise",
        "loader_workers",
    }
    Path("study.toml").write_text(extract_code_blocks(settings, "toml"))
    assert validate_settings(Settings, read_config(Path("study.toml"))).timeout == 600


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_api_reference_is_current():
    assert build_api.PAGE_PATH.read_text() == build_api.build_page(), "run `make docs`"


@pytest.mark.parametrize("name", [name for name in sealtune.__all__ if not name.isupper()])
def test_public_parameters_and_fields_are_documented(name):
    def list_documented_names(value, title):
        entries = build_api.parse_docstring(inspect.cleandoc(value.__doc__))[1].get(title, [])
        return [entry.partition(":")[0].lstrip("*") for entry in entries]

    value = getattr(sealtune, name)
    members = [member for _, member in build_api.iter_members(value)] if inspect.isclass(value) else []
    callables = [member for member in (value, *members) if inspect.isfunction(member) and member.__doc__]
    if name in ("Study", "Split", "SealtuneClassifier"):
        assert not [member for member in members if not member.__doc__]
    if name in ("Study", "SealtuneClassifier"):
        callables.append(value)
    for function in callables:
        expected = [parameter.name for parameter in build_api.list_parameters(function)]
        assert list_documented_names(function, "Args") == expected, function
    assert value.__doc__
    if fields := getattr(value, "model_fields", None) or getattr(value, "__dataclass_fields__", None):
        assert list_documented_names(value, "Attributes") == list(fields)
