"""Inference for the built-in network, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = dict[str, Array]
"""`"<layer>.weight"` and `"<layer>.bias"`, plus `".gain"` and `".shift"` where a layer norm follows.

Batch norm is folded into the weight and bias on export. Optional `"embedding.*"` tensors come before the
first layer: see `_embed_inputs`.
"""

LOGIT_CORRECTION = "sealtune.tilt"
"""The key in `Weights` of the bias that class weighting added to the outputs."""
NORM_EPSILON = 1e-5
_MAX_BROADCAST_ROWS = 16
_ROWS_PER_BATCH = 1024  # keeps activations in the CPU cache


def compute_mlp_logits(weights: Weights, features: Array) -> Array:
    """Return logits `[row, class]`. With a single output, that is class 1 and class 0 has logit 0."""
    last_layer = sum(name.endswith(".weight") for name in weights) - 1
    n_outputs = len(weights[f"{last_layer}.bias"])
    logits = np.zeros((len(features), max(n_outputs, 2)), np.float32)
    if "embedding.inputs" in weights:
        pieces = _find_pieces(weights, features.T)
    for start in range(0, len(features), _ROWS_PER_BATCH):
        values = features[start : start + _ROWS_PER_BATCH]
        if "embedding.inputs" in weights:
            values = _embed_inputs(weights, values.T, pieces[:, start : start + _ROWS_PER_BATCH]).T
        for layer in range(last_layer + 1):
            values = values @ weights[f"{layer}.weight"].T
            values += weights[f"{layer}.bias"]
            if f"{layer}.gain" in weights:
                values -= values.mean(axis=1, keepdims=True)
                variance = np.einsum("rf,rf->r", values, values) / values.shape[1]
                values /= np.sqrt(variance + NORM_EPSILON)[:, None]
                values *= weights[f"{layer}.gain"]
                values += weights[f"{layer}.shift"]
            if layer < last_layer:
                np.maximum(values, 0, out=values)
        logits[start : start + _ROWS_PER_BATCH, -n_outputs:] = values
    return logits


def _find_pieces(weights: Weights, inputs: Array) -> Array:
    """Return the count of knots below each number, `[number, row]`. This is several times faster than a binary search.

    A number with few knots repeats its last one. The repeats are skipped, because their pieces are equal.
    """
    knots = weights["embedding.starts"][:, 1:]
    knot_counts = (knots < knots[:, -1:]).sum(axis=1) + 1
    if inputs.shape[1] <= _MAX_BROADCAST_ROWS:  # the loop below would cost more than its work
        counts = (inputs[weights["embedding.inputs"], None] > knots[:, :, None]).sum(axis=1)
        return np.asarray(np.minimum(counts, knot_counts[:, None]), np.uint8)
    order = np.argsort(-knot_counts)
    numbers, knots = inputs[weights["embedding.inputs"][order]], knots[order]
    pieces = np.zeros(numbers.shape, np.uint8)
    for index in range(knot_counts.max()):
        stop = np.count_nonzero(knot_counts > index)
        pieces[:stop] += (numbers[:stop] > knots[:stop, index, None]).view(np.uint8)
    return pieces[np.argsort(order)]


def _embed_inputs(weights: Weights, inputs: Array, pieces: Array) -> Array:
    """Return the first layer's `[feature, row]`: piecewise-linear functions of each number, then passthrough inputs.

    `starts` is `[number, piece]`, and `values` (at those starts) and `slopes` are `[function, number, piece]`. The
    first piece extends below the first knot. The first half of the functions pass through a ReLU.
    """
    numbers, starts = inputs[weights["embedding.inputs"]], weights["embedding.starts"]
    pieces = pieces + np.arange(0, starts.size, starts.shape[1])[:, None]
    offsets = numbers - starts.take(pieces)

    n_functions, passthrough = len(weights["embedding.values"]), weights["plain.inputs"]
    embedded = np.empty((n_functions * len(numbers) + len(passthrough), inputs.shape[1]), np.float32)
    embedded[-len(passthrough) :] = inputs[passthrough]
    for index, function in enumerate(np.split(embedded[: -len(passthrough)], n_functions)):
        np.multiply(weights["embedding.slopes"][index].take(pieces), offsets, out=function)
        function += weights["embedding.values"][index].take(pieces)
        if index < n_functions // 2:
            np.maximum(function, 0, out=function)
    return embedded


def softmax(logits: Array) -> Array:
    exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def predict_classes(logits: Array, offsets: Array) -> Array:
    """Return each row's class index. With two classes, offsets `[0, -logit(t)]` apply the threshold `t`."""
    return np.asarray((logits + offsets).argmax(axis=1))


def apply_logit_correction(logits: Array, correction: Array) -> Array:
    return np.asarray(logits - np.pad(correction, (logits.shape[1] - len(correction), 0)))
