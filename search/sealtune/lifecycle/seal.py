"""Creates or reopens a split without a search."""

from typing import Any

from sealtune.data.arrays import TensorTable
from sealtune.data.user_rows import UserFrames, UserTensors
from sealtune.errors import InputError
from sealtune.lifecycle.create import create_study, print_split_summary, sync_shared_claims
from sealtune.lifecycle.resume import check_same_order, check_unchanged, update_report_settings
from sealtune.settings import Settings
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.inputs import group_by_origin, load_study_sources
from sealtune.tuning.progress import Reporter


def seal_source(
    study: StudyStore, sources: list[Any], source_name: str, settings: Settings, reporter: Reporter
) -> UserFrames | UserTensors:
    provided = set(settings.model_fields_set)
    table, settings = load_study_sources(study, sources, settings)
    sync_shared_claims(study)
    with study.lock_exclusive():
        if not study.exists():
            create_study(study, table, settings, source_name, prepare=None)
        elif study.manifest.guard_only:
            check_unchanged(study, table, settings)
            check_same_order(study, table)
            update_report_settings(study, settings, provided)
        else:
            raise InputError(f"{study.name!r} is a study that `tune` created. Use another `name`.")
    print_split_summary(study, reporter)
    if isinstance(table, TensorTable):
        return UserTensors.from_sources(group_by_origin(sources), table)
    return UserFrames.from_sources(group_by_origin(sources), table, settings)
