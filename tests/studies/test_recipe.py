"""A user's loss, optimizer and scheduler in the training loop, and the checkpoints of that loop."""

import copy
import random
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import sealtune
from network_support import Case, make_rows
from sealtune_objectives.learner import Job
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.training import checkpoints


def build_network(input_shape, n_outputs, dropout, norm):
    normalization = nn.BatchNorm1d(16) if norm == "batch" else nn.Identity()
    return nn.Sequential(nn.Linear(8, 16), normalization, nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, n_outputs))


def make_sgd(module, params):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, weight_decay=params["weight_decay"])


def make_one_cycle(optimizer, total_steps):
    return lr_scheduler.OneCycleLR(optimizer, max_lr=0.2, total_steps=total_steps)


def test_recipe_gives_the_weights_of_a_hand_written_loop():
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]), label_smoothing=0.1)
    recipe = {"loss": loss, "optimizer": make_sgd, "scheduler": make_one_cycle, "grad_clip": 0.5}
    case = Case(build_network, space={"dropout": 0.0}, max_epochs=3, **recipe)
    result = case.train_fold()

    problem = case.learner.problem
    inputs, labels = torch.tensor(case.data[0][case.positions]), torch.tensor(problem.labels).long()
    fold = problem.folds[0]
    torch.manual_seed(5)
    module = build_network((8,), 2, 0.0, "none")
    optimizer = make_sgd(module, case.params)
    scheduler = make_one_cycle(optimizer, total_steps=3 * 5)
    states, validation_losses = [], []
    for epoch in range(3):
        for rows in np.resize(np.random.default_rng([5, epoch]).permutation(fold.train), (5, 32)):
            optimizer.zero_grad()
            loss(module(inputs[rows]), labels[rows]).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
        validation_losses.append(loss(module(inputs[fold.validation]), labels[fold.validation]).item())
        states.append(copy.deepcopy(module.state_dict()))

    np.testing.assert_allclose(result.curves["val_loss"], validation_losses, rtol=1e-6)
    for name, expected in states[np.argmin(validation_losses)].items():
        np.testing.assert_array_equal(result.model.parameters.tensors[f"module.{name}"], expected)


@pytest.mark.parametrize(
    "loss",
    [nn.BCEWithLogitsLoss(), nn.BCEWithLogitsLoss, nn.functional.binary_cross_entropy_with_logits],
    ids=["instance", "class", "function"],
)
def test_binary_cross_entropy_equals_the_default_loss(loss):
    actual, expected = (
        Case(build_network, loss=loss, max_epochs=2).train_fold(),
        Case(build_network, max_epochs=2).train_fold(),
    )
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-6)


def test_plateau_scheduler_is_stepped_with_the_validation_loss():
    def make_scheduler(optimizer, total_steps):  # no loss beats the first by `threshold`, so training then stops
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=1e-12, patience=0, threshold=0.999)

    losses = Case(build_network, scheduler=make_scheduler, max_epochs=4).train_fold().curves["val_loss"]
    assert losses[0] != losses[1] == pytest.approx(losses[3], abs=1e-6)


def test_plateau_scheduler_in_max_mode_is_stepped_with_the_validation_f1(monkeypatch):
    received = []
    monkeypatch.setattr(lr_scheduler.ReduceLROnPlateau, "step", lambda _, metric: received.append(metric))
    case = Case(
        build_network, scheduler=lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, "max"), max_epochs=3
    )
    curves = case.train_fold().curves
    assert received == pytest.approx(curves["val_f1"][:2])


@pytest.mark.parametrize(("interval", "expected_steps"), [("epoch", 3), ("step", 15), (None, 15)])
def test_scheduler_interval_sets_the_steps_and_their_total(interval, expected_steps):
    def make_scheduler(optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: Path("step").write_text(f"{step} {total_steps}") > 0)

    Case(build_network, scheduler=make_scheduler, scheduler_interval=interval, max_epochs=3).train_fold()
    last_step, total_steps = map(int, Path("step").read_text().split())
    assert total_steps == expected_steps
    assert last_step in (total_steps - 1, total_steps)


def make_decay(optimizer, total_steps):
    return lr_scheduler.ExponentialLR(optimizer, 0.3)


@pytest.mark.system
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_schedule_that_collapses_is_accepted_with_an_explicit_interval(interval):
    case = Case(build_network, scheduler=make_decay, scheduler_interval=interval)
    case.run_preflight_check()
    assert np.isfinite(case.train_fold().logits).all()


