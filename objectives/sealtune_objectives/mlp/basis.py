"""The piecewise-linear basis from which a network learns the embedding of each numeric feature. It uses no labels."""

from dataclasses import dataclass

import numpy as np

from sealtune_objectives.datasets.encoded_problem import EncodedProblem, compute_quantile_knots
from sealtune_objectives.inference.network import Array

_MAX_SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 2_000_000, 2_000
# Each entry is (maximum embedded features, knots per feature, embedding size). Wide tables get smaller embeddings.
_SIZES_BY_FEATURE_COUNT = ((128, 32, 6), (512, 8, 4), (np.inf, 4, 2))
_KNOT_DECIMALS = 6  # closer knots would make ramps too steep for float32
# Ramps in the tails have low variance, and a feature with few distinct values has few ramps. Both would train slowly,
# so each ramp, and then each feature's set of ramps, is partially rescaled toward the typical variance.
_RAMP_VARIANCE, _RAMP_POWER = 1 / 6, 0.25
_FEATURE_VARIANCE, _FEATURE_POWER = 5.3, 0.3


@dataclass(frozen=True)
class Basis:
    """The basis functions of the embedded features, and the centering of the other features.

    Function `k` of a feature `x` is `(clip(x, lower[k], upper[k]) - center[k]) * scale[k]`. Function 0 is linear in
    `x`, and every other function is a ramp between two knots. These four arrays have shape `[feature, function]`.
    """

    lower: Array
    upper: Array
    center: Array
    scale: Array
    embedded: Array
    """The indices of the embedded features."""
    passthrough: Array
    """The indices of the passthrough features, which are not embedded: binary features and target encodings."""
    passthrough_center: Array
    passthrough_scale: Array
    embedding_size: int

    @classmethod
    def fit(cls, problem: EncodedProblem, embeds_numbers: bool = True) -> "Basis":
        n_rows, n_inputs = problem.features.shape
        sample = problem.features[:: n_rows // max(_MAX_SAMPLE_CELLS // n_inputs, _MIN_SAMPLE_ROWS) + 1].copy()
        if problem.target_encodings:
            sample[:, problem.target_encodings.columns] = 0  # target encodings are derived from labels
        is_embedded = ((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).any(axis=0) & embeds_numbers
        embedded, has_embedded = _select_nonempty(is_embedded)
        passthrough, has_passthrough = _select_nonempty(~is_embedded)
        n_knots, embedding_size = next(
            sizes for max_features, *sizes in _SIZES_BY_FEATURE_COUNT if len(embedded) <= max_features
        )
        lower, upper, center, scale = np.stack(
            [_fit_basis_functions(sample[:, index], n_knots) for index in embedded], axis=1
        )
        passthrough_center = sample[:, passthrough].mean(axis=0, dtype=np.float64).astype(np.float32)
        passthrough_scale = np.full(len(passthrough), has_passthrough, np.float32)
        return cls(
            lower,
            upper,
            center,
            scale * has_embedded,
            embedded,
            passthrough,
            passthrough_center,
            passthrough_scale,
            embedding_size,
        )

    @property
    def n_inputs(self) -> int:
        """The input size of the first hidden layer."""
        return len(self.embedded) * self.embedding_size + len(self.passthrough)

    def tabulate_embedding(self, weight: Array, bias: Array) -> dict[str, Array]:
        """Convert an embedding to the lookup tables that `inference.network` evaluates.

        `weight` has shape `[feature, embedding_size, function]`, and `bias` has shape `[feature, embedding_size, 1]`.
        """
        knots = np.concatenate([self.lower[:, 1:], self.upper[:, -1:]], axis=1)
        starts = np.concatenate([knots[:, :1], knots], axis=1)
        lower, upper, center, scale = (
            array[:, :, None].astype(np.float64) for array in (self.lower, self.upper, self.center, self.scale)
        )
        values = weight @ ((starts[:, None].clip(lower, upper) - center) * scale) + bias
        scaled_weight = weight * self.scale[:, None]
        slopes = scaled_weight[:, :, :1] + np.pad(scaled_weight[:, :, 1:], ((0, 0), (0, 0), (1, 1)))
        return {
            "embedding.starts": starts,
            "embedding.values": values.transpose(1, 0, 2).astype(np.float32),
            "embedding.slopes": slopes.transpose(1, 0, 2).astype(np.float32),
            "embedding.inputs": self.embedded,
            "plain.inputs": self.passthrough,
        }


def _select_nonempty(is_selected: Array) -> tuple[Array, bool]:
    """Return the indices where `is_selected` is true, and whether there are any.

    No tensor may be empty, so an empty selection gives the placeholder index 0, which the caller scales by zero.
    """
    if is_selected.any():
        return np.flatnonzero(is_selected), True
    return np.zeros(1, np.int64), False


def _fit_basis_functions(values: Array, n_knots: int) -> Array:
    """Return the lower bounds, upper bounds, centers and scales of one feature's functions, as `[4, n_knots]`.

    Functions beyond the feature's last knot have scale zero.
    """
    values = values.astype(np.float64)
    knots = compute_quantile_knots(values.round(_KNOT_DECIMALS), n_knots)
    knots = np.pad(knots, (0, n_knots - len(knots)), mode="edge").astype(np.float32)
    lower = np.append(-np.inf, knots[:-1])
    upper = np.append(np.inf, knots[1:])
    clipped = values.clip(lower[:, None], upper[:, None])
    widths = np.diff(knots)
    slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 0)
    variances = clipped[1:].var(axis=1) * slopes**2
    height = (variances / _RAMP_VARIANCE + 1e-2) ** -_RAMP_POWER
    height *= ((variances * height**2).sum() / _FEATURE_VARIANCE + 1e-3) ** -_FEATURE_POWER
    return np.array([lower, upper, clipped.mean(axis=1), np.append(1, slopes * height)], np.float32)
