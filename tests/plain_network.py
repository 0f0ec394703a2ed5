"""A reference implementation of the built-in network and its optimizer, for a single network in `torch.nn`."""

import numpy as np
import torch
from torch import nn

from sealtune_objectives.datasets.encoded_problem import compute_class_weights


class ReferenceNetwork(nn.Module):
    def __init__(self, basis, initial, hidden, params):
        super().__init__()
        self.basis, self.dropout = basis, params["dropout"]
        self.mix = nn.Parameter(initial["embedding.mix"].clone())
        self.offset = nn.Parameter(initial["embedding.bias"][..., 0].T.clone())
        self.embedding_gates = nn.Parameter(initial["embedding.gate"][0].clone())
        self.passthrough_gates = nn.Parameter(initial["passthrough.gate"][0].clone())
        self.weights = nn.ParameterList(initial[f"{index}.weight"].clone() for index in range(len(hidden) + 1))
        self.biases = nn.ParameterList(initial[f"{index}.bias"][:, 0].clone() for index in range(len(hidden) + 1))
        norms = {
            "batch": lambda width: nn.BatchNorm1d(width, momentum=1, affine=False),
            "layer": lambda width: nn.LayerNorm(width, elementwise_affine=False),
            "none": nn.Identity,
        }
        self.norms = nn.ModuleList(map(norms[params["norm"]], hidden))
        self.gain = 1 if params["norm"] == "none" else 0.4

    def forward(self, rows, noise=None):
        basis = self.basis
        functions = (rows[:, basis.embedded, None].clip(basis.lower, basis.upper) - basis.center) * basis.scale
        embedded = torch.einsum("rnf,ndf->rdn", torch.from_numpy(functions), self.mix) + self.offset.T
        half = basis.embedding_size // 2
        embedded = torch.cat([embedded[:, :half].relu(), embedded[:, half:]], dim=1) * self.embedding_gates
        passthrough = (
            torch.from_numpy((rows[:, basis.passthrough] - basis.passthrough_center) * basis.passthrough_scale)
            * self.passthrough_gates
        )
        values = torch.cat([embedded.flatten(1), passthrough], dim=1)
        for index, norm in enumerate(self.norms):
            values = (norm(nn.functional.linear(values, self.weights[index])) * self.gain + self.biases[index]).relu()
            if self.training:
                values = values * (self.dropout <= noise[index].T) / (1 - self.dropout)
        return nn.functional.linear(values, self.weights[-1], self.biases[-1])


def orthogonalize_matrix(matrix):
    matrix = matrix / torch.linalg.matrix_norm(matrix @ matrix.T).sqrt()
    for _ in range(2):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix - 4.775 * gram @ matrix + 2.0315 * gram @ gram @ matrix
    return matrix


class ReferenceTrainer:
    def __init__(self, problem, basis, initial, job):
        self.problem, self.params, self.fold = problem, job.params, problem.folds[job.fold]
        self.training_inputs = problem.features.astype(np.float64)
        self.training_inputs[:, problem.target_encodings.columns] = problem.target_encodings.values[job.fold]
        self.model = ReferenceNetwork(basis, initial, problem.config.hidden, job.params)
        self.average = ReferenceNetwork(basis, initial, problem.config.hidden, job.params).eval()
        self.history = []
        self.first_moments = {name: torch.zeros_like(tensor) for name, tensor in self.model.named_parameters()}
        self.second_moments = dict.fromkeys(self.first_moments, 0.0)
        counts = np.bincount(problem.labels[self.fold.train]) + 1
        self.base_rates = torch.from_numpy(counts / counts.sum())
        self.class_weights = torch.from_numpy(compute_class_weights(problem, job.params["class_weight"]))

    def loss(self, logits, rows, smoothing=0.0):
        labels = torch.from_numpy(self.problem.labels)[rows]
        targets = nn.functional.one_hot(labels, self.problem.n_classes).double().lerp(self.base_rates, smoothing)
        logits = nn.functional.pad(logits, (self.problem.n_classes - logits.shape[1], 0))
        return (nn.functional.cross_entropy(logits, targets, reduction="none") * self.class_weights[labels]).mean()

    def step(self, rows, noise):
        model, params = self.model, self.params
        logits = model(self.training_inputs[rows], noise.split(list(self.problem.config.hidden)))
        penalty = params["gate_penalty"] * (model.embedding_gates.abs().sum() + model.passthrough_gates.abs().sum())
        if self.problem.config.decay_form == "l2":
            penalty += params["weight_decay"] / 2 * sum(weight.square().sum() for weight in model.weights)
        model.zero_grad()
        (self.loss(logits, rows, smoothing=0.02) + penalty).backward()
        with torch.no_grad():
            for name, tensor in model.named_parameters():
                self.update_parameter(name, tensor, len(self.history) + 1)
        self.history.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        return self.loss(logits, rows).item()

    def update_parameter(self, name, tensor, step):
        params, learning_rate = self.params, self.params["learning_rate"]
        self.first_moments[name] = 0.9 * self.first_moments[name] + 0.1 * tensor.grad
        self.second_moments[name] = 0.99 * self.second_moments[name] + 0.01 * tensor.grad.square().mean()
        if name.startswith("weights") and tensor is not self.model.weights[-1]:
            direction = (
                orthogonalize_matrix(0.9 * self.first_moments[name] + 0.1 * tensor.grad)
                * 0.4
                * max(tensor.shape) ** 0.5
            )
        else:
            direction = (
                self.first_moments[name]
                / (1 - 0.9**step)
                / ((self.second_moments[name] / (1 - 0.99**step)).sqrt() + 1e-8)
            )
        if name.startswith("weights") and self.problem.config.decay_form == "decoupled":
            tensor *= 1 - learning_rate * params["weight_decay"]
        tensor -= learning_rate * direction * (params["embedding_rate"] if name == "mix" else 1)
        if name == "weights.0":
            tensor.copy_(nn.functional.softshrink(tensor, learning_rate * params["sparsity"]))

    @torch.no_grad()
    def compute_validation_logits(self):
        """Return the validation logits of the averaged network, at the scale with the lowest loss."""
        decay_weights = (1 - 1 / (3 * self.problem.steps_per_epoch)) ** np.arange(len(self.history))[::-1]
        batch_size = self.problem.config.batch_size
        for name, tensor in self.average.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(
                    sum(weight * state[name] for weight, state in zip(decay_weights, self.history, strict=True))
                )
                tensor /= decay_weights.sum()
            if name.endswith("running_var"):  # undo PyTorch's Bessel correction
                tensor *= (batch_size - 1) / batch_size
        logits = self.average(self.problem.features[self.fold.validation].astype(np.float64))
        scaled = [logits * scale for scale in (0.6, 0.68, 0.76, 0.84, 0.92, 1.0, 1.08)]
        return min(scaled, key=lambda candidate: self.loss(candidate, self.fold.validation))