def test_optimizer_is_in_eval_mode_for_validation_and_in_train_mode_for_steps():
    class ExchangingSGD(torch.optim.SGD):
        """Like a schedule-free optimizer, it holds other weights in evaluation mode: here, zeros."""

        def train(self):
            for parameter, saved in zip(self.param_groups[0]["params"], vars(self).pop("saved", ()), strict=False):
                parameter.data.copy_(saved)

        def eval(self):
            self.saved = [parameter.data.clone() for parameter in self.param_groups[0]["params"]]
            for parameter in self.param_groups[0]["params"]:
                parameter.data.zero_()

    result = Case(build_network, optimizer=lambda module, _: ExchangingSGD(module.parameters(), 0.1)).train_fold()
    assert not result.logits.any()
    assert result.curves["train_loss"][-1] < 0.9 * result.curves["train_loss"][0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trainable_16_bit_weights_are_trained_in_float32(dtype):
    actual = Case(lambda *arguments: build_network(*arguments).to(dtype), max_epochs=2).train_fold()
    expected = Case(lambda *arguments: build_network(*arguments).to(dtype).float(), max_epochs=2).train_fold()
    np.testing.assert_array_equal(actual.logits, expected.logits)


@pytest.mark.parametrize(("settings", "expected"), [({}, "float32"), ({"precision": "bfloat16"}, "bfloat16")])
def test_precision_applies_to_the_forward_pass_and_never_to_the_loss(settings, expected):
    def build_recording(*arguments):
        network = build_network(*arguments)
        network.register_forward_hook(lambda _, __, outputs: Path(f"forward {outputs.dtype}").touch())
        return network

    def compute_loss(outputs, labels):
        assert outputs.dtype == torch.float32
        assert not torch.is_autocast_enabled("cpu")
        return nn.functional.binary_cross_entropy(outputs.sigmoid()[:, 0], labels.float())

    case = Case(build_recording, loss=compute_loss, max_epochs=1, **settings)
    gpu = DeviceInfo("cuda:0", has_bfloat16=True, can_compile=False, memory_bytes=1 << 34)
    case.train_fold(ExecutionPlan("cpu", slots=1, bfloat16=case.learner.plan_execution(gpu, 1, 1).bfloat16))
    assert Path("forward torch.bfloat16").exists() == (expected == "bfloat16")


def test_searched_batch_size_trains_like_the_setting():
    searched = Case(build_network, space={"batch_size": 16}, batch_size=None, max_epochs=2).train_fold()
    np.testing.assert_array_equal(searched.logits, Case(build_network, batch_size=16, max_epochs=2).train_fold().logits)


def test_list_of_two_integers_is_ambiguous_in_python():
    with pytest.raises(sealtune.InputError, match=r"width.*\(16, 64\)"):
        sealtune.tune(make_rows(), network=build_network, space={"width": [16, 64]})


@pytest.mark.system
@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"scheduler": make_decay}, "set `scheduler_interval='epoch'`"),
        ({"optimizer": lambda module, params: None}, "`optimizer` returned NoneType"),
        ({"optimizer": lambda _, params: make_sgd(nn.Linear(1, 1), params)}, "updates no parameter of the module"),
        ({"scheduler": lambda optimizer, total_steps: 0.1}, "`scheduler` returned float"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "only for scalar outputs"),
        ({"loss": nn.BCELoss()}, r"`loss` gets outputs of shape \(16, 1\) and int64"),
        ({"optimizer": torch.optim.AdamW}, r"in the call `optimizer\(module, params\)`"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, r"in the call `scheduler\(optimizer, total_steps\)`"),
    ],
)
def test_unusable_recipe_is_refused_before_training(recipe, message):
    with pytest.raises(LearnerError, match=message):
        Case(build_network, **recipe).run_preflight_check()


@pytest.mark.system
def test_hyperparameters_without_effect_are_named_before_the_search(capsys, databases):
    def make_optimizer(module, params):
        return torch.optim.SGD(module.parameters(), lr=0.1, momentum=params["momentum"])

    sealtune.tune(
        make_rows(),
        network=lambda shape, n_outputs, dropout, norm: build_network(shape, n_outputs, dropout, "none"),
        optimizer=make_optimizer,
        scheduler=lambda optimizer, total_steps: lr_scheduler.LambdaLR(optimizer, lambda step: step / total_steps),
        space={"momentum": (0.5, 0.9), "unused": (1, 5)},
        random_split=True,
        trials=1,
        folds=1,
        max_epochs=1,
        workers=0,
    )
    warnings = [line.split("`")[1] for line in capsys.readouterr().err.splitlines() if "has no effect" in line]
    assert sorted(warnings) == ["norm", "unused", "weight_decay"]


def test_class_weight_is_refused_with_a_custom_loss():
    with pytest.raises(sealtune.InputError, match="applies only to the default loss"):
        sealtune.tune(make_rows(), network=build_network, loss=nn.CrossEntropyLoss(), space={"class_weight": (1, 5)})


