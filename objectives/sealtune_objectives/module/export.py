"""Checking and exporting a user's own network."""

import io
import logging
import warnings

import numpy as np
import torch
from torch import nn

from sealtune_objectives.inference.program import LOGIT_CORRECTION, load_program, module_logits
from sealtune_objectives.module.builder import Builder
from sealtune_objectives.space import Params


def export_program(network: Builder, params: Params) -> bytes:
    """The network's evaluation-mode graph, for any batch size. Its weights are placeholders."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        module = network.build(params).cpu().eval()
        example = (torch.zeros(3, *network.input_shape),)
        program = torch.export.export(module, example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    program.example_inputs = None  # they would be pickled
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's paths
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return archive.getvalue()


def find_flaw(network: Builder, params: dict[str, object], norms: tuple[str, ...]) -> str | None:
    """Why the network could not be trained or shipped, if it could not."""
    logging.getLogger("torch").setLevel(logging.ERROR)
    rows = torch.randn(5, *network.input_shape, generator=torch.Generator().manual_seed(0))
    n_outputs, dropout = network.n_outputs, params["dropout"]
    for norm in norms:
        doing = f"build({network.input_shape}, {n_outputs}, {dropout:g}, {norm!r})"
        try:
            module = network.build(params | {"norm": norm})
            if not isinstance(module, nn.Module):
                return f"{doing} returned {type(module).__name__}, not an nn.Module"
            doing = f"training the result of {doing} on a batch of shape {tuple(rows.shape)}"
            outputs = module.cpu().train()(rows)
            shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            if shape != (len(rows), n_outputs) and not (n_outputs == 1 and shape == (len(rows),)):
                return f"{doing} gave {shape}, not logits of shape {(len(rows), n_outputs)}"
            if not outputs.requires_grad:
                return f"{doing} gave outputs that depend on no trainable parameter"
            outputs.sum().backward()
            doing, correction = f"evaluating the network with norm {norm!r}", np.zeros(n_outputs, np.float32)
            together = module_logits(module.eval(), rows, correction)
            if not np.allclose(together[:1], module_logits(module, rows[:1], correction), atol=1e-4):
                return f"{doing} is random or mixes rows: use nn.Dropout, and batch_first=True in recurrent layers"
            if norm == norms[0]:
                doing = "exporting the network with torch.export, which ships it without pickle,"
                weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()} | {
                    LOGIT_CORRECTION: correction
                }
                shipped = load_program(export_program(network, params | {"norm": norm}), weights, network.input_shape)
                if not all(np.allclose(shipped(rows[:n].numpy()), together[:n], atol=1e-4) for n in (1, len(rows))):
                    return f"{doing} changed its outputs: keep all its state in parameters and buffers"
        except Exception as error:
            return f"{doing} raised {type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
    return None
