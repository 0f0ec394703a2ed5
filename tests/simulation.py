"""A problem whose folds have results of known quality, without training."""

import numpy as np
from optuna.distributions import FloatDistribution

from sealtune.tuning.search_space import SearchSpace
from sealtune_objectives.learner import FoldResult
from sealtune_objectives.problem import Fold, Problem

ROWS = np.arange(3000)
FOLDS = tuple(Fold(ROWS[part != ROWS % 3], ROWS[part == ROWS % 3]) for part in range(3))
PROBLEM = Problem(ROWS % 2, 2, ROWS, FOLDS)
SPACE = SearchSpace({"signal": FloatDistribution(0.0, 3.0)}, {"signal": 0.1, "fixed": "yes"}, ("signal",))


def simulate_job(job):
    """Return a result whose class separation equals the param `signal`."""
    labels = PROBLEM.labels[FOLDS[job.fold].validation]
    scores = job.params["signal"] * (labels - 0.5) + np.random.default_rng(job.fold).normal(size=len(labels))
    return FoldResult(job, logits=np.stack([0 * scores, scores], axis=1))
