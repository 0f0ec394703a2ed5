"""A user's recipe together with function spaces, grids, refits and later commands."""

import warnings
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import sealtune
from network_support import Case, make_rows
from sealtune_objectives.module import recipe
from sealtune_objectives.problem import LearnerError

SETTINGS = {"trials": 2, "folds": 1, "max_epochs": 1, "workers": 0, "random_split": True}


def build_network(input_shape, n_outputs, dropout, norm, width=4):
    return nn.Sequential(nn.Linear(input_shape[0], width), nn.Dropout(dropout), nn.Linear(width, n_outputs))


def list_ignored_names(capsys):
    return sorted(line.split("`")[1] for line in capsys.readouterr().err.splitlines() if "has no effect" in line)


@pytest.mark.system
def test_hyperparameter_that_applies_with_one_choice_is_not_reported_as_ignored():
    def make_optimizer(module, params):
        if params["algorithm"] == "adam":
            return torch.optim.Adam(module.parameters(), weight_decay=params["weight_decay"])
        return torch.optim.SGD(module.parameters(), momentum=params["momentum"])

    space = {"algorithm": ["adam", "sgd"], "momentum": (0.5, 0.9), "unused": (1, 2)}
    assert Case(build_network, optimizer=make_optimizer, space=space).run_preflight_check().ignored_names == ("unused",)


def test_loss_that_broadcasts_one_logit_gets_two_outputs():
    def compute_loss(outputs, labels):
        return -(outputs.log_softmax(1) * nn.functional.one_hot(labels, 2)).sum(1).mean()

    assert recipe.count_binary_outputs(compute_loss) == 2


def test_loss_that_pairs_each_row_with_every_label_is_refused():
    case = Case(build_network, loss=lambda outputs, labels: (outputs.sigmoid() - labels).square().mean())
    with pytest.raises(LearnerError, match=r"not lower for correct logits.*shape \(4, 1\)"):
        case.run_preflight_check()


def test_class_weight_of_a_function_space_is_refused_with_a_custom_loss():
    def suggest_params(trial):
        return {"class_weight": trial.suggest_float("class_weight", 1, 5)}

    with pytest.raises(sealtune.InputError, match="applies only to the default loss"):
        sealtune.tune(make_rows(), network=build_network, loss=nn.CrossEntropyLoss(), space=suggest_params, **SETTINGS)


def test_estimator_takes_a_function_space():
    def suggest_params(trial):
        return {"dropout": trial.suggest_float("rate", 0, 0.2)}

    estimator = sealtune.SealtuneClassifier(2, space=suggest_params, folds=1, max_epochs=1, workers=0)
    assert list(estimator.fit(*make_rows()).best_params_) == ["rate"]


@pytest.mark.system
def test_study_of_lambdas_is_selected_and_tested_without_them(databases, capsys):
    def suggest_params(trial):
        return {"width": trial.suggest_int("width", 2, 9), "depht": trial.suggest_int("depht", 1, 3)}

    inputs, labels = make_rows()
    settings = SETTINGS | {
        "network": build_network,
        "loss": nn.CrossEntropyLoss(label_smoothing=0.01),
        "optimizer": lambda module, _: torch.optim.Adam(module.parameters()),
        "space": suggest_params,
    }
    data = inputs, 1 - labels
    sealtune.tune(data, **settings)
    assert list_ignored_names(capsys) == ["depht"]
    with pytest.raises(sealtune.InputError, match="your code changed in 'loss'"):
        sealtune.tune(data, **settings | {"trials": 3, "loss": nn.CrossEntropyLoss(label_smoothing=0.05)})

    reopened = sealtune.Study("study")
    assert len(reopened.select(ensemble=True)["members"]) == 2
    assert [module[-1].out_features for module in reopened.load_models()] == [2, 2]

    reopened.select()
    sealtune.tune(data, refit=True, **settings)
    with pytest.raises(sealtune.InputError, match="A refit needs the functions"):
        sealtune.Study("study").select(ensemble=True)

    checkpoint = reopened.store.path / "checkpoints" / "2-0123abcd" / "fold-0"
    checkpoint.mkdir(parents=True)
    assert sealtune.Study("study").test().rows > 0
    assert not checkpoint.parents[1].exists()
    config = next(path for path in Path().rglob("settings.toml") if "CrossEntropyLoss" in path.read_text())
    with pytest.raises(sealtune.InputError, match="CrossEntropyLoss instance' cannot be loaded"):
        sealtune.tune(data, config=config, name="copy", space={}, optimizer=settings["optimizer"])


@pytest.mark.system
def test_grid_sampler_has_no_default_trial_and_covers_its_grid(databases, capsys):
    sampler = optuna.samplers.GridSampler({"dropout": [0.0, 0.2]})
    study = sealtune.tune(make_rows(), network=build_network, sampler=sampler, **SETTINGS)
    assert list_ignored_names(capsys) == []
    summary = study.summary()
    assert (summary["beats_default"], summary["more_trials_may_help"]) == (None, False)
    with study._open_runs() as runs:
        client = runs.tracking.client
        names = {run.info.run_name for run in client.search_runs([runs.parent.info.experiment_id])}
    assert {name.removeprefix("★ ") for name in names} == {"study", "trial 0", "trial 1"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        study.load_models()
