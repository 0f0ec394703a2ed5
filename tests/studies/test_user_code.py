"""Each job gets its own copy of the user's objects, and a study refuses to resume with edited code."""

import functools
import importlib
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import sealtune
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.fingerprint import compute_fingerprint
from sealtune_objectives.serialization.user_code import Snapshot, check_not_shared, is_user_module

SETTINGS = {"name": "own", "trials": 1, "folds": 2, "workers": 0, "quiet": True}


def make_arrays(row_count=300):
    inputs = np.random.default_rng(0).normal(size=(row_count, 4)).astype("float32")
    return inputs, (inputs[:, 0] > 0.5).astype(int)


@pytest.fixture
def load_module(workspace, monkeypatch):
    """Return a function that writes a module into the workspace and imports it anew."""
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def load_module(source, name="project"):
        Path(f"{name}.py").write_text(textwrap.dedent(source))
        names.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load_module
    for name in names:
        sys.modules.pop(name, None)


STATEFUL_FUNCTIONS = {
    "global": "STATE = []\ndef run():\n    STATE.append(1)\n    return len(STATE)",
    "default argument": "def run(state=[]):\n    state.append(1)\n    return len(state)",
    "closure": "def make():\n    state = []\n    return lambda: (state.append(1), len(state))[1]\nrun = make()",
    "class attribute": "class A:\n    state = []\ndef run():\n    A.state.append(1)\n    return len(A.state)",
    "cache": "import functools\n@functools.cache\ndef get():\n    return []\n"
    "def run():\n    get().append(1)\n    return len(get())",
    "imported module": "import library\ndef run():\n    library.STATE.append(1)\n    return len(library.STATE)",
    "callable object": "class A(list):\n    def __call__(self):\n        self.append(1)\n        return len(self)\n"
    "run = A()",
}


@pytest.mark.parametrize("holder", STATEFUL_FUNCTIONS)
def test_each_load_of_a_snapshot_starts_from_the_same_state_and_leaves_the_original_unchanged(load_module, holder):
    load_module("STATE = []", "library")
    project = load_module(STATEFUL_FUNCTIONS[holder])
    snapshot = Snapshot({"fit": project.run})
    assert [snapshot.load()["fit"]() for _ in range(3)] == [1, 1, 1]
    assert project.run() == 1


def test_a_snapshot_keeps_runtime_changes_dynamic_lookups_and_memory_maps(load_module):
    project = load_module("SCALE = 1\ndef get_one(): return 1\ndef run(): return SCALE * globals()['get_one'](), DATA")
    np.save("data.npy", np.zeros(1_000_000))
    project.SCALE, project.DATA = 7, np.load("data.npy", mmap_mode="r")
    scale, data = Snapshot({"fit": project.run}).load()["fit"]()
    assert scale == 7
    assert data is project.DATA


def test_libraries_are_not_user_code(load_module):
    load_module("")
    names = ["project", "__main__", "json", "numpy.linalg", "sealtune.api", "lightgbm"]
    assert [name for name in names if is_user_module(name)] == ["project", "__main__"]


NETWORK = """
    import threading
    from torch import nn
    backbone = nn.Linear(4, 8)
    lock = threading.Lock()
    def build(input_shape, n_outputs, dropout, norm):
        {statement}
        return nn.Sequential(backbone, nn.Linear(8, n_outputs))
"""


@pytest.mark.system
@pytest.mark.parametrize("workers", [0, 1])
def test_every_fold_starts_from_the_backbone_as_it_was_when_tune_was_called(load_module, workers):
    project = load_module(NETWORK.format(statement="assert (backbone.bias == 0.5).all()"))
    torch.nn.init.constant_(project.backbone.bias, 0.5)
    settings = SETTINGS | {"trials": 2, "workers": workers, "space": {"norm": "none"}}
    study = sealtune.tune(make_arrays(), network=project.build, max_epochs=2, prune=False, **settings)
    assert study.trials.state.tolist() == ["COMPLETE", "COMPLETE"]
    assert (project.backbone.bias == 0.5).all()


@pytest.mark.parametrize("statement", ["from project import backbone", "lock.locked()"])
def test_a_backbone_that_cannot_be_copied_is_refused_by_name(load_module, statement):
    project = load_module(NETWORK.format(statement=statement))
    with pytest.raises(sealtune.InputError, match=r"trains project\.backbone, which all folds would share"):
        sealtune.tune(make_arrays(), network=project.build, max_epochs=2, **SETTINGS)


