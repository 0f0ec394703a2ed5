"""A user's network as a learner, without a study around it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from sealtune.settings import Settings
from sealtune.splits.development import split_without_test
from sealtune.splits.splitter import SplitOptions
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.workspace import Workspace
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.inputs import load_sources, prepare_learner
from sealtune_objectives.learner import Job, run_in_process
from sealtune_objectives.planning import ExecutionPlan

pytestmark = pytest.mark.usefixtures("databases")


def make_rows(dtype="float32"):
    inputs = np.random.default_rng(0).integers(5, size=(200, 8))
    return inputs.astype(dtype), inputs[:, 0] > 2


class Case:
    """The learner for `build`, without a study around it."""

    def __init__(self, build, data=None, space=None, **settings):
        directory = Path(tempfile.mkdtemp(dir="."))
        functions = FunctionRegistry(Workspace())
        settings = {name: functions.register(value) for name, value in (settings | {"network": build}).items()}
        space = {"norm": "none", "learning_rate": 0.05, "dropout": 0.5} | (space or {})
        defaults = {"target": "label", "folds": 1, "max_epochs": 10, "batch_size": 32, "workers": 0, "space": space}
        settings = Settings(**defaults | settings)
        self.data = data or make_rows()
        table, settings = load_sources([self.data, None, None], settings)
        development = split_without_test(table, SplitOptions.model_validate(settings, from_attributes=True))
        self.learner, _ = prepare_learner(development, table, settings, directory, functions)
        self.params = build_search_space(settings, self.learner.problem.n_training_rows).defaults
        self.positions = development.positions
        self.validation = development.positions[development.folds[0].validation]

    def run_preflight_check(self):
        return self.learner.run_preflight_check(run_in_process)

    def train_fold(self, plan=None):
        trainer = self.learner.make_trainer_factory()(plan or ExecutionPlan("cpu", slots=1), 0)
        *_, result = trainer.advance([Job(0, 0, self.params, seed=5)], 100)
        assert result.failure is None
        return result
