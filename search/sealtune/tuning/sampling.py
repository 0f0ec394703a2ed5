"""The named samplers, which cover a finite space without repeats, and the resumption of any sampler or pruner."""

import base64
import hashlib
import io
import math
import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import optuna
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GridSampler, QMCSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.search_state import PickledState, StatePickler

_STARTUP_TRIAL_COUNT = 4

T = TypeVar("T", BaseSampler, BasePruner)
Prefix = tuple[tuple[str, Any], ...]
"""A trial's first params in the order of their suggestion, each as its name and the index of its value."""


class Coverage:
    """Tracks which combinations of a finite search space have been tried.

    The space is a tree of prefixes. A prefix is exhausted if it is a whole trial, or if all its children are.
    """

    def __init__(self) -> None:
        self._exhausted: set[Prefix] = set()
        self._exhausted_child_counts: Counter[Prefix] = Counter()

    @property
    def is_complete(self) -> bool:
        return () in self._exhausted

    def add_trial(self, trial: FrozenTrial) -> None:
        prefix = _get_prefix(trial)
        while prefix and prefix not in self._exhausted:
            self._exhausted.add(prefix)
            (name, index), prefix = prefix[-1], prefix[:-1]
            value_count = count_values(trial.distributions[name])
            self._exhausted_child_counts[prefix] += 0 <= index < value_count  # an enqueued value may be out of range
            if self._exhausted_child_counts[prefix] < value_count:
                return
        self._exhausted.add(prefix)

    def find_untried_value(self, trial: FrozenTrial, name: str, distribution: Any, proposal: Any) -> Any:
        """Return `proposal`, or the nearest other value if only repeats would follow it."""
        value_count = count_values(distribution)
        if math.isinf(value_count):
            return proposal
        prefix, proposed_index = _get_prefix(trial), _get_index(distribution, proposal)
        for distance in range(int(value_count)):
            for index in (proposed_index + distance, proposed_index - distance):
                if 0 <= index < value_count and (*prefix, (name, index)) not in self._exhausted:
                    return _get_value(distribution, index) if distance else proposal
        return proposal


def count_values(distribution: BaseDistribution) -> float:
    """Return the number of values in `distribution`, which is infinite for a continuous range."""
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    numeric: Any = distribution
    if numeric.step is None:
        return 1 if numeric.single() else math.inf
    return round(float(numeric.high - numeric.low) / float(numeric.step)) + 1


def _get_prefix(trial: FrozenTrial) -> Prefix:
    return tuple((name, _get_index(trial.distributions[name], value)) for name, value in trial.params.items())


def _get_index(distribution: Any, value: Any) -> Any:
    """Return the index of `value`, or its offset in a continuous range."""
    if isinstance(distribution, CategoricalDistribution):
        return int(distribution.to_internal_repr(value))
    offset = value - distribution.low
    return round(offset / distribution.step) if distribution.step else offset


def _get_value(distribution: Any, index: int) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[index]
    return min(distribution.low + index * distribution.step, distribution.high)


def create_sampler(name: str, study_seed: int, run_seed: int) -> BaseSampler:
    """Return the sampler `name`. A grid is a finite space that is sampled without repeats."""
    if name == "qmc":
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            return QMCSampler(scramble=True, seed=study_seed, warn_independent_sampling=False)
    if name == "tpe":
        return TPESampler(seed=run_seed, n_startup_trials=_STARTUP_TRIAL_COUNT)
    return RandomSampler(seed=run_seed)


@enter_library_scope()
def create_scratch_study(sampler: BaseSampler) -> Study:
    return optuna.create_study(direction="maximize", sampler=sampler)


def get_grid(sampler: GridSampler) -> dict[str, list[Any]]:
    """Return the values of each param of the grid, which the sampler records in every trial that it starts."""
    study = create_scratch_study(sampler)
    study.ask()
    return dict(study.trials[0].system_attrs["search_space"])


