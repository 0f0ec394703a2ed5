"""The loss, the optimizer and the scheduler of a user's network: the user's own, or the defaults."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sealtune_objectives.learner import Params
from sealtune_objectives.problem import LearnerError

Loss = Callable[[Any, Tensor], Tensor]
_MIN_RATE_FRACTION = 0.01


def widen_trainable_weights(module: nn.Module) -> nn.Module:
    """Convert 16-bit tensors to float32 if any of them is trained, because small updates would be rounded away."""
    tensors = [*module.parameters(), *module.buffers()]
    narrow = [tensor for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)]
    if any(tensor.requires_grad for tensor in narrow):
        for tensor in narrow:
            tensor.data = tensor.data.float()
    return module


def make_default_loss(class_weights: Tensor, is_per_row: bool) -> Loss:
    """Return the cross-entropy, with each row weighted by the entry of `class_weights` for its class."""
    positive_weight = None if class_weights[-1] == 1 else class_weights[-1:]

    def compute_loss(outputs: Tensor, labels: Tensor) -> Tensor:
        logits = outputs.float().reshape(len(outputs), -1)
        if logits.shape[1] > 1:
            losses = nn.functional.cross_entropy(
                logits, labels, class_weights, reduction="none" if is_per_row else "sum"
            )
            return losses if is_per_row else losses / len(logits)
        targets, reduction = labels.float().reshape(len(logits), -1)[:, -1:], "none" if is_per_row else "mean"
        return nn.functional.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=positive_weight, reduction=reduction
        )

    return compute_loss


def average_losses(losses: Tensor, weights: Tensor) -> Tensor:
    if losses.numel() != len(weights) or losses.ndim == 0:
        raise LearnerError(
            f"With `weight`, `loss` must return one value for each row, as with `reduction='none'`. For "
            f"{len(weights)} rows it returned shape {tuple(losses.shape)}."
        )
    return (losses.reshape(-1) * weights).mean()


def prepare_user_loss(loss: Callable[..., Any], device: str) -> Loss:
    """Return the user's `loss` on `device`. A class, as the command line names it, is instantiated."""
    if isinstance(loss, type):
        loss = loss()
    if isinstance(loss, nn.Module):
        loss.to(device)
    function = loss.func if isinstance(loss, partial) else loss
    is_binary = isinstance(loss, nn.BCEWithLogitsLoss) or function is nn.functional.binary_cross_entropy_with_logits
    return partial(_call_with_float_labels, loss) if is_binary else loss


def _call_with_float_labels(loss: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    return loss(outputs, labels.float().reshape(outputs.shape))


def count_binary_outputs(loss: Callable[..., Any]) -> int:
    """Return 2 if `loss` works with two logits but not with one, as `nn.CrossEntropyLoss` does, and otherwise 1."""
    prepared = prepare_user_loss(loss, "cpu")
    return next((count for count in (1, 2) if prefers_correct_logits(prepared, (count,))), 1)


def prefers_correct_logits(loss: Loss, row_shape: tuple[int, ...]) -> bool | None:
    """Return whether `loss` is lower for correct logits than for those of other rows, or None if it raises.

    It is not if broadcasting pairs each row with every label, or if it takes the softmax of a single logit.
    """
    output_count = math.prod(row_shape)
    labels = torch.arange(4) % min(max(output_count, 2), 4)
    one_hot = nn.functional.one_hot(labels, max(output_count, 2))[:, -output_count:]
    logits = (2.0 * one_hot - 1).reshape(len(labels), *row_shape)
    with suppress(Exception), torch.no_grad():
        correct, wrong = (float(loss(each, labels).mean()) for each in (logits, logits.roll(1, 0)))
        return correct < wrong and not math.isclose(correct, wrong, rel_tol=1e-5) if math.isfinite(wrong) else None
    return None


def make_default_optimizer(module: nn.Module, params: Params) -> torch.optim.Optimizer:
    """Return Adam, with weight decay on matrices only."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [matrix for matrix in trainable if matrix.ndim > 1], "weight_decay": params["weight_decay"]},
        {"params": [vector for vector in trainable if vector.ndim <= 1]},
    ]
    is_decoupled = params["decay_form"] == "decoupled"
    return torch.optim.Adam(groups, params["learning_rate"], fused=True, decoupled_weight_decay=is_decoupled)


def call_factory(signature: str, factory: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's `optimizer` or `scheduler`. An exception gets a note, because torch's do not name the setting."""
    try:
        return factory(*arguments)
    except Exception as error:
        error.add_note(f"It was raised in the call `{signature}`.")
        raise


def check_optimizer(optimizer: Any, module: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise LearnerError(f"`optimizer` returned {type(optimizer).__name__}, expected a torch.optim.Optimizer.")
    optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if optimized.isdisjoint(map(id, module.parameters())):
        raise LearnerError("`optimizer` updates no parameter of the module that it receives as its first argument.")


def check_scheduler(scheduler: Any) -> None:
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        raise LearnerError(
            f"`scheduler` returned {type(scheduler).__name__}, expected a torch.optim.lr_scheduler.LRScheduler."
        )


def check_schedule_length(scheduler: Any, total_steps: int) -> None:
    """Step `scheduler` through a tenth of its steps, and raise `LearnerError` if the learning rate collapses."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return
    peak = 0.0
    for step in range(total_steps // 10 + 1):
        rate = max(float(group["lr"]) for group in scheduler.optimizer.param_groups)
        peak = max(peak, rate)
        if rate < _MIN_RATE_FRACTION * peak:
            raise LearnerError(
                f"`scheduler` lowers the learning rate from {peak:.3g} to {rate:.3g} within {step} of {total_steps} "
                f"batches. If it is meant to be stepped once per epoch, set `scheduler_interval='epoch'`, and "
                f"otherwise `scheduler_interval='step'`."
            )
        scheduler.step()


def get_optimizer_settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Return the hyperparameters of each parameter group."""
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
