"""Claims in the tracking store, through which different users' ledgers see each other's tests.

Each claim is a run. MLflow's only atomic operation is creating an experiment, so a claim takes effect by creating the
next lock experiment of a numbered sequence. The lock experiment is then soft-deleted to hide it.

A server with authentication may let users modify only their own objects, so this module writes to no others.
"""

import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlflow.entities import Experiment, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from sealtune.errors import RefusedError
from sealtune.guard.ledger import Ledger, deserialize_claim, serialize_claim
from sealtune.storage.claims import Claim
from sealtune.tracking.store import Tracking, fetch_all_pages
from sealtune.tracking.trial_runs import MAX_TAG_LENGTH, NOTE_TAG

EXPERIMENT = "sealtune-guard"
_LOCK_PREFIX = "sealtune-claim-"
_CLAIM_TAG_PREFIX = "sealtune.claim."
_IN_EFFECT_TAG = "sealtune.in_effect"
_RUN_TAG = "sealtune.run"
_GUARD_TAG = "sealtune.guard"
_GUARD_FILTERS = f"tags.`{_GUARD_TAG}` = 'true'", f"name LIKE '{EXPERIMENT}%'"  # the tag survives renaming
_EXPERIMENT_TAGS = {
    _GUARD_TAG: "true",
    NOTE_TAG: (
        "sealtune's record of spent test sets. Each run is one test, and makes sealtune refuse a second test of the "
        "same rows for every user of this store. It may be renamed. Do not edit its tags or delete it permanently."
    ),
}