@pytest.mark.parametrize("cache_size", [None, 4])
def test_a_backbone_in_the_cache_of_an_installed_library_is_refused_unless_frozen(monkeypatch, cache_size):
    load_backbone = functools.lru_cache(cache_size)(lambda: torch.nn.Linear(4, 8))
    monkeypatch.setattr(np, "load_backbone", load_backbone, raising=False)
    with pytest.raises(LearnerError, match=r"trains numpy\.load_backbone"):
        check_not_shared(torch.nn.Sequential(load_backbone()))
    check_not_shared(torch.nn.Sequential(load_backbone().requires_grad_(False), torch.nn.Linear(8, 1)))


@pytest.mark.system
def test_an_estimator_with_warm_start_is_unfitted_in_every_fold():
    estimator = LogisticRegression(warm_start=True)

    def fit(params, train, validation):
        assert not hasattr(estimator, "coef_")
        return estimator.fit(train.inputs, train.labels)

    assert sealtune.tune(make_arrays(), fit=fit, **SETTINGS).val_f1 > 0.9


PROJECT = '''
import functools, time
from dataclasses import dataclass
from pathlib import Path
import numpy as np
from sklearn.linear_model import LogisticRegression
import library

STARTED = 0
UNUSED = 1
LIMIT = 100
OPTIONS = dict(max_iter=50)

@dataclass
class Config:
    rare_case: int = 3
    def get_strength(self):
        return 1.0

def make_model(config):
    """Documentation."""
    return LogisticRegression(C=config.get_strength() * library.FACTOR * float(Path("c.txt").read_text()), **OPTIONS)

def make_fit(offset):
    def fit(params, train, validation, config=Config()):
        import lazy
        if time.time() < STARTED or len(train.labels) > 1000 * LIMIT:  # a comment
            return offset
        return make_model(config).fit(train.inputs, train.labels)
    return fit

fit = functools.partial(make_fit(0), config=Config(5))
'''
EDITS = {
    "helper": ("project", "**OPTIONS", "tol=1e-5, **OPTIONS", "make_model"),
    "global in an untaken branch": ("project", "LIMIT = 100", "LIMIT = 200", "LIMIT"),
    "computed global": ("project", "max_iter=50", "max_iter=51", "OPTIONS"),
    "closure": ("project", "make_fit(0)", "make_fit(1)", "offset"),
    "method": ("project", "return 1.0", "return 1.00000001", "get_strength"),
    "bound argument": ("project", "Config(5)", "Config(6)", "fit"),
    "imported module": ("library", "1", "2", "library.FACTOR"),
    "import in the body": ("lazy", "1", "2", "lazy"),
}


def load_project(load_module, edit=("project", "", "")):
    edited_name, old, new = edit[:3]
    for name, source in {"library": "FACTOR = 1", "lazy": "VALUE = 1", "project": PROJECT}.items():
        module = load_module(source.replace(old, new) if name == edited_name else source, name)
    return module.fit


def list_changes(before, after):
    before, after = (compute_fingerprint({"fit": function}) for function in (before, after))
    return [path for path in before | after if before.get(path) != after.get(path)]


@pytest.mark.parametrize("edit", EDITS)
def test_the_fingerprint_names_an_edit(load_module, edit):
    stored = compute_fingerprint({"fit": load_project(load_module)})
    edited = compute_fingerprint({"fit": load_project(load_module, EDITS[edit])})
    (path,) = [path for path in stored if stored[path] != edited[path]]
    assert EDITS[edit][3] in path


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("a comment", "another"), ("Documentation", "Text"), ("UNUSED = 1", "\n\nUNUSED = 2")],
)
def test_the_fingerprint_ignores_comments_line_numbers_and_unused_globals(load_module, old, new):
    stored = compute_fingerprint({"fit": load_project(load_module)})
    assert compute_fingerprint({"fit": load_project(load_module, ("project", old, new))}) == stored


