"""The metadata that is written when a study is created."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from sealtune.settings import SealSettings, Settings
from sealtune.storage.claims import Claim
from sealtune_objectives.inference.schema import ColumnKind, Label


class Manifest(BaseModel):
    format: Literal[1, 2, 3, 4] = 4
    """The format in which the study's directory was created."""
    id: str
    created: datetime
    settings: Settings
    space_version: int = 1
    """The `Settings.space_version` at creation. A study keeps its default ranges when later releases change them."""
    server: str | None
    """The tracking URI at creation, with secrets redacted."""

    git_commit: str | None = None
    """The workspace's HEAD, if it was in a git repository."""

    source: str
    data_digest: str
    column_digests: dict[str, str] = {}
    classes: list[Label]
    features: dict[str, ColumnKind]
    input_shape: tuple[int, ...]
    """Empty for a table. For tensors, its product is the number of stored columns that represent them."""
    guard_only: bool = False
    """Whether `seal` created it, in which case it has no learner and no trials."""
    recipe: dict[str, Any]
    """The learner's configuration that all trials share. It must be equal on resumption."""
    n_folds: int

    split: str
    split_kind: str
    main_rows: int
    development_counts: list[int]
    test_counts: list[int]
    later_look: bool
    spent_by: Claim | None
    """A test that had already spent the test rows when the study was created."""
    notices: list[str]
    warnings: list[str]

    @model_validator(mode="after")
    def _restore_settings(self) -> Self:
        """Restore what the JSON of `settings` does not record: the subclass of a split, and `space_version`."""
        if self.guard_only:
            self.settings = SealSettings.model_construct(**dict(self.settings))
        self.settings = self.settings.with_space_version(self.space_version)
        return self

    @property
    def rows(self) -> dict[str, int]:
        return {"development": sum(self.development_counts), "test": sum(self.test_counts)}

    @property
    def class_names(self) -> list[str]:
        return [label["text"] for label in self.classes]
