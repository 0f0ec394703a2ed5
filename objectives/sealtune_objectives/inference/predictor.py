"""Runs a `Model`: raw rows in, predictions out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .collation import Collator
from .encoder import Encoder, convert_table
from .encoding import iter_encoded_rows
from .members import load_member
from .model import CODE_DIRECTORY, DecisionRule, Model, Preprocessor, Schema
from .network import Array, softmax
from .raw_columns import build_feature_frame
from .reading import read_rows
from .schema import Label
from .tensors import (
    TensorRows,
    conform_tensors,
    iter_chunks,
    scale_tensors,
    unflatten_inputs,
)

_MAX_CELLS_PER_CHUNK = 1_000_000


class Predictor:
    """A model with its members loaded."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.map_chunks: Callable[..., Iterable[Array]] = map
        """Applies a function to the chunks of the rows, in order."""
        self._logit_functions = [load_member(member.kind, member.parameters) for member in model.members]
        self._encoder = model.encoder and Encoder(model.encoder, model.collate_fn)
        heads = model.without_encoder() if model.encoder else model
        self._member_schema = heads.schema
        self._collator = heads.collate_fn and Collator(model.schema.inputs, heads.collate_fn)

    @classmethod
    def from_directory(cls, directory: Path) -> "Predictor":
        return cls(Model.from_files(read_files(directory)))

    def predict(self, rows: Any) -> pd.DataFrame:
        """Return a `prediction` column with the user's labels, and a `probability_<label>` column for each class."""
        model = self.model
        predictions = build_prediction_frame(self.predict_logits(rows), model.decision_rule, model.schema.classes)
        return predictions.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else predictions

    def predict_logits(self, rows: Any) -> Array:
        """Return the weighted mean of the members' logits, `[row, class]`."""
        schema = self._member_schema
        if self._encoder:
            rows = self.encode_rows(rows)
        chunks = [np.zeros((0, len(schema.classes)), np.float32)]
        if self._collator:
            chunks += self._collator.map_batches(self._compute_mean_logits, rows)
        else:
            chunks += self.map_chunks(self._compute_mean_logits, iter_typed_chunks(schema, rows))
        logits = np.concatenate(chunks, dtype=np.float32)
        if len(invalid_rows := np.flatnonzero(~np.isfinite(logits).all(axis=1))):
            raise ValueError(f"The model's logits for row {invalid_rows[0]} are not finite. Check it for NaN values.")
        return logits

    def encode_rows(self, rows: Any) -> Array:
        """Return the outputs of the model's encoder."""
        assert self._encoder
        if self.model.schema.input_kind == "table":
            rows = convert_table(read_rows(self.model.schema.inputs, rows), bool(self.model.collate_fn))
        features = self._encoder.encode_rows(rows)
        return features.reshape(len(features), *self._member_schema.inputs["parts"][0]["shape"])

    def _compute_mean_logits(self, chunk: Any) -> Array:
        logits: list[Array] = []
        preprocessors = (member.preprocessor for member in self.model.members)
        for _, group in groupby(preprocessors, key=lambda preprocessor: id(preprocessor.config)):
            for inputs in iter_member_inputs(self._member_schema, list(group), chunk):
                logits.append(self._logit_functions[len(logits)](inputs))
        weights = np.array([member.weight for member in self.model.members], np.float32)
        return np.asarray(np.average(logits, axis=0, weights=weights))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # the loaded members are closures, which cannot be pickled


def read_files(directory: Path) -> dict[str, bytes]:
    paths = [*directory.iterdir(), *directory.glob(f"{CODE_DIRECTORY}/*.py")]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def build_prediction_frame(logits: Array, decision_rule: DecisionRule, classes: list[Label]) -> pd.DataFrame:
    labels = pd.Series([label["value"] for label in classes])
    columns = {"prediction": labels.array.take(decision_rule.predict_classes(logits))}
    for label, probabilities in zip(classes, softmax(logits).T, strict=True):
        columns[f"probability_{label['text']}"] = probabilities
    return pd.DataFrame(columns)


def iter_typed_chunks(schema: Schema, rows: Any) -> Iterator[Any]:
    """Yield `rows` in chunks, with the training types: DataFrames for a table, and named arrays for tensors."""
    if schema.input_kind == "tensors":
        tensors = TensorRows(rows, n_inputs=len(schema.inputs["parts"]))
        for indices in iter_chunks(schema.inputs, np.arange(len(tensors))):
            yield conform_tensors(schema.inputs, tensors.take(indices))
    else:
        frame = read_rows(schema.inputs, rows)
        chunk_size = max(_MAX_CELLS_PER_CHUNK // max(frame.shape[1], 1), 1)
        for start in range(0, len(frame), chunk_size):
            yield frame[start : start + chunk_size]


def iter_member_inputs(schema: Schema, preprocessors: Sequence[Preprocessor], chunk: Any) -> Iterator[Any]:
    """Yield the inputs for each of `preprocessors`, which share one config. Each item may overwrite the previous."""
    kind, config = preprocessors[0].kind, preprocessors[0].config
    if kind == "encoded_table":
        return iter_encoded_rows(config, chunk, [preprocessor.target_encoding_index for preprocessor in preprocessors])
    if kind == "feature_frame":
        return repeat(build_feature_frame(config, chunk), len(preprocessors))
    return repeat(unflatten_inputs(schema.inputs["structure"], scale_tensors(config, chunk)), len(preprocessors))