CAPTURED_VALUES = """
import argparse, collections, enum, functools, logging, pathlib, re, threading
import numpy as np, pandas as pd, torch
from sklearn.linear_model import LogisticRegression

class Slotted:
    __slots__ = ["value"]
    def __init__(self, value):
        self.value = value

def make_linear(bias):
    layer = torch.nn.Linear(3, 3).bfloat16()
    torch.nn.init.zeros_(layer.weight), torch.nn.init.constant_(layer.bias, bias)
    return torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())

def make_values(x):
    return {
        "array": np.where(np.arange(100_000) == 777, x, 0.0),
        "tensor": torch.arange(100_000).eq(777) * x,
        "frame": pd.DataFrame({"text": ["a"] * 5000 + [str(x)] + ["b"] * 5000}),
        "vocabulary": {f"word{index}": index * (x if index == 4321 else 1) for index in range(5000)},
        "set": {"a", "b", "c", str(x)},
        "namespace": argparse.Namespace(decay=x, lock=threading.Lock(), log=logging.getLogger("mine")),
        "estimator": LogisticRegression(C=x),
        "module": make_linear(x),
        "slots": Slotted(x),
        "partial": functools.partial(round, ndigits=x),
        "deque": collections.deque([x]),
        "enum": enum.Enum("Mode", ["a", "b"])(x),
        "pattern": re.compile(str(x)),
        "path": pathlib.Path(str(x)),
        "generator": np.random.default_rng(x),
    }

def fingerprint_values(x):
    from sealtune_objectives.serialization.fingerprint import compute_fingerprint
    return {name: compute_fingerprint({"fit": lambda value=value: value}) for name, value in make_values(x).items()}
"""


@pytest.mark.system
def test_the_fingerprint_covers_all_of_each_captured_value_and_is_equal_in_another_process(load_module):
    project = load_module(CAPTURED_VALUES)
    expected, changed = project.fingerprint_values(1), project.fingerprint_values(2)
    assert [name for name in expected if expected[name] == changed[name]] == []
    script = "import json, project; print(json.dumps(project.fingerprint_values(1)))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected


def test_code_without_source_is_compared_by_its_bytecode():
    def define_function(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return namespace["fit"]

    original = define_function("def fit(x): return x + 1")
    assert list_changes(original, define_function("def fit(x): return x + 1")) == []
    assert list_changes(original, define_function("def fit(x): return x - 1")) == ["fit"]


def test_an_edit_stops_the_resume_unless_it_is_allowed_and_each_trial_records_its_code(load_module, databases):
    def tune_project(trial_count, edit=("project", "", ""), **settings):
        fit = load_project(load_module, edit)
        return sealtune.tune(make_arrays(), fit=fit, **SETTINGS | settings | {"trials": trial_count, "folds": 1})

    Path("c.txt").write_text("1")
    tune_project(1, space={"unused": (0.0, 1.0)})
    settings = {"space": {"unused": (0.0, 1.0)}, "edit": EDITS["helper"]}
    with pytest.raises(sealtune.InputError, match=r"your code changed in '.*make_model'.*`allow_code_change=True`"):
        tune_project(2, **settings)
    tune_project(2, allow_code_change=True, **settings)
    first, second, third = tune_project(3, **settings).trials["code_digest"]
    assert first != second == third
    with pytest.raises(sealtune.InputError, match="your code changed"):
        tune_project(4, space=settings["space"])


EDITABLE_NETWORK = """
    from torch import nn
    def build(input_shape, n_outputs, dropout, norm):
        return nn.Sequential(nn.Linear(4, 8), nn.{activation}(), nn.Linear(8, n_outputs))
"""


@pytest.mark.system
def test_a_refit_of_an_edited_network_requires_the_setting_and_ships_the_edited_network(load_module, databases):
    load_module(EDITABLE_NETWORK.format(activation="ReLU"))
    settings = SETTINGS | {"network": "project:build", "space": {"norm": "none", "learning_rate": 0.05}, "trials": 2}
    best_number = sealtune.tune(make_arrays(), max_epochs=3, prune=False, **settings).summary()["trial"]
    load_module(EDITABLE_NETWORK.format(activation="Tanh"))
    with pytest.raises(sealtune.InputError, match=r"With the present `network`, trial \d does not reproduce"):
        sealtune.Study("own").select(1 - best_number)
    with pytest.raises(sealtune.InputError, match="allow_code_change"):
        sealtune.tune(make_arrays(), max_epochs=3, refit=True, **settings)
    study = sealtune.tune(make_arrays(), max_epochs=3, refit=True, allow_code_change=True, **settings)
    (module,) = study.load_models()
    inputs, _ = make_arrays()
    assert isinstance(module[1], torch.nn.Tanh)
    expected = module(torch.tensor(inputs)).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(study.predict(inputs)["probability_1"], expected, atol=1e-5)
