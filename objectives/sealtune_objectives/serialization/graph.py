"""A uniform calling convention for a user's `nn.Module`, and its export as a graph that runs without user code."""

import inspect
import io
import logging
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import Structure, unflatten_inputs

_MIN_FROZEN_BYTES = 16_384  # above the running statistics of a batch norm, which differ between folds


class _InputCast(NamedTuple):
    """A conversion of floating-point inputs, and optionally of all others, to `dtype`. None converts nothing."""

    dtype: torch.dtype | None = None
    includes_integers: bool = False

    def apply(self, tensor: Tensor) -> Tensor:
        is_included = self.includes_integers or tensor.is_floating_point()
        return tensor.to(self.dtype) if is_included and self.dtype not in (None, tensor.dtype) else tensor


class FlatInputs(nn.Module):
    """Wraps `module` to take one positional tensor per input.

    A tuple or dict of inputs is unpacked if the signature of `module.forward` allows it, and is otherwise passed as one
    argument. Inputs keep their dtypes if `module` accepts them in the first call. Otherwise they are cast to the dtype
    of its parameters, so that a float32 module takes float64 or integer arrays.
    """

    def __init__(self, module: nn.Module, structure: Structure, names: Iterable[str]) -> None:
        super().__init__()
        self.module = module
        self._structure = structure
        self._names = list(names)
        self._cast: _InputCast | None = None
        parameters = inspect.signature(module.forward).parameters
        is_variadic = any(
            parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters.values()
        )
        if structure == "dict":
            self._unpacks_inputs = is_variadic or set(self._names) <= set(parameters)
        else:
            self._unpacks_inputs = structure == "tuple" and (is_variadic or len(parameters) >= len(self._names))

    def forward(self, *tensors: Tensor) -> Any:
        with _disable_attention_fast_path():
            return self._call_module(tensors, self._cast) if self._cast else self._select_cast_and_call(tensors)

    def _select_cast_and_call(self, tensors: tuple[Tensor, ...]) -> Any:
        """Keep the first cast that `module` accepts, and return its outputs. If none is, raise the first error."""
        dtypes = [parameter.dtype for parameter in self.parameters() if parameter.is_floating_point()]
        casts = [_InputCast(), *(_InputCast(dtype, flag) for flag in (False, True) for dtype in dict.fromkeys(dtypes))]
        errors: dict[tuple[torch.dtype, ...], Exception] = {}
        for cast in casts:
            input_dtypes = tuple(cast.apply(tensor).dtype for tensor in tensors)
            if input_dtypes in errors:
                continue
            try:
                outputs = self._call_module(tensors, cast)
            except Exception as error:
                errors[input_dtypes] = error
            else:
                self._cast = cast
                return outputs
        (_, first_error), *others = errors.items()
        for input_dtypes, other_error in others:
            first_error.add_note(f"With inputs cast to {', '.join(map(str, input_dtypes))}: {other_error}")
        raise first_error

    def _call_module(self, tensors: tuple[Tensor, ...], cast: _InputCast) -> Any:
        inputs = unflatten_inputs(self._structure, dict(zip(self._names, map(cast.apply, tensors), strict=True)))
        if not self._unpacks_inputs:
            outputs = self.module(inputs)
        elif self._structure == "dict":
            outputs = self.module(**inputs)
        else:
            outputs = self.module(*inputs)
        return getattr(outputs, "logits", outputs)  # Hugging Face models return an output object


def get_state(module: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers by name. Unlike `state_dict`, it includes non-persistent buffers."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def list_frozen_names(module: nn.Module) -> list[str]:
    """Return the names of the large tensors that get no gradient, such as the weights of a pretrained backbone."""
    state = get_state(module)
    return [name for name, tensor in state.items() if not tensor.requires_grad and tensor.nbytes >= _MIN_FROZEN_BYTES]


@torch.no_grad()
def set_state(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load parameters and buffers by the names that `get_state` gives them."""
    state = get_state(module)
    for name, tensor in tensors.items():
        if isinstance(state[name], nn.Parameter):
            state[name].copy_(tensor)
        else:  # a buffer may be an expanded view, which cannot be written in place
            state[name].data = tensor.to(state[name].device, state[name].dtype)


def export_graph(network: FlatInputs, examples: Iterable[Array], omitted_names: Collection[str] = ()) -> bytes:
    """Export `network` in evaluation mode with a dynamic batch size. `examples` must have at least two rows.

    The tensors in `omitted_names` become meta tensors, which have no data. `load_program` fills them.
    """
    tensors = tuple(map(torch.tensor, examples))
    with torch.no_grad():
        network.cpu().eval()(*tensors)  # initializes lazy layers, and selects the input cast
    with _suppress_torch_warnings():
        dynamic_shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),)
        program = torch.export.export(network, tensors, dynamic_shapes=dynamic_shapes)
        _remove_weights(program, omitted_names)
        program.example_inputs = None  # they would be pickled, and contain the user's data
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local paths
        archive = io.BytesIO()
        torch.export.save(program, archive)
    return archive.getvalue()


def _remove_weights(program: torch.export.ExportedProgram, names: Collection[str]) -> None:
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if name in names and isinstance(tensor, Tensor):
                placeholder = torch.empty_like(tensor, device="meta")
                is_parameter = isinstance(tensor, nn.Parameter)
                tensors[name] = nn.Parameter(placeholder, requires_grad=False) if is_parameter else placeholder


@contextmanager
def _disable_attention_fast_path() -> Iterator[None]:
    """Make `TransformerEncoder` compute what its exported graph does. Its fast path zeroes padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def _suppress_torch_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
