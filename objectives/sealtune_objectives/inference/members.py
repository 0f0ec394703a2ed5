"""One loader for each kind of member. A loader imports only the library of its own kind."""

import copy
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from .model import MemberKind, Parameters
from .network import LOGIT_CORRECTION, Array, apply_logit_correction, compute_mlp_logits
from .raw_columns import InputFormat, apply_fallbacks, convert_to_matrix
from .tensors import flatten_inputs

LogitFunction = Callable[[Any], Array]
"""Maps preprocessed inputs to logits `[row, class]`."""

_MIN_PROBABILITY = 1e-9


def load_member(kind: MemberKind, parameters: Parameters) -> LogitFunction:
    return adapt_inputs(_LOADERS[kind](parameters), cast(InputFormat, parameters.options))


def adapt_inputs(model: LogitFunction, input_format: InputFormat) -> LogitFunction:
    """Return a function that converts its inputs to `input_format`, and passes them to `model`."""

    def compute_logits(inputs: Any) -> Array:
        if "columns" in input_format:
            inputs = inputs[input_format["columns"]]
        if "fallbacks" in input_format:
            inputs = apply_fallbacks(inputs, input_format["fallbacks"])
        return model(convert_to_matrix(inputs) if input_format.get("takes_matrix") else inputs)

    return compute_logits


def wrap_classifier(predict_proba: Callable[[Any], Any]) -> LogitFunction:
    # A user's pipeline may modify its input, which the other members share.
    return lambda inputs: convert_probabilities_to_logits(predict_proba(copy.deepcopy(inputs)))


def wrap_module(module: Any) -> LogitFunction:
    from .program import compute_module_logits

    return lambda inputs: compute_module_logits(module, to_module_inputs(inputs))


def to_module_inputs(inputs: Any) -> list[Array]:
    return [convert_to_matrix(inputs)] if isinstance(inputs, pd.DataFrame) else list(flatten_inputs(inputs).values())


def convert_probabilities_to_logits(probabilities: Any) -> Array:
    """Return logits `[row, class]`. A single column is the positive class. Of two classes, class 0 has logit 0."""
    values = np.asarray(probabilities, np.float64).reshape(len(probabilities), -1)
    if not ((values >= 0) & (values <= 1 + 1e-6)).all():
        raise ValueError(f"The model's probabilities must lie in [0, 1], got {values.min()} to {values.max()}.")
    if values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    logits = np.log(values.clip(_MIN_PROBABILITY))
    if logits.shape[1] == 2:
        logits -= logits[:, :1].copy()
    return np.asarray(logits, np.float32)


def load_pickle(parameters: Parameters) -> Any:
    """Unpickle the payload of `parameters`, with its tensors as the weights that the pickle leaves out."""
    expected, actual = parameters.options.get("python"), "{}.{}".format(*sys.version_info)
    if expected not in (None, actual):
        raise ValueError(
            f"The model holds code that was pickled under Python {expected}, which Python {actual} cannot run. Load "
            f"it under Python {expected}."
        )
    return WeightUnpickler(parameters.payload, parameters.tensors).load()


class WeightUnpickler(pickle.Unpickler):
    """Loads a pickle that refers to tensors by their names in `weights`."""

    def __init__(self, content: bytes, weights: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._weights = weights
        self._tensors: dict[str, Any] = {}  # tied weights stay one object

    def persistent_load(self, reference: Any) -> Any:
        from .program import create_weight

        name, *properties = reference
        if name not in self._tensors:
            self._tensors[name] = create_weight(self._weights[name], *properties)
        return self._tensors[name]


def _load_mlp(parameters: Parameters) -> LogitFunction:
    return lambda inputs: compute_mlp_logits(parameters.tensors, inputs.reshape(len(inputs), -1))


def _load_torch_export(parameters: Parameters) -> LogitFunction:
    from .program import load_program

    return _correct_logits(wrap_module(load_program(parameters.payload, parameters.tensors)), parameters)


def _load_lightgbm(parameters: Parameters) -> LogitFunction:
    import lightgbm

    booster = lightgbm.Booster(model_str=parameters.payload.decode())
    return wrap_classifier(booster.predict)


def _load_xgboost(parameters: Parameters) -> LogitFunction:
    import xgboost

    classifier = xgboost.XGBClassifier(enable_categorical=True, **parameters.options.get("arguments", {}))
    classifier.load_model(bytearray(parameters.payload))
    return wrap_classifier(classifier.predict_proba)


def _load_skops(parameters: Parameters) -> LogitFunction:
    import skops.io

    classifier = skops.io.loads(parameters.payload, trusted=parameters.options["trusted_types"])
    return wrap_classifier(classifier.predict_proba)


def _load_pickle(parameters: Parameters) -> LogitFunction:
    classifier = load_pickle(parameters)
    return wrap_classifier(getattr(classifier, "predict_proba", None) or classifier.predict)  # LightGBM's Booster


def _load_pickled_module(parameters: Parameters) -> LogitFunction:
    return _correct_logits(wrap_module(load_pickle(parameters)), parameters)


def _correct_logits(model: LogitFunction, parameters: Parameters) -> LogitFunction:
    if (correction := parameters.tensors.get(LOGIT_CORRECTION)) is None:
        return model
    return lambda inputs: apply_logit_correction(model(inputs), correction)


_LOADERS: dict[MemberKind, Callable[[Parameters], LogitFunction]] = {
    "mlp": _load_mlp,
    "torch_export": _load_torch_export,
    "lightgbm": _load_lightgbm,
    "xgboost": _load_xgboost,
    "skops": _load_skops,
    "pickle": _load_pickle,
    "pickled_module": _load_pickled_module,
}