class SharedClaims:
    def __init__(self, tracking: Tracking, ledger: Ledger) -> None:
        self._tracking, self._ledger = tracking, ledger
        self._client = tracking.client
        self._runs: dict[str, Run] = {}
        self._next_lock_number = 1

    def copy_to_ledger(self) -> None:
        """Import all claims into the ledger, which must be locked. Deleted runs and experiments are included."""
        lock_experiments = self._search_experiments(f"name LIKE '{_LOCK_PREFIX}%'")
        numbers = [re.fullmatch(rf"{_LOCK_PREFIX}(\d+)", experiment.name) for experiment in lock_experiments]
        self._next_lock_number = 1 + max((int(number[1]) for number in numbers if number), default=0)
        owner_run_ids = {experiment.tags[_RUN_TAG] for experiment in lock_experiments if _RUN_TAG in experiment.tags}
        for run in self._fetch_guard_runs(owner_run_ids):
            if run.info.run_id in owner_run_ids or _IN_EFFECT_TAG in run.data.tags:
                claim = _parse_claim(run)
                self._runs[claim.id] = run
                if not self._ledger.has_split(claim.split):
                    self._fetch_split(run, claim)
                self._ledger.import_claim(claim)

    def try_to_claim(self, claim: Claim) -> bool:
        """Try to make `claim` take effect, and return whether it did.

        It fails if another claim took effect since `copy_to_ledger`, which must then be called again.
        """
        run = self._upload_claim(claim)
        name = f"{_LOCK_PREFIX}{self._next_lock_number:06d}"
        # `create_experiment` raises both on a name conflict and on a lost response. Read the experiment back to find
        # which run owns it.
        with suppress(MlflowException):
            self._client.create_experiment(name, tags={_RUN_TAG: run.info.run_id})
        lock_experiment = self._client.get_experiment_by_name(name)
        if lock_experiment is None:
            raise RefusedError(
                f"The claim cannot be written to MLflow at {self._tracking.display_uri}, so nothing was scored."
            )
        if lock_experiment.tags.get(_RUN_TAG) != run.info.run_id:
            with suppress(MlflowException):  # a run that owns no lock experiment has no effect
                self._client.delete_run(run.info.run_id)
            return False
        self._runs[claim.id] = run
        self._client.set_tag(run.info.run_id, _IN_EFFECT_TAG, "true")
        with suppress(MlflowException):  # only hides the experiment in the UI
            self._client.delete_experiment(lock_experiment.experiment_id)
        return True

    def publish(self, claim: Claim) -> None:
        """Add the result to the claim's run, creating the run if this store does not have it."""
        run = self._runs.get(claim.id) or self._upload_claim(claim)
        if _IN_EFFECT_TAG not in run.data.tags or _parse_claim(run).result is None:
            self._restore_experiment(self._client.get_experiment(run.info.experiment_id))
            if self._client.get_run(run.info.run_id).info.lifecycle_stage != "active":
                self._client.restore_run(run.info.run_id)
            self._client.log_batch(run.info.run_id, tags=[*_build_tags(claim), RunTag(_IN_EFFECT_TAG, "true")])
            self._client.set_terminated(run.info.run_id)

    def _search_experiments(self, *filters: str) -> list[Experiment]:
        """Return the experiments that match any of `filters`."""
        search = partial(fetch_all_pages, self._client.search_experiments, ViewType.ALL)
        return list({match.experiment_id: match for text in filters for match in search(filter_string=text)}.values())

    def _fetch_guard_runs(self, owner_run_ids: set[str]) -> list[Run]:
        """Return the runs of all guard experiments. One that has neither tag nor name is found by `owner_run_ids`."""
        search = partial(fetch_all_pages, self._client.search_runs, run_view_type=ViewType.ALL)
        ids = [experiment.experiment_id for experiment in self._search_experiments(*_GUARD_FILTERS)]
        runs = {run.info.run_id: run for run in (search(ids) if ids else [])}
        for run_id in sorted(owner_run_ids):
            if run_id not in runs:
                try:
                    experiment_id = self._client.get_run(run_id).info.experiment_id
                except MlflowException as error:
                    if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                        raise
                    continue
                runs |= {run.info.run_id: run for run in search([experiment_id])}
        return list(runs.values())

    def _restore_experiment(self, experiment: Experiment) -> None:
        if experiment.lifecycle_stage != "active":
            self._client.restore_experiment(experiment.experiment_id)

    def _upload_claim(self, claim: Claim) -> Run:
        """Create the run in the first guard experiment that this user can write to, or else in a new experiment."""
        tags = {tag.key: tag.value for tag in _build_tags(claim)}
        create = partial(self._client.create_run, tags=tags, run_name=f"test of {claim.study}")
        get_or_create = partial(self._tracking.get_or_create_experiment, extra_tags=_EXPERIMENT_TAGS)
        for experiment in self._search_experiments(*_GUARD_FILTERS) or [get_or_create(EXPERIMENT)]:
            with suppress(MlflowException):  # another user's experiment; other failures recur below
                self._restore_experiment(experiment)
                for key in _EXPERIMENT_TAGS.keys() - experiment.tags.keys():  # an older sealtune created it
                    self._client.set_experiment_tag(experiment.experiment_id, key, _EXPERIMENT_TAGS[key])
                run: Run = create(experiment.experiment_id)
                break
        else:
            run = create(get_or_create(f"{EXPERIMENT}-{claim.id[:8]}").experiment_id)
        self._client.log_artifact(run.info.run_id, str(self._ledger.get_split_path(claim.split)))
        return run

    def _fetch_split(self, run: Run, claim: Claim) -> None:
        name = self._ledger.get_split_path(claim.split).name
        # The artifact is absent if the artifact store was cleared or is not shared.
        if name in [artifact.path for artifact in self._client.list_artifacts(run.info.run_id)]:
            with tempfile.TemporaryDirectory() as directory:
                fetched = self._client.download_artifacts(run.info.run_id, name, directory)
                self._ledger.restore_split(claim.split, Path(fetched).read_bytes())


def _build_tags(claim: Claim) -> list[RunTag]:
    """Serialize `claim` into tags of at most `MAX_TAG_LENGTH`. Tags are used because users delete artifacts."""
    text = serialize_claim(claim)
    starts = range(0, len(text), MAX_TAG_LENGTH)
    return [RunTag(f"{_CLAIM_TAG_PREFIX}{start:09d}", text[start : start + MAX_TAG_LENGTH]) for start in starts]


def _parse_claim(run: Run) -> Claim:
    parts = [text for key, text in sorted(run.data.tags.items()) if key.startswith(_CLAIM_TAG_PREFIX)]
    try:
        return deserialize_claim("".join(parts))
    except (ValueError, KeyError, TypeError):
        raise RefusedError(
            f"The claim in MLflow run {run.info.run_id} is corrupt, or from a newer version of sealtune. Restore the "
            "tracking store from a backup, or upgrade sealtune."
        ) from None
