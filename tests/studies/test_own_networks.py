import io
import logging
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

import sealtune
import sequence_networks
from network_support import Case, make_rows
from sealtune_objectives.inference.members import load_member
from sealtune_objectives.inference.program import load_program
from sealtune_objectives.learner import TrialModels, run_in_process
from sealtune_objectives.problem import LearnerError
from support import assert_stores_agree, find_runs, make_customer_frame, run_cli

pytestmark = pytest.mark.usefixtures("databases")


def make_windows(n, seed):
    """Return windows of which 30% are positive, with a pulse at a random offset in channel 0."""
    rng = np.random.default_rng(seed)
    inputs, labels = rng.normal(size=(n, 12, 2)).astype(np.float32), rng.random(n) < 0.3
    for row in np.flatnonzero(labels):
        inputs[row, (start := rng.integers(10)) : start + 3, 0] += 3
    return inputs, labels


@pytest.mark.system
@pytest.mark.parametrize("name", ["Cnn", "Lstm"])
def test_sequence_network_is_tuned_tested_and_promoted_without_pickle(name):
    data, (new, labels) = (*make_windows(600, 0), np.arange(600) // 10), make_windows(200, 1)
    settings = {"name": "s", "trials": 2, "folds": 2, "max_epochs": 12, "batch_size": 32, "device": "cpu", "workers": 1}
    study = sealtune.tune(data, network=getattr(sequence_networks, name), **settings)
    assert study.summary()["split"] == "group"
    assert study.test().f1 > 0.8
    study.promote()
    assert f1_score(labels, study.predict(new).prediction) > 0.8
    (program,) = Path("mlruns/s").glob("**/payload-0.bin")
    with zipfile.ZipFile(program) as archive:
        assert not [
            part for part in archive.namelist() if archive.read(part).startswith((b"\x80\x02", b"\x80\x04", b"PK"))
        ]
    if name == "Lstm":
        np.save("new.npy", new)
        code = """
import sys
sys.modules.update(dict.fromkeys(["sealtune", "sealtune_objectives", "sequence_networks"]))
import mlflow, numpy
model, rows = mlflow.pyfunc.load_model("models:/s@champion"), numpy.load("new.npy")
print(*(model.predict(rows[:n]).iloc[0, -1] for n in (1, 2, 200)))
"""
        standalone_probabilities = list(
            map(float, subprocess.check_output([sys.executable, "-c", code], text=True).split())
        )
        assert standalone_probabilities == pytest.approx([study.predict(new).iloc[0, -1]] * 3, rel=1e-4)


@pytest.mark.system
def test_cli_exception_fails_only_its_trial():
    Path("mine.py").write_text("""
import torch
class Net(torch.nn.Linear):
    def forward(self, rows):
        print("output from user code")
        assert self.training == torch.is_grad_enabled() or torch.compiler.is_exporting()
        return super().forward(rows)
def build(input_shape, n_outputs, dropout, norm):
    if 0.2 < dropout < 0.5:
        raise RuntimeError("too much dropout")
    return Net(input_shape[0], n_outputs)
""")
    make_customer_frame().to_csv("s.csv", index=False)
    flags = ("--target", "churned", "--trials", 6, "--folds", 1, "--max-epochs", 5, "--workers", 1, "--json")
    assert set(run_cli("tune", "s.csv", "--network", "mine:build", *flags).json["states"]) == {"complete", "failed"}
    assert_stores_agree("s", 6)
    assert {run.data.tags.get("sealtune.failure") for run in find_runs("s")} == {
        None,
        "RuntimeError: too much dropout",
    }
    Path("mine.py").unlink()
    assert sealtune.Study("s").test().rows == 200


class UnconditionalDropout(nn.Linear):
    def forward(self, rows):
        return super().forward(nn.functional.dropout(rows, 0.5))


class DataDependentBranch(nn.Linear):
    def forward(self, rows):
        return super().forward(rows if rows.sum() > 0 else -torch.abs(rows) * 0 + rows)


class RandomAttribute(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.offset = torch.tensor(random.random())

    def forward(self, rows):
        return super().forward(rows) + self.offset


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def build_linear_with(activation, output_count=1):
    return lambda *_: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, output_count), Lambda(activation))


