import inspect
import re
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import sealtune
from sealtune import InputError
from sealtune.settings import Settings, read_config, validate_settings
from sealtune.storage.workspace import to_directory_name
from sealtune.tracking.store import redact_secrets
from sealtune.tuning.default_spaces import build_search_space


def build_space(**settings):
    return build_search_space(validate_settings(Settings, {"target": "y"} | settings), training_row_count=800)


def get_setting_names(function):
    return set(inspect.signature(function).parameters) - {
        "data",
        "test_data",
        "validation_data",
        "eval_dataset",
        "config",
        "quiet",
    }


def test_tune_keywords_equal_the_settings_fields():
    assert get_setting_names(sealtune.tune) == set(Settings.model_fields)


def test_seal_keywords_are_the_column_split_and_test_settings():
    columns = {"target", "positive", "drop", "keep", "category", "number", "encoding", "decimal", "date_order", "id"}
    split = {"name", "group", "time", "gap", "stratify", "random_split", "fresh_test", "resplit", "folds", "seed"}
    assert get_setting_names(sealtune.seal) == columns | split | {"slices", "metrics", "collate_fn", "loader_workers"}


@pytest.mark.parametrize(
    "name",
    [
        "tune",
        "seal",
        "predict",
        "Study",
        "Study.report",
        "Study.select",
        "Study.promote",
        "Study.predict",
        "Split.test",
        "SealtuneClassifier",
        "SealtuneClassifier.fit",
    ],
)
def test_docstring_documents_every_parameter(name):
    function = attrgetter(name)(sealtune)
    arguments_section = inspect.getdoc(function).partition("Args:\n")[2].partition("\n\n")[0]
    documented = re.findall(r"^    (\w+): \S", arguments_section, re.MULTILINE)
    assert documented == [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]


@pytest.mark.parametrize("name", ["tune", "seal"])
def test_misspelled_keyword_raises_with_a_suggestion(name):
    with pytest.raises(InputError, match=rf"`{name}` has no setting 'grup'\. Did you mean 'group'\?"):
        getattr(sealtune, name)("rows.csv", target="y", grup="shop")


def test_public_names_resolve():
    names = [name for name in sealtune.__all__ if not name.isupper()]
    assert [getattr(sealtune, name).__name__ for name in names] == names
    assert re.fullmatch(r"\d+\.\d+\.\d+", sealtune.__version__)


def test_one_error_lists_all_invalid_settings():
    with pytest.raises(InputError) as raised:
        validate_settings(Settings, {"target": "y", "trails": 5, "timeout": "soon", "space": {"dropout": [0.4, 0.1]}})
    for part in (
        "Did you mean 'trials'",
        "timeout: requires a number",
        "space.dropout: requires low <= high, got low=0.4, high=0.1",
    ):
        assert part in str(raised.value)


def test_config_file_overrides_the_search_space():
    Path("study.toml").write_text(
        'target = "y"\ntimeout = "10m"\nbatch-size = 64\n'
        '[space]\ndropout = 0.3\nnorm = "layer"\nclass_weight = [2, 8]\n'
    )
    settings = validate_settings(Settings, read_config(Path("study.toml")))
    assert (settings.timeout, settings.batch_size) == (600, 64)
    expected = {"dropout": 0.3, "norm": "layer", "class_weight": 2}
    assert build_space(space=settings.space).defaults.items() >= expected.items()


def test_regularizers_come_first_and_small_batches_exclude_batch_norm():
    distributions = build_space(batch_size=15).distributions
    assert list(distributions)[:4] == ["dropout", "weight_decay", "norm", "patience"]
    assert distributions["norm"].choices == ("layer", "none")


@pytest.mark.parametrize(
    ("forms", "expected"),
    [
        ([IntDistribution(4, 64), [4, 64], (np.int64(4), 64), {"low": 4, "high": 64}], IntDistribution(4, 64)),
        ([FloatDistribution(1, 8, log=True), {"low": 1.0, "high": 8, "log": True}], FloatDistribution(1, 8, log=True)),
        (
            [CategoricalDistribution([1, None, "a"]), [1, None, "a"], {"choices": [1, None, "a"]}],
            CategoricalDistribution([1, None, "a"]),
        ),
    ],
)
def test_equivalent_dimension_forms_survive_serialization(forms, expected):
    for form in forms:
        settings = validate_settings(Settings, {"target": "y", "fit": "module:fit", "space": {"custom": form}})
        assert Settings.model_validate_json(settings.model_dump_json()) == settings
        assert build_search_space(settings, training_row_count=800).distributions["custom"] == expected


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"droput": 0.1}, "`space.droput` is not a hyperparameter of this model. Did you mean 'dropout'"),
        ({"dropout": [0.5, 1.5]}, "`space.dropout` must lie within .*, got 1.5"),
        ({"patience": 2.5}, "`space.patience` must lie within .*, got 2.5"),
        ({"weight_decay": 0}, "`space.weight_decay` must lie within .*, got 0"),
        ({"norm": "group"}, "`space.norm` must lie within .*, got 'group'"),
        ({"decay_form": ["l2", "decoupled"]}, "either 'l2' or 'decoupled'"),
        ({"dropout": {"low": 0, "high": 0.5, "log": True}}, "`space.dropout` is invalid: .*log=True"),
    ],
)
def test_invalid_dimension_raises(space, message):
    with pytest.raises(InputError, match=message):
        build_space(space=space)


def test_directory_names_are_safe_and_unique():
    names = ["../../etc", "/tmp/x", "..", "a/b", "a\\b", "Shop", "shop", "x" * 200, "données"]
    assert all(
        Path(to_directory_name(name)).name == to_directory_name(name) and "." not in to_directory_name(name)
        for name in names
    )
    assert len({to_directory_name(name).lower() for name in names}) == len(names)


@pytest.mark.parametrize(
    "uri", ["http://ann:s3cret@host:80/x", "postgresql://ann:p@s3cret@db/x", "x://db?password=s3cret"]
)
def test_passwords_are_redacted(uri):
    assert "s3cret" not in redact_secrets(f"cannot reach {uri} today")
