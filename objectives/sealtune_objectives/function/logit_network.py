"""Adapts the `nn.Module` that a fit function returns, so that it runs on a CPU and returns logits."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sealtune_objectives.inference.members import to_module_inputs
from sealtune_objectives.inference.tensors import flatten_inputs, get_structure
from sealtune_objectives.serialization.fitted_models import SerializationError
from sealtune_objectives.serialization.graph import FlatInputs

_ACTIVATION_NAMES = {"sigmoid", "sigmoid_", "hardsigmoid", "special_expit", "softmax", "special_softmax", "exp"}
_MIN_PROBABILITY = 1e-6  # nearer to 0 or 1, float32 rounding would dominate the logit


class LogitNetwork(FlatInputs):
    """Returns logits `[row, class]`, or `[row, 1]` for two classes, whichever form the wrapped module returns."""

    returns_probabilities = False

    @classmethod
    def from_module(cls, module: nn.Module, example: Any) -> "LogitNetwork":
        """Move `module` to the CPU, and run it on the rows of `example` to find whether it returns probabilities."""
        if isinstance(example, pd.DataFrame):
            network = cls(module, "tensor", ["0"])
        else:
            network = cls(module, get_structure(example), flatten_inputs(example))
        for layer in network.cpu().eval().modules():  # `cpu` moves only parameters and buffers
            vars(layer).update({name: value.cpu() for name, value in vars(layer).items() if torch.is_tensor(value)})
        with torch.no_grad(), _ActivationRecorder() as recorder:
            outputs = network._compute_outputs(*map(torch.tensor, to_module_inputs(example)))
        network.returns_probabilities = recorder.has_final_activation and not ((outputs < 0) | (outputs > 1)).any()
        return network

    def forward(self, *tensors: Tensor) -> Tensor:
        outputs = self._compute_outputs(*tensors)
        if self.returns_probabilities:
            probabilities = torch.cat([1 - outputs, outputs], dim=1) if outputs.shape[1] == 1 else outputs
            outputs = probabilities.clamp(min=_MIN_PROBABILITY).log()
        return outputs[:, 1:] - outputs[:, :1] if outputs.shape[1] == 2 else outputs

    def _compute_outputs(self, *tensors: Tensor) -> Tensor:
        with _CpuMode():
            outputs = super().forward(*tensors)
        if not isinstance(outputs, Tensor):
            raise SerializationError(f"its module returned {type(outputs).__name__}, expected a tensor of logits")
        return outputs.reshape(tensors[0].shape[0], -1).float()


class _CpuMode(TorchFunctionMode):
    """Replaces each CUDA device argument with the CPU, for a `forward` that names the device that it was trained on."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "cuda":
            return args[0]
        keywords = {name: _replace_cuda_device(value) for name, value in (kwargs or {}).items()}
        return func(*map(_replace_cuda_device, args), **keywords)


def _replace_cuda_device(value: Any) -> Any:
    is_cuda_device = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return torch.device("cpu") if is_cuda_device else value


class _ActivationRecorder(TorchFunctionMode):
    """Records whether a sigmoid or a softmax ran after the last operation on a parameter."""

    has_final_activation = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _ACTIVATION_NAMES:
            self.has_final_activation = True
        elif isinstance(result, Tensor) and any(isinstance(argument, nn.Parameter) for argument in args):
            self.has_final_activation = False
        return result
