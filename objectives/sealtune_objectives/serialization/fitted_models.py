"""Serialization of the model that a fit function returns, in its library's native format."""

import base64
import io
import math
import pickletools
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from sealtune_objectives.function.requirements import find_distributions, record_executed_modules
from sealtune_objectives.inference.members import to_module_inputs
from sealtune_objectives.inference.model import MemberKind, Parameters
from sealtune_objectives.learner import FoldModel
from sealtune_objectives.serialization.user_code import (
    CopyingPickler,
    is_user_module,
    list_user_modules,
    pickle_by_value,
)
from sealtune_objectives.training.originals import dump_original
from sealtune_objectives.user_errors import describe_error

PICKLE_HINT = "set `pickle=True` if you trust everyone who can write the model's files"
ORIGINAL_KEY = "original"
"""The option that carries the pickle for `load_models` from the worker to the export, which removes it."""
_PICKLE_HEADERS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_ZIP_HEADER = b"PK\x03\x04"


class SerializationError(Exception):
    """The model that a fit function returned cannot be scored or serialized."""


def as_classifier(fitted: Any) -> Any:
    """Convert an XGBoost `Booster`, which accepts no DataFrame, to an `XGBClassifier`. Return other models as is."""
    if (_get_library_name(fitted), type(fitted).__name__) != ("xgboost", "Booster"):
        return fitted
    classifier = sys.modules["xgboost"].XGBClassifier(enable_categorical=True)
    classifier.load_model(fitted.save_raw())
    return classifier


def get_predict_proba(fitted: Any) -> Callable[[Any], Any] | None:
    is_booster = (_get_library_name(fitted), type(fitted).__name__) == ("lightgbm", "Booster")
    return getattr(fitted, "predict" if is_booster else "predict_proba", None)


def get_feature_names(fitted: Any) -> list[Any]:
    """Return the column names that `fitted` recorded, as scikit-learn, XGBoost, LightGBM and CatBoost expose them."""
    if callable(getattr(fitted, "feature_name", None)):
        return list(fitted.feature_name())
    recorded = (getattr(fitted, attribute, None) for attribute in ("feature_names_in_", "feature_names_"))
    return next((list(names) for names in recorded if names is not None), [])


def get_fitted_columns(fitted: Any, columns: Iterable[Any]) -> list[Any]:
    """Return the `columns` that `fitted` was fitted on, in its order, or an empty list if any is missing."""
    names = get_feature_names(fitted)
    columns_by_name = {str(name).replace(" ", "_"): name for name in columns}  # LightGBM replaces spaces
    columns_by_name |= {name: name for name in columns}
    return [columns_by_name[name] for name in names] if columns_by_name.keys() >= set(names) else []


def is_module(fitted: Any) -> bool:
    return "torch" in sys.modules and isinstance(fitted, sys.modules["torch"].nn.Module)


def serialize_model(fitted: Any, example: Any, predict: Callable[[Any], Any], allow_pickle: bool) -> FoldModel:
    """Serialize `fitted`, which is a classifier or a `LogitNetwork`.

    `example` holds the inputs of at least two rows, and `predict` passes such inputs to `fitted`.
    """
    if allow_pickle:
        try:
            model = _serialize_with_pickle(fitted)
        except Exception as error:
            if not is_module(fitted):
                raise SerializationError(f"its model cannot be pickled ({describe_error(error)})") from error
            model = _serialize_natively(fitted, example)  # a parametrized module can be exported, but not pickled
    else:
        try:
            model = _serialize_natively(fitted, example)
        except SerializationError:
            raise
        except Exception as error:
            raise SerializationError(
                f"its model cannot be stored without pickle ({describe_error(error)}). Change it, or {PICKLE_HINT}"
            ) from error
        if _contains_pickle(model.parameters.payload):
            raise SerializationError(f"its model pickles a part of its own state. Return another, or {PICKLE_HINT}")
    if model.kind in ("skops", "pickle", "pickled_module"):  # these kinds may call any library
        options = model.parameters.options
        executed = find_distributions(record_executed_modules(lambda: predict(example)))
        options["packages"] = sorted({*options["packages"], *executed})
    if model.kind not in ("skops", "pickle"):  # these restore the object itself
        returned, weights = (fitted.module, fitted.state_dict(keep_vars=True)) if is_module(fitted) else (fitted, {})
        model.parameters.options[ORIGINAL_KEY] = base64.b64encode(dump_original(returned, weights)).decode()
    return model