@pytest.mark.system
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda shape: None, "raised TypeError"),
        (lambda *_: "a net", "returned str, expected an nn.Module"),
        (lambda *_: nn.Linear(3, 1), r"on a batch of shape \(16, 8\) raised RuntimeError"),
        (lambda *_: nn.Linear(8, 3), r"returned \(16, 3\), expected logits of shape \(16, 1\) or \(16, 2\)"),
        (lambda *_: UnconditionalDropout(8, 1), "random or depend on other rows"),
        (lambda *_: DataDependentBranch(8, 1), "torch.export"),
        (lambda *_: RandomAttribute(8, 1), "storing and loading .* changed its logits.*register_buffer"),
        (lambda *_: nn.Sequential(Lambda(torch.Tensor.long), nn.EmbeddingBag(5, 1, sparse=True)), "sparse gradients"),
        (build_linear_with(lambda rows: 1 / (1 + torch.exp(-rows))), r"always in \[0, 1\], expected logits"),
        (build_linear_with(lambda rows: rows.softmax(1), 2), r"always in \[0, 1\], expected logits"),
        (build_linear_with(nn.functional.logsigmoid), "never positive, expected logits"),
        (build_linear_with(lambda rows: {}["key"]), r"(?s)KeyError: 'key'\nTraceback.*test_own_networks.*in forward"),
    ],
)
def test_preflight_error_names_the_cause(build, message):
    with pytest.raises(LearnerError, match=message):
        Case(build).run_preflight_check()


def test_preflight_check_finds_a_single_nan_input():
    inputs, labels = make_rows()
    inputs[150, 3] = np.nan
    with pytest.raises(LearnerError, match=r"training loss of nan.*`standardise=True`"):
        Case(lambda *_: nn.Linear(8, 1), (inputs, labels)).run_preflight_check()


def test_preflight_check_leaves_global_state_unchanged():
    def get_global_state():
        is_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
        return random.getstate(), torch.get_rng_state().tolist(), logging.getLogger("torch").level, is_fast_path_enabled

    expected_state = get_global_state()
    Case(lambda *_: nn.Linear(8, 1), augment=lambda batch: batch + random.random()).run_preflight_check()
    assert get_global_state() == expected_state


class RandomBuffer(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.register_buffer("scale", (torch.rand(1) + 1).expand(8), persistent=False)

    def forward(self, rows):
        return super().forward(rows * self.scale)


class PaddedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 8), nn.Linear(64, 1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 1)

    def forward(self, tokens):
        is_padding = torch.arange(8) > 3 + tokens[:, -1:]
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=is_padding).flatten(1))


@pytest.mark.system
@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        pytest.param(lambda *_: nn.Linear(8, 2), "float64", id="two logits, float64 inputs"),
        pytest.param(build_linear_with(lambda rows: rows.log_softmax(1), 2), "uint8", id="log-softmax, uint8 inputs"),
        pytest.param(lambda *_: nn.Linear(8, 1).bfloat16(), "float32", id="bfloat16 weights"),
        pytest.param(lambda *_: RandomBuffer(), "float32", id="non-persistent buffer"),
        pytest.param(lambda *_: PaddedTransformer(), "int64", id="padding mask"),
    ],
)
def test_stored_network_reproduces_its_logits_and_its_graph_holds_no_weights(build, dtype):
    case = Case(build, make_rows(dtype))
    case.run_preflight_check()
    result = case.train_fold()
    inputs, labels = (array[case.validation] for array in case.data)
    assert f1_score(labels, result.logits.argmax(axis=1)) > 0.8
    trial = TrialModels("0", case.params, [result.model], result.logits)
    ((kind, stored),) = case.learner.export_models(trial, run_in_process)
    np.testing.assert_allclose(load_member(kind, stored)(inputs), result.logits, atol=1e-4)
    with zipfile.ZipFile(io.BytesIO(stored.payload)) as archive:
        tensor_sizes = [part.file_size for part in archive.infolist() if re.search(r"/(weight|tensor)_", part.filename)]
    assert set(tensor_sizes) == {0}
    with pytest.raises(ValueError, match="weights lack the tensor"):
        load_program(stored.payload, {})


def test_network_that_accepts_float64_inputs_receives_them_unchanged():
    inputs, labels = make_rows("float64")
    build = lambda *_: nn.Sequential(Lambda(lambda rows: (rows - 1e12).float()), nn.Linear(8, 1))  # noqa: E731
    case = Case(build, (inputs + 1e12, labels))
    assert f1_score(labels[case.validation], case.train_fold().logits.argmax(axis=1)) > 0.9


