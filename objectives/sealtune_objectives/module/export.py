"""Stores the structure of a user's network without its weights: as a graph or, with a `collate_fn`, as a pickle."""

from collections.abc import Collection

import numpy as np
import torch

from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.network import LOGIT_CORRECTION, apply_logit_correction
from sealtune_objectives.inference.program import compute_module_logits
from sealtune_objectives.learner import Params, TrialModels
from sealtune_objectives.module.recipe import widen_trainable_weights
from sealtune_objectives.module.task import ExportedNetwork, Task
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.graph import FlatInputs, export_graph, get_state, set_state
from sealtune_objectives.serialization.pickled_models import DATA_HINT, DataInPickleError, dump_by_value, dump_model
from sealtune_objectives.training.sequential import preserve_random_state, seed_libraries
from sealtune_objectives.user_errors import describe_error

_EXPORT_SEED = 0
_CHECKED_ROW_COUNT, _LOGIT_TOLERANCE = 16, 0.02


def export_trial(task: Task, trial: TrialModels) -> ExportedNetwork | str:
    """Export the network of `trial`. Return the cause if `network` no longer builds the one that was trained."""
    weights = dict(trial.models[0].parameters.tensors)
    correction = weights.pop(LOGIT_CORRECTION)
    rows = task.problem.folds[0].validation[:_CHECKED_ROW_COUNT]
    with preserve_random_state():
        try:
            network = build_for_export(task, trial.params)
            exported = export_network(task, network, weights)
            if missing_names := weights.keys() - get_state(network).keys():
                return f"it lacks the tensor {min(missing_names)!r}"
            set_state(network, {name: torch.tensor(array) for name, array in weights.items()})
            batches = [compute_module_logits(network, inputs.values()) for inputs in task.iter_model_inputs(rows)]
        except Exception as error:  # the user's code can raise anything
            return f"it raises {describe_error(error)}"
    actual, expected = apply_logit_correction(np.concatenate(batches), correction), trial.logits[: len(rows)]
    if not np.allclose(actual, expected, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE):
        return f"its logits differ by up to {np.abs(actual - expected).max():.2g}"
    return exported


def build_for_export(task: Task, params: Params) -> FlatInputs:
    """Return a new network in evaluation mode.

    A module could cache its inputs, so it is run on rows only if it has lazy layers to initialize.
    """
    builder = task.builder
    function = builder.load_functions()["network"]
    seed_libraries(_EXPORT_SEED)
    module = widen_trainable_weights(builder.build(function, params))
    network = FlatInputs(module, builder.structure, builder.shapes).cpu().eval()
    if any(map(torch.nn.parameter.is_lazy, get_state(network).values())):
        compute_module_logits(network, task.load_examples().values())
    return network


def export_network(task: Task, network: FlatInputs, stored_names: Collection[str]) -> ExportedNetwork:
    """Export `network` without the tensors in `stored_names`. A graph would fix the shapes of collated inputs."""
    examples = task.load_examples().values()
    weights = {name: tensor for name, tensor in get_state(network).items() if name in stored_names}
    pickled_model = dump_model(network.module, weights)
    if not task.collated:
        graph = Parameters(payload=export_graph(network, examples, stored_names), options={"packages": ["torch"]})
        return ExportedNetwork("torch_export", graph, pickled_model)
    try:
        row_texts = None if task.allow_pickle else ()
        parameters = dump_by_value(network, lambda: compute_module_logits(network, examples), weights, row_texts)
    except DataInPickleError as error:
        raise LearnerError(f"it cannot be stored, because {error}. {DATA_HINT}.") from None
    return ExportedNetwork("pickled_module", parameters, pickled_model)
