"""A snapshot of a search, from which it continues as if it had not been interrupted."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from sealtune_objectives.atomic_write import write_atomic


@dataclass(frozen=True)
class SearchState:
    trials: list[FrozenTrial] = field(default_factory=list)
    """Every trial, in order of number. The file holds only those that Optuna's storage lacks."""
    progress: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The scheduler's record of each running trial, by trial number."""
    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    random_states: dict[str, Any] = field(default_factory=dict)
    """The state of each random generator of the sampler."""
    ended_trial_count: int = 0
    """The `trials` of a search that ended with fewer, because its space was covered or `study.stop` was called."""


def write_search_state(path: Path, state: SearchState) -> None:
    write_atomic(path, json.dumps(vars(state) | {"trials": list(map(_encode_trial, state.trials))}).encode())


def read_search_state(path: Path) -> SearchState:
    if not path.exists():
        return SearchState()
    state = SearchState(**json.loads(path.read_bytes()))
    return replace(state, trials=list(map(_decode_trial, state.trials)))


def _encode_trial(trial: FrozenTrial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "times": [time and time.isoformat() for time in (trial.datetime_start, trial.datetime_complete)],
        "params": trial.params,
        "distributions": {name: distribution_to_json(value) for name, value in trial.distributions.items()},
        "user_attrs": trial.user_attrs,
        "system_attrs": trial.system_attrs,
        "intermediate_values": list(trial.intermediate_values.items()),
    }


def _decode_trial(values: Any) -> FrozenTrial:
    start_time, end_time = (text and datetime.fromisoformat(text) for text in values.pop("times"))
    values["state"] = TrialState[values["state"]]
    values["distributions"] = {name: json_to_distribution(text) for name, text in values["distributions"].items()}
    values["intermediate_values"] = dict(values["intermediate_values"])
    return FrozenTrial(**values, datetime_start=start_time, datetime_complete=end_time, trial_id=-1)
