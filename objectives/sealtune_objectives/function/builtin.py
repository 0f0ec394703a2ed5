"""The built-in fit functions. With their default params they are a study's baselines."""

import math
import warnings
from typing import Any

from sealtune_objectives.learner import Params

_MAX_LEVELS = 255
_MAX_TREES = 1500


def fit_linear(params: Params, train: Any, validation: Any) -> Any:
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(
        _make_clipping_pipeline(), SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler()
    )
    categories = OneHotEncoder(handle_unknown="ignore", max_categories=_MAX_LEVELS)
    model = make_pipeline(
        _make_column_transformer(train.inputs, numbers, categories), LogisticRegression(C=params["C"], max_iter=200)
    )
    with warnings.catch_warnings(action="ignore"):
        return model.fit(train.inputs, train.labels, logisticregression__sample_weight=_normalize_weights(train))


def fit_trees(params: Params, train: Any, validation: Any) -> Any:
    """Fit gradient-boosted trees, with early stopping on the validation rows as for a network."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder

    categories = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=math.nan, max_categories=_MAX_LEVELS)
    columns = _make_column_transformer(train.inputs, _make_clipping_pipeline(), categories)
    inputs = columns.fit_transform(train.inputs)
    category_slice = columns.output_indices_["categories"]
    trees = HistGradientBoostingClassifier(
        **params,
        max_iter=_MAX_TREES // int(train.labels.max()),  # each iteration grows a tree for every class
        categorical_features=list(range(category_slice.start, category_slice.stop)) or None,
        early_stopping=True,
        random_state=train.seed,
    )
    trees.fit(
        inputs,
        train.labels,
        _normalize_weights(train),
        X_val=columns.transform(validation.inputs),
        y_val=validation.labels,
        sample_weight_val=_normalize_weights(validation),
    )
    for train_score, val_score in zip(trees.train_score_[1:], trees.validation_score_[1:], strict=True):
        train.report(loss=-train_score)
        validation.report(loss=-val_score)
    return make_pipeline(columns, trees)


def _normalize_weights(rows: Any) -> Any:
    """Scale the weights to a mean of 1, because their unit would change the strength of the regularization."""
    return None if rows.weights is None else rows.weights / rows.weights.mean()


def _make_column_transformer(inputs: Any, numbers: Any, categories: Any) -> Any:
    """Apply `numbers` to number and date columns, and `categories` to category columns. Text columns are dropped."""
    from sklearn.compose import ColumnTransformer

    if not hasattr(inputs, "select_dtypes"):
        return ColumnTransformer([("numbers", numbers, list(range(inputs.shape[1]))), ("categories", categories, [])])
    transformers = [
        ("numbers", numbers, list(inputs.select_dtypes("number"))),
        ("dates", numbers, list(inputs.select_dtypes("datetime"))),
        ("categories", categories, list(inputs.select_dtypes("category"))),
    ]
    return ColumnTransformer(transformers)


def _make_clipping_pipeline() -> Any:
    """Return a transformer that clips infinities. It holds no custom function, so that skops can serialize it."""
    import numpy as np
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    to_float64 = FunctionTransformer(np.asarray, kw_args={"dtype": "float64"})
    return make_pipeline(to_float64, FunctionTransformer(np.clip, kw_args={"a_min": -1e30, "a_max": 1e30}))


BUILTIN_FIT_FUNCTIONS = {"linear": fit_linear, "trees": fit_trees}