def test_optimizer_instance_is_refused():
    with pytest.raises(sealtune.InputError, match=r"`optimizer` must be a function.*got Adam"):
        sealtune.tune(make_rows(), network=build_network, optimizer=torch.optim.Adam(nn.Linear(1, 1).parameters()))


class Preempted(BaseException):
    pass


NOISE_GENERATOR = np.random.default_rng(0)


def augment_randomly(inputs):
    scale = random.uniform(0.9, 1.1) * NOISE_GENERATOR.uniform(0.9, 1.1)
    return inputs * scale + torch.randn_like(inputs) * np.random.rand()  # noqa: NPY002


class CountingNetwork(nn.Module):
    def __init__(self, input_shape, n_outputs, dropout, norm):
        super().__init__()
        self.body = build_network(input_shape, n_outputs, dropout, norm)
        nn.utils.parametrizations.spectral_norm(self.body[0])
        self.step_count, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, rows):
        self.step_count += self.training
        return self.body(rows + self.training * torch.rand((), generator=self.generator) / (self.step_count + 1))


class DecayingSgd(torch.optim.SGD):
    def __init__(self, module, params):
        super().__init__(module.parameters(), 0.1, momentum=0.9)
        self.module, self.step_count = module, 0

    def step(self):
        self.step_count += 1
        self.module.body[-1].bias.grad /= self.step_count
        super().step()


class DelayedScheduler(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, total_steps):
        self.successor = lr_scheduler.CosineAnnealingLR(optimizer, total_steps)
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        return super().step() if self.last_epoch < 3 else self.successor.step()


def make_adamw(module, params):
    return torch.optim.AdamW(module.parameters(), weight_decay=params["weight_decay"])


@pytest.mark.parametrize(
    ("steps_per_run", "network", "recipe"),
    [
        (2, build_network, {"optimizer": make_adamw, "scheduler": make_one_cycle}),
        (7, CountingNetwork, {"optimizer": DecayingSgd, "scheduler": DelayedScheduler}),
    ],
)
def test_fold_that_is_interrupted_repeatedly_equals_an_uninterrupted_one(
    steps_per_run, network, recipe, tmp_path, monkeypatch
):
    case = Case(network, space={"norm": "batch"}, max_epochs=4, augment=augment_randomly, **recipe)
    expected = case.train_fold()

    save = checkpoints.Checkpointer.save

    def save_then_exit(self, state):
        self.save_count = getattr(self, "save_count", 0) + 1
        if self.save_count > steps_per_run:
            save(self, state)
            raise Preempted

    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints.Checkpointer, "save", save_then_exit)
    job = replace(expected.job, checkpoint_directory=str(tmp_path / "checkpoint"))
    interruption_count = 0
    while True:
        try:
            *_, actual = case.learner.make_trainer_factory()(ExecutionPlan("cpu", slots=1), 0).advance([job], 100)
            break
        except Preempted:
            interruption_count += 1
    assert interruption_count == 19 // steps_per_run
    np.testing.assert_array_equal(actual.logits, expected.logits)
    np.testing.assert_equal(actual.curves, expected.curves)


def test_short_fold_writes_no_checkpoint(tmp_path):
    case = Case(build_network, max_epochs=1)
    job = Job(0, 0, case.params, seed=0, checkpoint_directory=str(tmp_path / "checkpoint"))
    *_, result = case.learner.make_trainer_factory()(ExecutionPlan("cpu", slots=1), 0).advance([job], 100)
    assert result.failure is None
    assert not (tmp_path / "checkpoint").exists()


def test_fold_that_cannot_be_pickled_trains_with_a_warning(tmp_path, monkeypatch):
    def build_with_lock(*arguments):
        module = build_network(*arguments)
        module.lock = threading.Lock()
        return module

    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    case = Case(build_with_lock, max_epochs=1)
    job = Job(0, 0, case.params, seed=0, checkpoint_directory=str(tmp_path / "checkpoint"))
    with pytest.warns(UserWarning, match="checkpoint cannot be written.*lock"):
        *_, result = case.learner.make_trainer_factory()(ExecutionPlan("cpu", slots=1), 0).advance([job], 100)
    assert result.failure is None


def test_gradient_checkpointing_does_not_change_the_weights():
    class Recomputing(nn.Sequential):
        def forward(self, rows):
            return checkpoint(super().forward, rows, use_reentrant=False)

    actual = Case(lambda *arguments: Recomputing(*build_network(*arguments)), max_epochs=2).train_fold()
    np.testing.assert_array_equal(actual.logits, Case(build_network, max_epochs=2).train_fold().logits)
