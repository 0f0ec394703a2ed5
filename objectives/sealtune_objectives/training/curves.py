"""Tensor operations that all networks share, such as the validation loss and F1 of one epoch for many slots."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BIN_COUNT, _BINS_PER_LOGIT = 64, 4


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of each row, `[slot, 1, row]`, and its gradient with respect to `logits`."""
    if logits.shape[1] == 1:
        return torch.nn.functional.softplus(logits) - logits * labels, logits.sigmoid() - labels
    is_label = (labels == torch.arange(logits.shape[1], device=logits.device)[:, None]).to(logits.dtype)
    log_probabilities = logits.log_softmax(1)
    return -(log_probabilities * is_label).sum(1, keepdim=True), log_probabilities.exp() - is_label


def compute_validation_metrics(logits: Tensor, labels: Tensor, row_weights: Tensor, row_mask: Tensor) -> Tensor:
    """Return the loss and F1 of each slot, `[slot, 2]`, over the rows where `row_mask` is true."""
    row_mask = row_mask.to(logits.dtype)
    losses, _ = cross_entropy(logits, labels)
    loss = (losses * row_weights * row_mask).sum(2) / row_mask.sum(2)
    return torch.cat([loss, compute_validation_f1(logits, labels, row_mask)], dim=1)


def compute_validation_f1(logits: Tensor, labels: Tensor, row_mask: Tensor) -> Tensor:
    """Return the F1 of each slot, `[slot, 1]`.

    Binary F1 is the maximum over a grid of thresholds. Multiclass F1 is the macro F1 of the argmax predictions.
    """
    if logits.shape[1] == 1:
        descending_bins = (_BIN_COUNT / 2 - logits * _BINS_PER_LOGIT).nan_to_num().clamp(0, _BIN_COUNT - 1)
        predicted_positives = _count_by_class_and_bin(labels, descending_bins, row_mask, 2, _BIN_COUNT).cumsum(2)
        f1 = (
            2 * predicted_positives[:, 1] / (predicted_positives.sum(1) + predicted_positives[:, 1, -1:]).clamp(min=1)
        ).amax(1, keepdim=True)
    else:
        confusion = _count_by_class_and_bin(
            labels, logits.argmax(1, keepdim=True), row_mask, logits.shape[1], logits.shape[1]
        )
        class_f1 = 2 * confusion.diagonal(dim1=1, dim2=2) / (confusion.sum(1) + confusion.sum(2)).clamp(min=1)
        f1 = class_f1.mean(1, keepdim=True)
    return f1


def _count_by_class_and_bin(labels: Tensor, bins: Tensor, row_mask: Tensor, n_classes: int, n_bins: int) -> Tensor:
    flat_indices = (labels.long() * n_bins + bins.long())[:, 0]
    counts = row_mask.new_zeros(len(labels), n_classes * n_bins).scatter_add_(1, flat_indices, row_mask[:, 0])
    return counts.view(len(labels), n_classes, n_bins)


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Apply `function` to each tensor in nested dicts, lists and tuples, and return the results nested alike."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
