"""The hyperparameters of each learner, with their default distributions. docs/concepts.md explains them."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sealtune.errors import InputError
from sealtune.settings import SPACE_VERSION, Settings, suggest_close_match
from sealtune.storage.functions import FunctionRegistry
from sealtune.tuning.search_space import FunctionSpace, SearchSpace, get_extremes
from sealtune.tuning.search_space import HyperparameterSpec as Spec
from sealtune_objectives.problem import DecayForm, choose_batch_size

_MIN_BATCH_NORM_SIZE = 16
_NORMS = CategoricalDistribution(("batch", "layer", "none"))
_DECAY_FORMS = CategoricalDistribution(("l2", "decoupled"))
_POSITIVE = FloatDistribution(1e-300, math.inf, log=True)
_DROPOUT_RATE = FloatDistribution(0.0, 0.999)
_EPOCH_COUNT = IntDistribution(1, 10_000)
_COUNT = IntDistribution(1, 1_000_000, log=True)
_BATCH_SIZE = IntDistribution(1, 1_000_000)


def _make_log_spec(default: float, low: float, high: float) -> Spec:
    return Spec(default, FloatDistribution(low, high, log=True), _POSITIVE)


# By `Settings.space_version`. A stored study rebuilds its space from its version's entry, so entries must not change.
_MODULE_L2_SPECS = {1: _make_log_spec(3e-4, 1e-5, 1e-3), 2: _make_log_spec(1e-3, 1e-5, 0.1)}
_BUILTIN_FIT_SPECS = {
    "linear": {"C": _make_log_spec(1.0, 1e-3, 1e2)},
    "trees": {
        "learning_rate": _make_log_spec(0.1, 0.03, 0.2),
        "max_leaf_nodes": Spec(31, IntDistribution(4, 64, log=True), _COUNT),
        "min_samples_leaf": Spec(20, IntDistribution(2, 80, log=True), _COUNT),
        "max_features": Spec(1.0, FloatDistribution(0.2, 1.0), FloatDistribution(0.001, 1.0)),
        "l2_regularization": _make_log_spec(1.0, 0.01, 30.0),
    },
}


def build_search_space(
    settings: Settings, training_row_count: int, functions: FunctionRegistry | None = None
) -> SearchSpace:
    """Return the search space of the learner that `settings` select. Raises `InputError` for an invalid `space`.

    If `space` is a function, the result can suggest params only with `functions`.
    """
    batch_size = choose_batch_size(settings.batch_size, training_row_count)
    if isinstance(settings.space, str):
        return _build_function_space(settings, settings.space, batch_size, functions)
    if settings.fit:
        return build_fit_space(settings.fit, settings.space)
    dimensions = dict(settings.space)
    decay_form = _parse_decay_form(dimensions.pop("decay_form", {"choices": ("l2",)}))
    specs = _get_module_specs(decay_form, settings.space_version)
    if settings.network and "batch_size" in dimensions:
        specs["batch_size"] = Spec(batch_size, None, _BATCH_SIZE)
        sizes = specs["batch_size"].build_distribution("batch_size", dimensions["batch_size"])
        batch_size = min(get_extremes(sizes))
    if batch_size < _MIN_BATCH_NORM_SIZE:
        dimensions["norm"] = _exclude_batch_norm(dimensions.get("norm", {"choices": _NORMS.choices}), batch_size)
    if settings.network:
        return SearchSpace.from_specs(specs, dimensions)
    _reject_custom_names(dimensions, _get_mlp_specs(decay_form))
    return SearchSpace.from_specs(_get_mlp_specs(decay_form), dimensions)


def build_fit_space(fit: str, dimensions: dict[str, Any]) -> SearchSpace:
    if fit in _BUILTIN_FIT_SPECS:
        _reject_custom_names(dimensions, _BUILTIN_FIT_SPECS[fit])
        return SearchSpace.from_specs(_BUILTIN_FIT_SPECS[fit], dimensions)
    space = SearchSpace.from_specs({}, dimensions)
    specs = _get_module_specs("l2")
    names = [
        name for name, distribution in REGULARIZATION_SPACE.items() if space.distributions.get(name) == distribution
    ]
    return replace(space, defaults=space.defaults | {name: specs[name].default for name in names})


def _build_function_space(
    settings: Settings, function_name: str, batch_size: int, functions: FunctionRegistry | None
) -> SearchSpace:
    base = build_search_space(settings.model_copy(update={"space": {}, "batch_size": batch_size}), 0)

    def check_params(params: dict[str, Any]) -> None:
        if base.specs and not settings.network:
            _reject_custom_names(params, base.specs)
        if settings.loss and params.get("class_weight", 1) != 1:
            raise InputError("`space.class_weight` applies only to the default loss, so it excludes `loss`.")
        if not settings.fit and params.get("decay_form", "l2") != "l2":
            raise InputError("A `space` function cannot set `decay_form`. For decoupled weight decay, use a dict.")
        trial_batch_size = params.get("batch_size", batch_size)
        if settings.network:
            Spec(batch_size, None, _BATCH_SIZE).check_value("space.batch_size", trial_batch_size)
        if not settings.fit and trial_batch_size < _MIN_BATCH_NORM_SIZE:
            _exclude_batch_norm({"choices": [(base.defaults | params)["norm"]]}, trial_batch_size)

    return FunctionSpace(
        {},
        base.defaults,
        (),
        base.specs,
        function_name=function_name,
        resolve_function=functions.resolve if functions else None,
        check_params=check_params,
        is_grid=settings.sampler == "grid",
    )


def _get_module_specs(decay_form: DecayForm, space_version: int = SPACE_VERSION) -> dict[str, Spec]:
    is_l2 = decay_form == "l2"
    return {
        "dropout": Spec(0.15, FloatDistribution(0.0, 0.5), _DROPOUT_RATE),
        "weight_decay": _MODULE_L2_SPECS[space_version] if is_l2 else _make_log_spec(0.1, 0.01, 3.0),
        "norm": Spec("batch", _NORMS, _NORMS),
        "patience": Spec(12, IntDistribution(10, 20), _EPOCH_COUNT),
        "learning_rate": Spec(2e-3, None, _POSITIVE),
        "class_weight": Spec(1.0, None, _POSITIVE),
        "decay_form": Spec(decay_form, None, _DECAY_FORMS),
    }


REGULARIZATION_SPACE = {
    name: _get_module_specs("l2")[name].distribution for name in ("dropout", "weight_decay", "norm", "patience")
}
"""The default distributions of `network`, as a `space` for a fit function. Trial 0 takes its defaults too."""


def _get_mlp_specs(decay_form: DecayForm) -> dict[str, Spec]:
    is_l2 = decay_form == "l2"
    return _get_module_specs(decay_form) | {
        "dropout": Spec(0.1, FloatDistribution(0.0, 0.25), _DROPOUT_RATE),
        "weight_decay": _make_log_spec(1e-4, 1e-5, 5e-4) if is_l2 else _make_log_spec(0.4, 0.05, 1.0),
        "norm": Spec("none", _NORMS, _NORMS),
        "patience": Spec(4, IntDistribution(3, 6), _EPOCH_COUNT),
        "learning_rate": Spec(0.01, None, _POSITIVE),
        "embedding_rate": _make_log_spec(0.6, 0.2, 2.5),
        "sparsity": _make_log_spec(0.01, 0.003, 0.15),
        "gate_penalty": _make_log_spec(5e-4, 1e-4, 3e-3),
    }


def _parse_decay_form(dimension: dict[str, Any]) -> DecayForm:
    choices = tuple(dimension.get("choices", ()))
    if choices not in (("l2",), ("decoupled",)):
        raise InputError(f"`space.decay_form` must be either 'l2' or 'decoupled', got {dimension}.")
    decay_form: DecayForm = choices[0]
    return decay_form


def _exclude_batch_norm(dimension: dict[str, Any], batch_size: int) -> dict[str, Any]:
    if "choices" not in dimension:
        return dimension
    if other_norms := tuple(norm for norm in dimension["choices"] if norm != "batch"):
        return {"choices": other_norms}
    raise InputError(f"Batch norm requires a batch size of at least {_MIN_BATCH_NORM_SIZE}, got {batch_size}.")


def _reject_custom_names(names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            hint = suggest_close_match(name, known_names) or " Custom hyperparameters require `network` or `fit`."
            raise InputError(f"`space.{name}` is not a hyperparameter of this model.{hint}")
