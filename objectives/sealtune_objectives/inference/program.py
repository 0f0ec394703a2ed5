"""Inference for a user's network, from a `torch.export` graph or a pickle."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from .network import Array, Weights

_MAX_ROWS_PER_BATCH, _MAX_ELEMENTS_PER_BATCH = 1024, 1_000_000


def get_inference_batch_size(row_element_count: int) -> int:
    return min(max(_MAX_ELEMENTS_PER_BATCH // max(row_element_count, 1), 1), _MAX_ROWS_PER_BATCH)


def compute_module_logits(module: Callable[..., torch.Tensor], inputs: Iterable[Array], device: str = "cpu") -> Array:
    """Return logits `[row, class]` of `module`, which must be in evaluation mode.

    A single output is the logit of class 1. With two classes, the logit of class 0 is shifted to 0.
    """
    arrays = list(inputs)
    batch_size = get_inference_batch_size(sum(array[0].size for array in arrays))
    logits = compute_module_outputs(module, arrays, batch_size, device)
    if logits.shape[1] == 1:
        return np.hstack([np.zeros_like(logits), logits])
    return logits - logits[:, :1] if logits.shape[1] == 2 else logits


def compute_module_outputs(
    module: Callable[..., torch.Tensor], arrays: list[Array], batch_size: int, device: str
) -> Array:
    outputs = []
    with torch.no_grad():
        for start in range(0, len(arrays[0]), batch_size):
            batch = [torch.tensor(array[start : start + batch_size], device=device) for array in arrays]
            outputs.append(module(*batch).reshape(len(batch[0]), -1))
    return torch.cat(outputs).float().cpu().numpy()


def convert_to_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.copy())


def load_program(program: bytes, weights: Weights) -> torch.nn.Module:
    """Load an exported graph, with `weights` as its parameters and buffers. Empty `weights` keep those in the graph."""
    exported = torch.export.load(io.BytesIO(program))
    for tensors in (exported.state_dict, exported.constants):  # non-persistent buffers are constants
        for name, placeholder in tensors.items():
            if name in weights:
                tensors[name] = _fill_placeholder(placeholder, weights[name])
            elif getattr(placeholder, "is_meta", False):
                raise ValueError(f"The model's weights lack the tensor {name!r}, which its graph requires.")
    return exported.module()


def create_weight(values: Any, dtype: torch.dtype, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = torch.asarray(values, dtype=dtype, copy=True, requires_grad=False)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _fill_placeholder(placeholder: Any, values: Array) -> torch.Tensor:
    """Return `values` as a CPU tensor with the dtype and the strides of `placeholder`, which the graph may rely on."""
    tensor = torch.empty_like(placeholder, device="cpu").copy_(torch.tensor(values))
    return torch.nn.Parameter(tensor, requires_grad=False) if isinstance(placeholder, torch.nn.Parameter) else tensor
