"""The model as a value: what is stored, digested, tested and served."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from .network import Array, Weights, predict_classes
from .schema import Label

MODEL_FORMAT = 4
DESCRIPTION_FILE = "model.json"
CODE_DIRECTORY = "code"
_TENSOR_FILE = "members.safetensors"
_SHARED_PARTS = ("collate_fn", "encoder")

InputKind = Literal["table", "tensors"]
PreprocessorKind = Literal["encoded_table", "feature_frame", "tensors"]
MemberKind = Literal["mlp", "torch_export", "lightgbm", "xgboost", "skops", "pickle", "pickled_module"]


@dataclass(frozen=True)
class Schema:
    """The inputs that a model accepts and the classes that it predicts."""

    input_kind: InputKind
    inputs: Any
    """A `TableSchema` or a `TensorSchema`, according to `input_kind`."""
    classes: list[Label]
    id_column: str | None = None


@dataclass(frozen=True)
class Preprocessor:
    """A transformation fitted on development rows. `kind` selects its branch of `iter_member_inputs`."""

    kind: PreprocessorKind
    config: Any
    """JSON values. Members that hold the same object share one pass over the rows."""
    target_encoding_index: int = 0
    """Which of the config's target encodings to apply. Each one was fitted on one member's training rows."""


@dataclass(frozen=True)
class Parameters:
    """What training learned: named tensors, a file in a library's own format, or both."""

    tensors: Weights = field(default_factory=dict)
    payload: bytes = b""
    options: dict[str, Any] = field(default_factory=dict)
    """JSON values for the loader: `packages` to install, the keys of `InputFormat`, and those of one library."""


@dataclass(frozen=True)
class Member:
    """One trained model. `kind` selects its loader in `members.py`."""

    kind: MemberKind
    preprocessor: Preprocessor
    parameters: Parameters
    weight: float = 1.0
    validation_fold: int | None = None
    """The fold whose validation rows it was not trained on, or None if it was trained on all development rows."""


@dataclass(frozen=True)
class DecisionRule:
    """Predicts the class with the largest sum of logit and offset."""

    offsets: list[float]

    def predict_classes(self, logits: Array) -> Array:
        return predict_classes(logits, np.array(self.offsets))