def is_grid_covered(grid: dict[str, list[Any]], trials: list[FrozenTrial]) -> bool:
    """Return whether `trials` include each point of `grid`. Unlike `GridSampler.is_exhausted`, count running ones."""
    grid_ids = {trial.system_attrs["grid_id"] for trial in trials if trial.system_attrs.get("search_space") == grid}
    return len(grid_ids) == math.prod(map(len, grid.values()))


class Resumable(Generic[T]):
    """A sampler or a pruner, with a pickle of its latest state.

    If the user passes an object equal to that of the previous run, the state in `saved` replaces it.
    """

    def __init__(
        self, setting: str, provided: T, saved: PickledState | None, warn: Callable[[str], None], name: str = ""
    ) -> None:
        """`name` identifies a named sampler, whose seed differs from run to run."""
        self.instance: T = provided
        self._setting = setting
        self._warn = warn
        self._is_picklable = True
        data = self._pickle_instance()
        identity = optuna.__version__ + (name or data or type(provided).__qualname__)
        self.state = PickledState(hashlib.sha256(identity.encode()).hexdigest(), data)
        if saved is None:
            return
        if data and data == saved.data:  # the object of the earlier call, which has kept its state
            self.state = saved
        elif saved.initial_digest == self.state.initial_digest:
            self._load_instance(saved.data)
            self.update_state()
        elif setting == "sampler" and not name:
            warn(
                "`sampler` differs from that of the last run, so it starts from the state in which it was passed. With "
                "a seed that this study has already used, it may repeat earlier params."
            )

    def update_state(self) -> None:
        self.state = PickledState(self.state.initial_digest, self._pickle_instance())

    def _pickle_instance(self) -> str:
        if self._is_picklable:
            try:
                stream = io.BytesIO()
                StatePickler(stream).dump(self.instance)
                return base64.b64encode(stream.getvalue()).decode()
            except Exception as error:  # the user's class can raise any exception
                self._is_picklable = False
                self._warn(
                    f"`{self._setting}` cannot be pickled ({error}), so a resumed study cannot continue from its "
                    f"state. Define its class and its functions at the top level of a module."
                )
        return ""

    def _load_instance(self, data: str) -> None:
        try:
            self.instance = pickle.loads(base64.b64decode(data))
        except Exception:  # `data` is empty, or refers to a class that no longer exists
            self._warn(
                f"The state of `{self._setting}` cannot be restored, so later trials may differ from run to run."
            )
            if isinstance(self.instance, BaseSampler):
                self.instance.reseed_rng()  # otherwise a seeded sampler would propose its first params again


class FunctionSampler(RandomSampler):
    """Takes each value from `choose_value(name, distribution)`."""

    def __init__(self, choose_value: Callable[[str, BaseDistribution], Any]) -> None:
        super().__init__()
        self._choose_value = choose_value

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        return self._choose_value(name, distribution)


class NoRepeatSampler(BaseSampler):
    """Samples one trial with `sampler`, and replaces each value that could lead only to a combination in `coverage`."""

    def __init__(self, sampler: BaseSampler, coverage: Coverage) -> None:
        self._sampler = sampler
        self._coverage = coverage
        self._relative_params: dict[str, Any] = {}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._sampler.infer_relative_search_space(study, trial)

    def sample_relative(self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]) -> dict[str, Any]:
        """Return no params, so that Optuna passes each one through `sample_independent`."""
        self._relative_params = self._sampler.sample_relative(study, trial, space)
        return {}

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        proposal = self._relative_params.get(name)
        if name not in self._relative_params or not _is_in_distribution(proposal, distribution):
            proposal = self._sampler.sample_independent(study, trial, name, distribution)
        return self._coverage.find_untried_value(trial, name, distribution, proposal)


def _is_in_distribution(value: Any, distribution: BaseDistribution) -> bool:
    try:
        optuna.trial.create_trial(value=0, params={"param": value}, distributions={"param": distribution})
    except ValueError:
        return False
    return True
