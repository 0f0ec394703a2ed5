"""Compares batched training with the same network trained on its own by autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten

from plain_network import ReferenceTrainer
from sealtune_objectives.datasets.encoded_problem import (
    EncodedProblem,
    TargetEncodings,
    compute_logit_correction,
)
from sealtune_objectives.inference.network import compute_mlp_logits
from sealtune_objectives.learner import Job
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.batched_networks import BatchedNetworks
from sealtune_objectives.mlp.network import unpack_parameters
from sealtune_objectives.mlp.step import GPU_OPTIONS, collect_tensors, compile_for_gpu, orthogonalize_matrices
from sealtune_objectives.mlp.trainer import BatchedTrainer, StepMismatchError, check_step
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Fold, TrainingConfig
from sealtune_objectives.training.curves import map_tensors

HIDDEN, SEED = (12, 8), 5
NORMS = ["batch", "layer", "none"]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_problem(n_classes=2, decay_form="l2", n_train=150, batch_size=32, max_epochs=40, n_folds=2):
    random = np.random.default_rng(0)
    features = random.normal(size=(n_train + 70, 5)).astype(np.float32)
    labels = (features[:, :n_classes] + random.normal(size=(len(features), n_classes))).argmax(axis=1)
    rows = np.arange(len(features))
    folds = (Fold(rows[:n_train], rows[n_train:]), Fold(rows[75:], rows[:60]))[:n_folds]
    return EncodedProblem(
        labels, n_classes, rows, folds, features, None, TrainingConfig(HIDDEN, batch_size, max_epochs, decay_form)
    )


def add_target_encodings(problem):
    values = np.random.default_rng(1).normal(size=(len(problem.folds), len(problem.labels), 2)).astype(np.float32)
    return replace(problem, target_encodings=TargetEncodings(np.array([2, 4]), values))


def make_job(norm="batch", trial=0, fold=0, patience=5, **changes):
    params = {"dropout": 0.25, "weight_decay": 0.005, "learning_rate": 0.01, "class_weight": 2.0}
    params |= {"embedding_rate": 0.6, "sparsity": 0.05, "gate_penalty": 0.001}
    return Job(trial, fold, params | {"norm": norm, "patience": patience} | changes, seed=trial)


def start_trainer(problem, plan, seed):
    return BatchedTrainer(problem, Basis.fit(problem), max_cpu_slots=16, plan=plan, seed=seed)


def get_initial_tensors(networks, job):
    return {
        name: tensor[0]
        for name, tensor in unpack_parameters(networks.initialize_parameters(job), networks.problem.n_outputs).items()
    }


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("decay_form", ["l2", "decoupled"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_slot_matches_the_reference_network_also_after_reuse(float64, n_classes, decay_form):
    problem = add_target_encodings(make_problem(n_classes, decay_form))
    basis = Basis.fit(problem)
    networks = BatchedNetworks(problem, basis, ExecutionPlan("cpu", 3), SEED)
    for generation in range(2):
        jobs = [make_job(NORMS[(slot + generation) % 3], slot + 3 * generation, slot % 2) for slot in range(3)]
        references = [ReferenceTrainer(problem, basis, get_initial_tensors(networks, job), job) for job in jobs]
        for slot, job in enumerate(jobs):
            networks.load(slot, job)
        for _ in range(3):
            metrics, epoch = networks.train_epoch(), networks.batches.epoch
            steps = list(zip(epoch.rows, epoch.noise[epoch.noise_indices], strict=True))
            for slot, reference in enumerate(references):
                train_loss = np.mean([reference.step(rows[jobs[slot].fold], noise) for rows, noise in steps])
                val_loss = reference.loss(reference.compute_validation_logits(), reference.fold.validation).item()
                assert metrics[slot, :2].tolist() == pytest.approx([train_loss, val_loss], rel=1e-7)
        networks.slots.save_best_state([0, 1, 2])
        for slot, (job, reference) in enumerate(zip(jobs, references, strict=True)):
            expected = reference.compute_validation_logits().numpy() - compute_logit_correction(problem, 2.0)
            model, validation_logits = networks.export_best(slot, job)
            exported = compute_mlp_logits(model.parameters.tensors, problem.features[reference.fold.validation])
            for logits in (validation_logits, exported):
                np.testing.assert_allclose(logits[:, -problem.n_outputs :], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(200, 7), (7, 200)])
def test_orthogonalization_commutes_with_transposition(shape):
    matrix = torch.randn(1, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(orthogonalize_matrices(matrix), orthogonalize_matrices(matrix.mT).mT)


TABLES = {
    "only flags": lambda numbers: numbers > 0,
    "one number": lambda numbers: numbers[:, :1],
    "mostly zeros": lambda numbers: numbers * (numbers > 1),
    "few values and a constant": lambda numbers: numbers.round() * [1, 1, 1, 1, 0],
    "values a rounding error apart": lambda numbers: numbers.round() + numbers[:, ::-1] * 1e-7,
    "wide": lambda numbers: np.tile(numbers, 30),
    "very wide": lambda numbers: np.tile(numbers, 110),
}


@pytest.mark.parametrize("table", TABLES)
def test_the_exported_network_reproduces_its_validation_logits_for_any_column_kind(table):
    problem = make_problem(max_epochs=8)
    features = TABLES[table](problem.features).astype(np.float32)
    features[-5:] *= 6  # outliers among the validation rows
    result = train_jobs([make_job("none", class_weight=1.0)], problem=replace(problem, features=features))[0]
    rows = problem.folds[0].validation
    exported = compute_mlp_logits(result.model.parameters.tensors, features[rows])
    np.testing.assert_allclose(result.logits, exported, atol=1e-3)
    loss = np.mean(np.logaddexp(0, exported[:, 1]) - exported[:, 1] * problem.labels[rows])
    assert loss == pytest.approx(result.curves["val_loss"][result.best_epoch], abs=1e-4)
    assert loss < result.curves["val_loss"][0]


def test_a_threshold_among_the_small_values_of_a_very_heavy_tail_is_learned():
    problem = make_problem(n_train=1500)
    exponents = problem.features[:, :1]
    amounts = np.exp(4.5 * exponents).clip(max=1e5)
    features = (amounts - amounts.mean()) / amounts.std()
    problem = replace(problem, features=features, labels=(exponents[:, 0] < -0.5).astype(int))
    logits = train_jobs([make_job("none", class_weight=1.0)], problem=problem)[0].logits
    assert np.mean(logits.argmax(axis=1) == problem.labels[problem.folds[0].validation]) > 0.95


def train_jobs(jobs, plan=None, problem=None):
    results = start_trainer(problem or make_problem(), plan or ExecutionPlan("cpu", 2), SEED).advance(jobs, epochs=1000)
    return {result.job.trial: result for result in results}


def test_a_diverging_job_does_not_affect_other_slots_or_its_successor():
    expected = train_jobs([make_job(), make_job("none", trial=1)])
    actual = train_jobs([make_job(), make_job("none", trial=1, learning_rate=1e30), make_job("layer", trial=2)])
    np.testing.assert_equal(actual[0].curves, expected[0].curves)
    np.testing.assert_array_equal(actual[0].logits, expected[0].logits)
    assert "no longer finite" in actual[1].failure
    assert actual[2].failure is None


@pytest.mark.parametrize("n_folds", [1, 2])
def test_compacting_slots_does_not_change_a_running_job(float64, n_folds):
    problem = add_target_encodings(make_problem(n_folds=n_folds))
    last = make_job("layer", 2, n_folds - 1, patience=20, class_weight=3.0)
    short_jobs = [make_job(trial=trial, patience=1, learning_rate=0.5, dropout=0.0) for trial in (0, 1)]
    moved, reference = (
        train_jobs([*short_jobs, last], ExecutionPlan("cpu", 3), problem),
        train_jobs([last], ExecutionPlan("cpu", 1), problem)[2],
    )
    assert max(moved[trial].epoch_count for trial in (0, 1)) < reference.epoch_count - 5
    np.testing.assert_allclose([*moved[2].curves.values()], [*reference.curves.values()], rtol=1e-7)
    np.testing.assert_allclose(moved[2].logits, reference.logits, atol=1e-5)


@pytest.mark.parametrize(("max_epochs", "stopped_by_cap"), [(200, False), (12, True)])
def test_the_best_epoch_is_restored(max_epochs, stopped_by_cap):
    problem = make_problem(max_epochs=max_epochs)
    job = make_job(patience=15, dropout=0.0, weight_decay=1e-6, learning_rate=0.05, class_weight=1.0)
    result = train_jobs([job], problem=problem)[0]
    assert result.epoch_count == (max_epochs if stopped_by_cap else result.best_epoch + 16)
    assert result.best_epoch < result.epoch_count - 1
    logits, labels = result.logits[:, 1], problem.labels[problem.folds[0].validation]
    assert np.mean(np.logaddexp(0, logits) - logits * labels) == pytest.approx(
        result.curves["val_loss"].min(), abs=2e-4
    )


@pytest.mark.parametrize("n_train", [257, 40])
def test_batch_norm_works_when_rows_do_not_fill_the_batches(n_train):
    result = train_jobs([make_job()], problem=make_problem(n_train=n_train, batch_size=256))[0]
    assert result.curves["val_loss"][result.best_epoch] < result.curves["val_loss"][0]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_epoch_reads_nothing_back_and_stays_on_the_device(n_classes):
    """Meta tensors have no values, so a host read or a shape that depends on data raises."""
    problem = add_target_encodings(make_problem(n_classes))
    networks = BatchedNetworks(problem, Basis.fit(problem), ExecutionPlan("meta", 4, bfloat16=True), SEED)
    networks.load(1, make_job())
    with FakeTensorMode(allow_non_fake_inputs=True):  # unlike meta tensors, fake ones refuse to mix devices
        metrics = networks.train_epoch()
        networks.slots.save_best_state([1])
    assert (metrics.shape, metrics.device.type) == ((4, 3), "meta")


def test_the_slot_count_is_halved_when_out_of_memory(monkeypatch):
    allocate = torch.zeros

    def allocate_with_limit(*shape, **options):
        if shape in ((16, 1, 1), (8, 1, 1)):
            raise torch.OutOfMemoryError
        return allocate(*shape, **options)

    monkeypatch.setattr(torch, "zeros", allocate_with_limit)
    trainer = start_trainer(make_problem(), ExecutionPlan("cpu", 16), SEED)
    assert trainer.plan.slots == 4
    assert len(trainer.advance([make_job(trial=trial) for trial in range(6)], 1000)) == 6


def train_first_epochs(plan, n_inputs=5):
    problem = add_target_encodings(make_problem()) if n_inputs >= 5 else make_problem()
    features = np.random.default_rng(0).normal(size=(len(problem.labels), n_inputs)).astype(np.float32)
    problem = replace(problem, features=features + problem.features[:, :1])
    networks = BatchedNetworks(problem, Basis.fit(problem), plan, SEED)
    for slot in range(plan.slots):
        networks.load(slot, make_job(NORMS[slot % 3], slot, slot % 2, learning_rate=0.002))
    return torch.stack([networks.train_epoch()[:, :2].cpu() for _ in range(2)])


@cuda
def test_compiling_and_bfloat16_change_only_the_rounding_on_a_gpu():
    device = "cuda:0"
    for slots, n_inputs in [(3, 5), (1, 1), (17, 120)]:
        compiled = train_first_epochs(ExecutionPlan(device, slots, compiled=True, bfloat16=True), n_inputs)
        errors = (compiled / train_first_epochs(ExecutionPlan(device, slots), n_inputs) - 1).abs()
        assert errors.mean() < 0.003
        assert errors.max() < 0.03


@pytest.mark.system
def test_the_step_as_compiled_for_a_gpu_agrees_with_the_eager_step():
    problem = add_target_encodings(make_problem(n_classes=3))
    jobs = [make_job(norm, trial, trial % 2) for trial, norm in enumerate(NORMS)]
    compiled, eager = (BatchedNetworks(problem, Basis.fit(problem), ExecutionPlan("cpu", 3), SEED) for _ in range(2))
    compiled.step = compile_for_gpu(compiled.bind_step(compiled.slots))  # Inductor also compiles for a CPU
    assert_same_training(compiled, eager, jobs)


def test_map_tensors_reaches_every_tensor_of_the_step_and_keeps_the_structure():
    problem = add_target_encodings(make_problem())
    networks = BatchedNetworks(problem, Basis.fit(problem), ExecutionPlan("cpu", 3), SEED)
    arguments = networks.bind_step(networks.slots).keywords
    leaves, structure = tree_flatten(arguments)
    assert list(map(id, collect_tensors(arguments))) == [id(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    assert tree_flatten(map_tensors(torch.clone, arguments))[1] == structure


def assert_same_training(first, second, jobs):
    for slot, job in enumerate(jobs):
        first.load(slot, job)
        second.load(slot, job)
    for _ in range(3):
        torch.testing.assert_close(first.train_epoch()[:, :2], second.train_epoch()[:, :2], rtol=1e-4, atol=0)


@cuda
def test_the_cuda_graph_computes_what_the_eager_step_does(monkeypatch):
    replayed = train_first_epochs(ExecutionPlan("cuda:0", 3))
    monkeypatch.setattr("sealtune_objectives.mlp.batched_networks.capture_cuda_graph", lambda step, rewind: step)
    torch.testing.assert_close(replayed, train_first_epochs(ExecutionPlan("cuda:0", 3)))


@cuda
def test_a_network_trained_on_a_gpu_repeats_and_is_exported_as_numpy():
    first, second = (train_jobs([make_job()], ExecutionPlan("cuda:0", 2))[0] for _ in range(2))
    np.testing.assert_array_equal(first.logits, second.logits)
    assert all(isinstance(array, np.ndarray) for array in first.model.parameters.tensors.values())


@pytest.mark.system
def test_a_missing_compiler_falls_back_to_eager_training(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = GPU_OPTIONS | {"cpp.cxx": ("missing-compiler",), "compile_threads": 1}
    monkeypatch.setattr("sealtune_objectives.mlp.step.GPU_OPTIONS", options)
    trainer = start_trainer(make_problem(), ExecutionPlan("cpu", 2, compiled=True), SEED)
    assert not trainer.plan.compiled
    assert "compiling failed" in trainer.plan.fallback_reason
    assert trainer.advance([make_job()], 100)[0].failure is None


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("table", TABLES)
def test_the_step_check_accepts_bfloat16(table, n_classes):
    problem = make_problem(n_classes)
    problem = replace(problem, features=TABLES[table](problem.features).astype(np.float32))
    networks = BatchedNetworks(problem, Basis.fit(problem), ExecutionPlan("cpu", 4, bfloat16=True), SEED)
    check_step(networks)
    assert networks.slots.state.moments.steps.flatten().tolist() == [1] * 4


FAULTS = {
    "loss": lambda slots: slots.hyperparameters.class_weights.fill_(1),
    "update of embedding.mix": lambda slots: slots.hyperparameters.optimizer_settings.embedding_rate.neg_(),
    "update of 1.weight": lambda slots: slots.state.moments.first["1.weight"].fill_(torch.nan),
}


@pytest.mark.parametrize("quantity", FAULTS)
def test_the_step_check_detects_a_wrong_step(quantity):
    problem = make_problem()
    networks = BatchedNetworks(problem, Basis.fit(problem), ExecutionPlan("cpu", 3), SEED)
    original_step = networks.step
    networks.step = lambda: (FAULTS[quantity](networks.slots), original_step())
    with pytest.raises(StepMismatchError, match=quantity):
        check_step(networks)