@dataclass(frozen=True)
class Model:
    """Its logits are the weighted mean of its members' logits."""

    schema: Schema
    members: tuple[Member, ...]
    decision_rule: DecisionRule
    inherited_digest: str | None = None
    """The digest of an upgraded model in its original format. Claims and registered versions refer to it."""
    code: Mapping[str, bytes] = field(default_factory=dict)
    """The source files that load and run it where it is deployed, by name."""
    collate_fn: Parameters | None = None
    """The user's function as a pickle, if `schema` has a collation."""
    encoder: Parameters | None = None
    """A pickled module that runs once for all members, whose preprocessors then get its outputs."""
    format: int = MODEL_FORMAT
    """The format that `code` reads."""

    @cached_property
    def digest(self) -> str:
        """Identifies everything that decides a prediction, including the threshold and the code."""
        if self.inherited_digest:
            return self.inherited_digest
        file_digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.to_files().items()}
        return hashlib.sha256(json.dumps(file_digests, sort_keys=True).encode()).hexdigest()

    @property
    def packages(self) -> list[str]:
        """The distributions that prediction needs."""
        parts = [*(member.parameters for member in self.members), self.collate_fn, self.encoder]
        required = {name for part in parts if part for name in part.options.get("packages", ())}
        return sorted({"numpy", "pandas", "safetensors"} | required)

    @property
    def validation_folds(self) -> list[int]:
        return sorted({member.validation_fold for member in self.members if member.validation_fold is not None})

    def select_fold(self, fold_index: int) -> "Model":
        """Return the model of those members that were not trained on the validation rows of `fold_index`."""
        members = tuple(member for member in self.members if member.validation_fold == fold_index)
        return replace(self, members=members, inherited_digest=None)

    def without_encoder(self) -> "Model":
        """Return the model of the same members that takes the encoder's outputs."""
        assert self.encoder
        schema = Schema("tensors", self.encoder.options["outputs"], self.schema.classes)
        return replace(self, schema=schema, collate_fn=None, encoder=None)

    def to_files(self) -> dict[str, bytes]:
        """Return the content of each file by relative path. Shared configs, payloads and tensors are stored once."""
        configs: list[Any] = []
        payloads: list[bytes] = []
        members = []
        for member in self.members:
            preprocessor, parameters = member.preprocessor, member.parameters
            stored = {
                "preprocessor": vars(preprocessor) | {"config": _intern_value(configs, preprocessor.config)},
                "parameters": {
                    "payload": _intern_value(payloads, parameters.payload) if parameters.payload else None,
                    "options": parameters.options,
                },
            }
            members.append(vars(member) | stored)
        description = {
            "format": self.format,
            "schema": vars(self.schema),
            "members": members,
            "configs": configs,
            "decision_rule": asdict(self.decision_rule),
            "inherited_digest": self.inherited_digest,
        }
        files = {}
        for name in _SHARED_PARTS:
            if (part := getattr(self, name)) and part.payload:
                description[name] = part.options
                files[f"{name}.bin"] = part.payload
                files[f"{name}.safetensors"] = safetensors.numpy.save(part.tensors)
        tensors = flatten_weights([member.parameters.tensors for member in self.members])
        if self.format > 3:
            description["aliases"] = _remove_shared_tensors(tensors)
        return files | {
            DESCRIPTION_FILE: json.dumps(description, sort_keys=True).encode(),
            _TENSOR_FILE: safetensors.numpy.save(tensors),
            **{f"payload-{index}.bin": payload for index, payload in enumerate(payloads)},
            **{f"{CODE_DIRECTORY}/{name}": source for name, source in self.code.items()},
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Model":
        description = json.loads(files[DESCRIPTION_FILE])
        stored_tensors = safetensors.numpy.load(files[_TENSOR_FILE])
        stored_tensors |= {alias: stored_tensors[name] for alias, name in description.get("aliases", {}).items()}
        tensors = unflatten_weights(stored_tensors)
        members = []
        for index, stored in enumerate(description["members"]):
            config = description["configs"][stored["preprocessor"]["config"]]
            preprocessor = Preprocessor(**stored["preprocessor"] | {"config": config})
            payload_index = stored["parameters"]["payload"]
            payload = b"" if payload_index is None else files[f"payload-{payload_index}.bin"]
            parameters = Parameters(tensors.get(index, {}), payload, stored["parameters"]["options"])
            members.append(Member(**stored | {"preprocessor": preprocessor, "parameters": parameters}))
        decision_rule = DecisionRule(**description["decision_rule"])
        prefix = f"{CODE_DIRECTORY}/"
        code = {name.removeprefix(prefix): source for name, source in files.items() if name.startswith(prefix)}
        collate_fn, encoder = (
            Parameters(safetensors.numpy.load(files[f"{name}.safetensors"]), files[f"{name}.bin"], description[name])
            if name in description
            else None
            for name in _SHARED_PARTS
        )
        return cls(
            schema=Schema(**description["schema"]),
            members=tuple(members),
            decision_rule=decision_rule,
            inherited_digest=description["inherited_digest"],
            code=code,
            collate_fn=collate_fn,
            encoder=encoder,
            format=description["format"],
        )


def _remove_shared_tensors(tensors: Weights) -> dict[str, str]:
    """Remove duplicate references to one array from `tensors`. Return a map from removed name to kept name."""
    kept_names: dict[int, str] = {}
    names = {name: kept_names.setdefault(id(tensors[name]), name) for name in sorted(tensors)}
    aliases = {alias: name for alias, name in names.items() if alias != name}
    for alias in aliases:
        del tensors[alias]
    return aliases


def _intern_value(values: list[Any], value: Any) -> int:
    """Return the index of `value` in `values`, appending it if it is new."""
    if value not in values:
        values.append(value)
    return values.index(value)


def flatten_weights(models: list[Weights]) -> Weights:
    """Return the tensors as `"<model index>/<name>"`, in row-major order because safetensors ignores strides."""
    return {
        f"{index}/{name}": np.asarray(array, order="C")
        for index, weights in enumerate(models)
        for name, array in weights.items()
    }


def unflatten_weights(tensors: Weights) -> dict[int, Weights]:
    """Return the tensors by model index. A model without tensors has no entry."""
    models: dict[int, Weights] = defaultdict(dict)
    for key, array in tensors.items():
        index, _, name = key.partition("/")
        models[int(index)][name] = array
    return dict(models)