def _serialize_natively(fitted: Any, example: Any) -> FoldModel:
    if is_module(fitted):
        from sealtune_objectives.serialization.graph import export_module, serialize_program

        program = serialize_program(export_module(fitted, to_module_inputs(example)))
        return _build_fold_model("torch_export", program, ["torch"])
    serializers = {"lightgbm": _serialize_lightgbm, "xgboost": _serialize_xgboost}
    return serializers.get(_get_library_name(fitted), _serialize_with_skops)(fitted)


def _serialize_lightgbm(fitted: Any) -> FoldModel:
    text = getattr(fitted, "booster_", fitted).model_to_string()  # it ends at the best iteration
    return _build_fold_model("lightgbm", text.encode(), ["lightgbm"])


def _serialize_xgboost(fitted: Any) -> FoldModel:
    """Serialize an `XGBClassifier`. `missing` is the only parameter of prediction that XGBoost's file omits."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.ubj"
        fitted.save_model(path)
        payload = path.read_bytes()
    has_missing_marker = fitted.missing is not None and not math.isnan(fitted.missing)
    arguments = {"missing": float(fitted.missing)} if has_missing_marker else {}
    return _build_fold_model("xgboost", payload, ["xgboost", "sklearn"], arguments=arguments)


def _serialize_with_skops(fitted: Any) -> FoldModel:
    import skops.io

    payload = skops.io.dumps(fitted)
    types = skops.io.get_untrusted_types(data=payload)
    if user_types := [name for name in types if is_user_module(name)]:
        raise SerializationError(
            f"its model contains user-defined code ({', '.join(user_types)}), which only pickle can serialize. "
            f"Build it from library classes, or {PICKLE_HINT}"
        )
    return _build_fold_model("skops", payload, ["skops", "sklearn", *types], trusted_types=types)


def _serialize_with_pickle(fitted: Any) -> FoldModel:
    """Pickle `fitted`. The user's and sealtune's code is pickled by value, so that the model loads without it."""
    own_packages = [sys.modules[name] for name in ("sealtune", "sealtune_objectives") if name in sys.modules]
    stream = io.BytesIO()
    pickler = _ModelPickler(stream)
    with pickle_by_value([*list_user_modules().values(), *own_packages]):
        pickler.dump(fitted)
    kind: MemberKind = "pickled_module" if is_module(fitted) else "pickle"
    return _build_fold_model(kind, stream.getvalue(), ["cloudpickle", *pickler.module_names])


class _ModelPickler(CopyingPickler):
    def persistent_id(self, value: Any) -> None:
        """Include memory-mapped arrays, whose files do not exist where the model is deployed."""

    def reducer_override(self, value: Any) -> Any:
        self.module_names.add(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))
        return super().reducer_override(value)


def _contains_pickle(content: bytes) -> bool:
    """Return whether `content` is a pickle, or an archive that holds one at any depth.

    skops stores whatever bytes `__getstate__` returns, such as skorch's output of `torch.save`, and `torch.export`
    pickles tensor subclasses and custom objects.
    """
    try:
        if content.startswith(_ZIP_HEADER):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return any(_contains_pickle(archive.read(name)) for name in archive.namelist())
        return content.startswith(_PICKLE_HEADERS) and any(list(pickletools.genops(content)))
    except (ValueError, zipfile.BadZipFile):  # raw numbers that begin like one of these formats
        return False


def _build_fold_model(kind: MemberKind, payload: bytes, module_names: Iterable[str], **options: Any) -> FoldModel:
    return FoldModel(
        kind, Parameters(payload=payload, options={"packages": find_distributions(module_names)} | options)
    )


def _get_library_name(fitted: Any) -> str:
    return str(type(fitted).__module__).partition(".")[0]