def test_lazy_layers_get_weight_decay():
    def train_weights(build):
        return Case(build, space={"weight_decay": 1.0}).train_fold().model.parameters.tensors["module.weight"]

    np.testing.assert_array_equal(train_weights(lambda *_: nn.LazyLinear(1)), train_weights(lambda *_: nn.Linear(8, 1)))


def test_frozen_layers_stay_in_eval_mode_and_a_trainable_pretrained_model_does_not():
    def assert_mode(layer, is_frozen):
        def check_mode(layer, inputs):
            assert layer.training == (torch.is_grad_enabled() and not is_frozen)

        layer.register_forward_pre_hook(check_mode)
        return layer

    def build(*_):
        frozen = nn.Sequential(nn.BatchNorm1d(8), assert_mode(nn.Dropout(), True)).requires_grad_(False).eval()
        pretrained = nn.Sequential(nn.Linear(8, 8), assert_mode(nn.Dropout(), False)).eval()
        return nn.Sequential(frozen, assert_mode(nn.BatchNorm1d(8), True).eval(), pretrained, nn.Linear(8, 1))

    weights = Case(build).train_fold().model.parameters.tensors
    assert not weights["module.0.0.running_mean"].any()
    assert not weights["module.1.running_mean"].any()


@pytest.mark.system
def test_network_that_loads_only_with_the_users_code_fails_before_the_study_starts():
    def build(*_):
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(rows: torch.Tensor) -> torch.Tensor:
            return rows * 2

        double.register_fake(torch.empty_like)
        return nn.Sequential(Lambda(double), nn.Linear(8, 1))

    with pytest.raises(sealtune.InputError, match=r"storing and loading .* without your code raised"):
        sealtune.tune(make_rows(), network=build, space={"norm": "none"}, workers=1)
    assert not sealtune.studies()


def test_invalid_build_function_fails_before_the_study_starts():
    with pytest.raises(sealtune.InputError, match=r"cannot be used.*returned NoneType"):
        sealtune.tune(make_windows(100, 0), network=lambda *_: None, workers=0)
    assert not sealtune.studies()


def make_mlp_builder(activation=nn.ReLU):
    def build(input_shape, n_outputs, dropout, norm):
        network = nn.Sequential(nn.Linear(input_shape[0], 16), activation(), nn.LazyLinear(n_outputs))
        network[0].weight = nn.Parameter(torch.randn(input_shape[0], 16).T / 3)  # column-major
        return network

    return build


SETTINGS = {"target": "churned", "name": "s", "folds": 1, "workers": 0, "baselines": False, "space": {"norm": "none"}}


@pytest.mark.system
def test_edited_network_is_rejected_and_column_major_weights_are_stored():
    study = sealtune.tune(make_customer_frame(), network=make_mlp_builder(), trials=2, **SETTINGS)
    with pytest.raises(sealtune.InputError, match="your code changed in 'network > activation'"):
        sealtune.tune(make_customer_frame(), network=make_mlp_builder(nn.Tanh), trials=2, **SETTINGS)
    edited = sealtune.Study("s")
    edited.store.functions.register(make_mlp_builder(nn.Tanh))
    with pytest.raises(sealtune.InputError, match="If the network was edited, undo that"):
        edited.select(trial=1 - study.summary()["trial"])
    assert study.test().f1 > 0.55


def test_every_norm_is_checked_for_export():
    def build(input_shape, n_outputs, dropout, norm):
        return (DataDependentBranch if norm == "layer" else nn.Linear)(8, 1)

    with pytest.raises(LearnerError, match=re.escape("exporting the result of build((8,), 1, 0.5, 'layer')")):
        Case(build, space={"norm": ["batch", "layer"]}).run_preflight_check()


class StepCounter(nn.Linear):
    """Keeps training state in a plain attribute, which has no effect in the preflight check's one step."""

    steps = 0

    def forward(self, rows):
        self.steps += self.training
        return super().forward(rows) + self.steps // 5 / 10


def build_step_counter(input_shape, n_outputs, *_):
    return StepCounter(input_shape[0], n_outputs)


@pytest.mark.system
def test_model_that_does_not_reproduce_validation_is_neither_tested_nor_promoted():

    for step in (
        lambda: sealtune.tune(make_customer_frame(), network=build_step_counter, trials=1, **SETTINGS),
        lambda: sealtune.Study("s").test(),
        lambda: sealtune.Study("s").promote(),
    ):
        with pytest.raises(sealtune.SealtuneError, match="does not reproduce its validation predictions"):
            step()
    assert sealtune.Study("s").summary()["test_available"]
