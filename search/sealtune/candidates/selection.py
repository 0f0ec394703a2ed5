"""Selects a trial, the ensemble or an operating point, using only validation predictions."""

import math

from sealtune.candidates.candidate import Candidate, apply_rule, build_ensemble_selection, load_candidate
from sealtune.errors import InputError
from sealtune.storage.selection import Rule, Selection
from sealtune.storage.study_store import StudyStore

_COST_NAMES = ("false_alarm_cost", "miss_cost")


def select_candidate(study: StudyStore, trial: int | None, ensemble: bool, rule: Rule) -> Candidate:
    """Return the candidate for the arguments of `select`. A rule alone keeps an earlier `trial` or `ensemble`.

    After `finalize`, a call without arguments returns to the tested model.
    """
    stored = study.load_selection()
    if stored.tested_digest and trial is None and not ensemble and rule.is_default:
        return load_candidate(study, stored.model_copy(update={"tested_digest": None}))
    if not rule.is_default:
        _validate_rule(rule, len(study.manifest.classes))
        if trial is None and not ensemble:
            trial, ensemble = stored.trial, stored.ensemble
    if ensemble and trial is not None:
        raise InputError(f"`ensemble=True` takes the best trials, so it excludes `trial={trial}`. Pass only one.")
    candidate = load_candidate(study, build_ensemble_selection(study) if ensemble else Selection(trial=trial))
    if ensemble and len(candidate.sources) < 2:
        raise InputError(
            f"`ensemble=True` needs two members, but study {study.name!r} has 1 complete trial and no trees baseline. "
            f"Run `tune` again with more `trials`."
        )
    return apply_rule(candidate, rule)


def _validate_rule(rule: Rule, n_classes: int) -> None:
    values = rule.model_dump(exclude_none=True)
    if len(values) > 1 and tuple(values) != _COST_NAMES:
        raise InputError(f"Pass only one threshold rule, got {', '.join(f'`{name}`' for name in values)}.")
    for name, value in values.items():
        if n_classes > 2:
            raise InputError(f"`{name}` needs two classes, but this study has {n_classes}.")
        if name in _COST_NAMES:
            if rule.costs is None:
                raise InputError("Pass both `false_alarm_cost` and `miss_cost`: their ratio determines the threshold.")
            if not 0 < value < math.inf:
                raise InputError(f"`{name}` must be a finite number above 0, got {value}.")
        elif not (0 < value < 1 or (value == 1 and name != "threshold")):
            raise InputError(f"`{name}` must lie between 0 and 1, got {value}.")
