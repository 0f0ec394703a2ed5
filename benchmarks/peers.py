"""Gradient boosting baselines, evaluated with sealtune's protocol.

Each uses five folds with early stopping, the mean of the fold models' logits, and a tuned threshold. It runs on one
thread, and returns its test logits and its decision offsets.
"""

from collections.abc import Iterator

import lightgbm
import numpy as np
import optuna
import pandas as pd
from catboost import CatBoostClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold

from sealtune_objectives.inference.network import Array, predict_classes
from sealtune_objectives.scoring.decision import tune_offsets
from suite import Case

MAX_TREES, PATIENCE, LIGHTGBM_TRIALS = 1500, 50, 40
CATBOOST_PARAMS = {
    "learning_rate": 0.07,
    "iterations": MAX_TREES,
    "early_stopping_rounds": PATIENCE,
    "border_count": 128,
    "one_hot_max_size": 16,
    "max_ctr_complexity": 1,
    "thread_count": 1,
    "verbose": False,
    "allow_writing_files": False,
}
LIGHTGBM_PARAMS = {
    "objective": "binary",
    "num_threads": 1,
    "verbose": -1,
    "feature_pre_filter": False,
    "bagging_freq": 1,
}


def iter_folds(labels: pd.Series) -> Iterator[tuple[Array, Array]]:
    yield from StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels)


def fit_default_catboost(case: Case) -> tuple[Array, Array]:
    (features, labels), (test, _) = (
        case.split_features_and_labels(case.train),
        case.split_features_and_labels(case.test),
    )
    categories = list(features.select_dtypes("category"))
    for frame in (features, test):
        frame[categories] = frame[categories].astype(object).fillna("").astype(str)

    def predict_logits(model: CatBoostClassifier, rows: pd.DataFrame) -> Array:
        log_probabilities = model.predict_log_proba(rows)
        return np.asarray(log_probabilities - log_probabilities[:, :1])

    out_of_fold, test_logits = np.zeros((len(labels), labels.nunique())), []
    for train, validation in iter_folds(labels):
        model = CatBoostClassifier(cat_features=categories, **CATBOOST_PARAMS)
        held_out = features.iloc[validation], labels.iloc[validation]
        model.fit(features.iloc[train], labels.iloc[train], eval_set=held_out)
        out_of_fold[validation] = predict_logits(model, held_out[0])
        test_logits.append(predict_logits(model, test))
    return np.mean(test_logits, axis=0), tune_offsets(out_of_fold, labels.to_numpy())


def tune_lightgbm(case: Case) -> tuple[Array, Array]:
    """Tune a binary classifier with Optuna. The folds are binned once for all trials."""
    (features, labels), (test, _) = (
        case.split_features_and_labels(case.train),
        case.split_features_and_labels(case.test),
    )
    for frame in (features, test):
        frame.columns = [f"x{index}" for index in range(frame.shape[1])]  # LightGBM rejects some characters
    datasets = []
    for train, validation in iter_folds(labels):
        training = lightgbm.Dataset(features.iloc[train], labels.iloc[train], params=LIGHTGBM_PARAMS)
        datasets.append((training, training.create_valid(features.iloc[validation], labels.iloc[validation])))

    def predict_logits(model: lightgbm.Booster, rows: pd.DataFrame) -> Array:
        return np.column_stack([np.zeros(len(rows)), model.predict(rows, raw_score=True, num_threads=1)])

    trial_results = []

    def run_trial(trial: optuna.Trial) -> float:
        params = LIGHTGBM_PARAMS | {
            "learning_rate": trial.suggest_float("learning_rate", 0.03, 0.15, log=True),
            "num_leaves": trial.suggest_int("num_leaves", 4, 96, log=True),
            "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 2, 80, log=True),
            "feature_fraction": trial.suggest_float("feature_fraction", 0.3, 1),
            "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1),
            "lambda_l2": trial.suggest_float("lambda_l2", 0.001, 30, log=True),
        }
        models, out_of_fold = [], np.zeros((len(labels), 2))
        for (training, held_out), (_, validation) in zip(datasets, iter_folds(labels), strict=True):
            stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
            models.append(lightgbm.train(params, training, MAX_TREES, [held_out], callbacks=[stopping]))
            out_of_fold[validation] = predict_logits(models[-1], features.iloc[validation])
        offsets = tune_offsets(out_of_fold, labels.to_numpy())
        trial_results.append((models, offsets))
        return float(f1_score(labels, predict_classes(out_of_fold, offsets)))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(run_trial, n_trials=LIGHTGBM_TRIALS)
    models, offsets = trial_results[study.best_trial.number]
    return np.mean([predict_logits(model, test) for model in models], axis=0), offsets
