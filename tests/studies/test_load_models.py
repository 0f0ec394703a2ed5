"""`load_models` returns the user's own objects, which compute what the shipped model computes."""

import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import sealtune
from sealtune_objectives.serialization.pickled_models import dump_model, load_model
from support import make_customer_frame

SETTINGS = {"trials": 1, "folds": 2, "workers": 0, "quiet": True}


class TiedNetwork(nn.Module):
    def __init__(self, input_shape, n_outputs, dropout, norm):
        super().__init__()
        self.stem = nn.LazyLinear(8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(dropout)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, n_outputs))
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, rows):
        return self.head(self.dropout(self.second(self.first(self.stem(rows) * self.scale).relu())))


def compute_mean_probability(modules, member_inputs):
    with torch.no_grad():
        logits = [module(torch.tensor(inputs)) for module, inputs in zip(modules, member_inputs, strict=True)]
    return torch.stack(logits).mean(0).sigmoid()[:, 0].numpy()


@pytest.mark.system
def test_modules_of_a_network_study_reproduce_its_predictions_and_can_be_trained(databases):
    frame = make_customer_frame(400)
    study = sealtune.tune(
        frame, target="churned", network=TiedNetwork, space={"norm": "none"}, max_epochs=2, baselines=False, **SETTINGS
    )
    modules = study.load_models()
    assert [(type(module), module.training) for module in modules] == [(TiedNetwork, False)] * 2
    frame.rename(columns=str.upper).to_csv("rows.csv", sep=";", index=False)
    member_inputs = study.preprocess("rows.csv")
    expected = study.predict(frame).probability_yes
    np.testing.assert_allclose(compute_mean_probability(modules, member_inputs), expected, atol=1e-5)
    module = modules[0]
    assert module.first.weight is module.second.weight
    module.train()(torch.tensor(member_inputs[0])).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def fit_module(params, train, validation):
    module = TiedNetwork(None, 1, 0.1, "none")
    module(torch.tensor(train.matrix))
    return module


@pytest.mark.system
@pytest.mark.parametrize(
    ("fit", "expected_type", "options"),
    [
        (lambda _, train, __: LogisticRegression().fit(train.matrix, train.labels), LogisticRegression, {}),
        (
            lambda _, train, __: lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(train.inputs, train.labels),
            lightgbm.LGBMClassifier,
            {},
        ),
        (fit_module, TiedNetwork, {}),
        (fit_module, TiedNetwork, {"pickle": True}),
    ],
    ids=["skops", "lightgbm", "module", "pickle"],
)
def test_fit_study_returns_what_fit_returned(fit, expected_type, options, databases):
    frame = make_customer_frame(400)[["usage", "calls", "age", "churned"]]
    study = sealtune.tune(frame, target="churned", fit=fit, baselines=False, **SETTINGS | options | {"folds": 1})
    (model,), (inputs,) = study.load_models(), study.preprocess(frame)
    assert type(model) is expected_type
    is_module = isinstance(model, nn.Module)
    actual = compute_mean_probability([model], [inputs]) if is_module else model.predict_proba(inputs)[:, 1]
    np.testing.assert_allclose(actual, study.predict(frame).probability_yes, atol=1e-5)


TRAINING_SCRIPT = """
import numpy as np, sealtune
from torch import nn

class Network(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.tanh())

inputs = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")
study = sealtune.tune(
    (inputs, inputs[:, 0] > 0.7), network=lambda shape, n_outputs, *_: Network(shape[0], n_outputs), name="own",
    space={"norm": "none", "learning_rate": 0.3}, trials=1, folds=2, max_epochs=10, workers=0,
)
study.promote()
np.savez("expected", inputs, study.predict(inputs).iloc[:, -1])
study.delete()
"""


@pytest.mark.system
def test_registered_modules_load_without_their_script_and_changed_pickles_are_refused(databases):
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT], check=True)
    inputs, expected = np.load("expected.npz").values()
    modules = sealtune.load_models("models:/own@champion")
    assert [type(module).__name__ for module in modules] == ["Network"] * 2
    np.testing.assert_allclose(compute_mean_probability(modules, [inputs] * 2), expected, atol=1e-5)
    (path,) = Path().rglob("*.pkl")
    assert "models" not in path.parts
    path.write_bytes(path.read_bytes() + b".")
    with pytest.raises(sealtune.SealtuneError, match="changed after the upload"):
        sealtune.load_models("models:/own@champion")


def test_pickle_omits_a_table_that_the_class_refers_to():
    rows = np.arange(1000.0) + 0.123

    class Holder:
        def get_rows(self):
            return rows

    content = dump_model(Holder(), {})
    assert rows[:4].tobytes() not in content
    with pytest.raises(ImportError, match="Holder cannot be imported"):
        load_model(content, {})


def test_built_in_network_is_refused(study):
    with pytest.raises(sealtune.InputError, match="models of `network` or `fit`"):
        study.load_models()
