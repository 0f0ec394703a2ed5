"""The ledger: a directory of checksummed files outside every workspace.

A corrupt file is restored from a study's copy. If there is none, operations that need the file raise `RefusedError`.
"""

import json
import os
import re
import stat
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock

from sealtune.errors import RefusedError
from sealtune.guard.records import IndexEntry, Ranks, SplitRecord, compute_checksum, verify_checksum
from sealtune.storage.claims import CLAIM_FILE_NAME, Claim
from sealtune.storage.workspace import hold_lock
from sealtune_objectives.atomic_write import write_atomic

T = TypeVar("T")
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError)
_RECORD_COPY, _RANKS_COPY = "sealed/record.safetensors", "sealed/ranks"
_SPLIT_NAME, _HEX_ID = r"\d+-[0-9a-f]{32}", "[0-9a-f]{32}"
# Other files, such as temporary ones or those of a file manager, are not part of the ledger.
_FILE_NAME_PATTERNS = {
    "splits": rf"{_SPLIT_NAME}\.safetensors",
    "index": _SPLIT_NAME,
    "tested": rf"{_SPLIT_NAME}\.{_HEX_ID}",
    "claims": rf"{_HEX_ID}\.json",
    "workspaces": _HEX_ID,
}


class Ledger:
    def __init__(self, directory: Path | None = None, read_only: bool = False) -> None:
        """With `read_only`, missing index entries and corrupt files are repaired in memory only."""
        default = os.environ.get("SEALTUNE_LEDGER") or platformdirs.user_state_dir("sealtune")
        self.directory = (directory or Path(default)).expanduser().absolute()
        self._read_only = read_only

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the ledger for a read-modify-write sequence. The OS releases the lock if the process exits.

        Never run the user's code under this lock: it blocks every study of every workspace.
        """
        with self._translate_errors("written"):
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            _restrict_access(self.directory)
        with self._lock_file("lock", "the guard's ledger"):
            # Always rewrite the id, so that an unwritable ledger fails before any claim is made.
            self._write(self.directory / "id", (self.id or uuid.uuid4().hex).encode())
            yield

    def lock_scoring(self, split: str) -> ExitStack:
        """Lock `split` from its claim until its result is stored. Acquire this lock before the ledger's."""
        return self._lock_file(f"locks/{split}", "these test rows")

    def get_revision(self) -> object:
        """Return a value that changes whenever a split or a claim is added."""
        return set(self._list_file_names("splits")), set(self._list_file_names("tested"))

    @property
    def id(self) -> str:
        """The ledger's id, or "" if it is lost. `lock` then assigns a new one, and earlier claims count as foreign."""
        with self._translate_errors("read", self.directory / "id"), suppress(FileNotFoundError, ValueError):
            return uuid.UUID((self.directory / "id").read_text()).hex
        return ""

    def register_workspace(self, studies_directory: Path) -> None:
        """Store the path `studies_directory`, so that its studies' copies can later restore corrupt files."""
        path = os.fsencode(studies_directory.absolute())
        self._write(self.directory / "workspaces" / compute_checksum(path), path)

    def list_split_names(self) -> list[str]:
        """Return the record names, oldest first, including tested splits that have only an index entry left."""
        stored = {name.removesuffix(".safetensors") for name in self._list_file_names("splits")}
        return sorted(stored | (self.list_tested_splits().keys() & self._list_file_names("index")))

    def get_split_path(self, name: str) -> Path:
        return self.directory / "splits" / f"{name}.safetensors"

    def has_split(self, name: str) -> bool:
        """Return whether the record is intact. It is read only if it is newer than its index entry."""
        path, entry_path = self.get_split_path(name), self.directory / "index" / name
        with suppress(*_READ_ERRORS):
            is_unchanged = entry_path.exists() and path.stat().st_mtime_ns < entry_path.stat().st_mtime_ns
            return is_unchanged or bool(_verify_record(name, path.read_bytes()))
        return False

    def read_split(self, name: str) -> SplitRecord:
        path = self.get_split_path(name)
        content = self._read(path, partial(_verify_record, name), partial(read_study_copy, name))
        ranks = None
        if (ranks_path := self.directory / "ranks" / name).exists():
            ranks = self._read(ranks_path, Ranks.from_bytes, partial(read_study_copy, name, file_name=_RANKS_COPY))
        with self._translate_errors("read", path):
            return SplitRecord.from_bytes(content, ranks)

    def add_split(self, record: SplitRecord, entry: IndexEntry, previous: str, study_directory: Path) -> str:
        """Store `record` here and in the study. Return its name, which is a monotonic timestamp and its checksum.

        `previous` names the latest record that shares rows with it, which is reused if it is equal and has ranks.
        """
        content, ranks = record.to_bytes(), record.ranks.to_bytes() if record.ranks else None
        name, checksum = previous, compute_checksum(content)
        if not (name.endswith(checksum) and (self.directory / "ranks" / name).exists()):
            latest = max((int(name.partition("-")[0]) for name in self.list_split_names()), default=0)
            name = f"{max(time.time_ns(), latest + 1):020d}-{checksum}"
            self.restore_split(name, content, ranks)
            self.write_index_entry(name, entry)
        write_atomic(study_directory / _RECORD_COPY, content)
        if ranks:
            write_atomic(study_directory / _RANKS_COPY, ranks)
        return name

    def import_study(self, study_directory: Path, split: str, claim: Claim | None) -> None:
        """Restore a study's record and its own `claim`, if the ledger lacks them."""
        self.register_workspace(study_directory.parent)
        if not self.has_split(split):
            ranks = (study_directory / _RANKS_COPY).read_bytes() if (study_directory / _RANKS_COPY).exists() else None
            self.restore_split(split, (study_directory / _RECORD_COPY).read_bytes(), ranks)
        if claim:
            self.import_claim(claim)

    def restore_split(self, name: str, content: bytes, ranks: bytes | None = None) -> None:
        """Store a serialized record, after verifying it against the checksum in `name`."""
        with self._translate_errors("restored"):
            _verify_record(name, content)
        if ranks:
            self._write(self.directory / "ranks" / name, ranks)
        self._write(self.get_split_path(name), content)

    def read_index_entry(self, name: str) -> IndexEntry | None:
        with suppress(*_READ_ERRORS):
            path = self.directory / "index" / name
            return _load_index_entry(path, path.stat().st_mtime_ns)
        return None

    def write_index_entry(self, name: str, entry: IndexEntry) -> None:
        self._write(self.directory / "index" / name, entry.to_bytes())

    def list_tested_splits(self) -> dict[str, list[str]]:
        """Return the claim ids by split. They are encoded in the names of empty files, which cannot be corrupted."""
        tested = defaultdict(list)
        markers = [name.split(".") for name in self._list_file_names("tested")]
        for split, claim_id in markers:
            tested[split].append(claim_id)
        stored = {name.removesuffix(".json") for name in self._list_file_names("claims")}
        for claim_id in stored - {claim_id for _, claim_id in markers}:
            try:
                splits = [self._read_claim(claim_id).split]
            except RefusedError:  # the claim is unreadable, so assume that it covers every existing split
                splits = [name.removesuffix(".safetensors") for name in self._list_file_names("splits")]
            for split in splits:
                self._mark_tested(split, claim_id)
                tested[split].append(claim_id)
        return dict(tested)

    def list_claims(self, splits: Collection[str] | None = None) -> list[Claim]:
        """Return the claims on `splits`, or all claims if it is None, oldest first."""
        tested = self.list_tested_splits()
        ids = {claim_id for split in tested if splits is None or split in splits for claim_id in tested[split]}
        return sorted(map(self._read_claim, ids), key=lambda claim: claim.time)

    def has_claim(self, claim: Claim) -> bool:
        """Return whether the ledger has an intact copy of `claim` that is at least as complete."""
        with suppress(*_READ_ERRORS):
            return bool(deserialize_claim(self._get_claim_path(claim.id).read_bytes()).result or not claim.result)
        return False

    def import_claim(self, claim: Claim) -> None:
        if not self.has_claim(claim):
            self.write_claim(claim)

    def write_claim(self, claim: Claim) -> None:
        self._write(self._get_claim_path(claim.id), serialize_claim(claim).encode())
        self._mark_tested(claim.split, claim.id)

    def _lock_file(self, name: str, resource: str) -> ExitStack:
        with self._translate_errors("written"), ExitStack() as stack:
            stack.enter_context(hold_lock(FileLock(self.directory / name), resource))
            return stack.pop_all()

    def _mark_tested(self, split: str, claim_id: str) -> None:
        self._write(self.directory / "tested" / f"{split}.{claim_id}", b"")

    def _get_claim_path(self, claim_id: str) -> Path:
        return self.directory / "claims" / f"{claim_id}.json"

    def _read_claim(self, claim_id: str) -> Claim:
        return self._read(self._get_claim_path(claim_id), deserialize_claim, partial(_read_claim_copy, claim_id))

    def _read(self, path: Path, parse: Callable[[bytes], T], read_copy: Callable[[Path], bytes]) -> T:
        """Return the parsed file. If parsing fails, replace the file with the first study's copy that parses."""
        with self._translate_errors("read", path):
            try:
                return parse(path.read_bytes())
            except _READ_ERRORS:
                for study_directory in self._iter_study_directories():
                    with suppress(*_READ_ERRORS):
                        parsed = parse(copy := read_copy(study_directory))
                        self._write(path, copy)
                        return parsed
                raise

    def _iter_study_directories(self) -> Iterator[Path]:
        for file_name in self._list_file_names("workspaces"):
            with suppress(OSError, ValueError):
                yield from Path(os.fsdecode((self.directory / "workspaces" / file_name).read_bytes())).iterdir()

    def _list_file_names(self, subdirectory: str) -> list[str]:
        directory = self.directory / subdirectory
        with self._translate_errors("read", directory):
            # `glob` would treat an unreadable directory as empty.
            paths = directory.iterdir() if directory.exists() else []
            return [path.name for path in paths if re.fullmatch(_FILE_NAME_PATTERNS[subdirectory], path.name)]

    def _write(self, path: Path, content: bytes) -> None:
        if not self._read_only:
            with self._translate_errors("written", path):
                write_atomic(path, content)

    @contextmanager
    def _translate_errors(self, verb: str, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except _READ_ERRORS as error:
            cause = error.strerror if isinstance(error, OSError) else "it is corrupt, or from a newer version"
            raise RefusedError(
                f"The guard's ledger cannot be {verb} at {path or self.directory}: {cause}. Without it no test of this "
                f"table can be trusted. Repair it or restore it from a backup; SEALTUNE_LEDGER names its directory."
            ) from None


def read_study_copy(split: str, study_directory: Path, file_name: str = _RECORD_COPY) -> bytes:
    """Return a study's copy of the record `split` or of its ranks. Raise `ValueError` if it has another record."""
    _verify_record(split, (study_directory / _RECORD_COPY).read_bytes())
    return (study_directory / file_name).read_bytes()


def _read_claim_copy(claim_id: str, study_directory: Path) -> bytes:
    claim = Claim.model_validate_json((study_directory / CLAIM_FILE_NAME).read_bytes())
    return serialize_claim(claim).encode() if claim.id == claim_id else b""


def serialize_claim(claim: Claim) -> str:
    """Return `claim` as JSON with a checksum, as stored in the ledger and in the tracking store."""
    values = json.loads(claim.model_dump_json())
    return json.dumps({"checksum": compute_checksum(json.dumps(values, sort_keys=True).encode()), "claim": values})


def deserialize_claim(stored: str | bytes) -> Claim:
    envelope = json.loads(stored)
    verify_checksum(json.dumps(envelope["claim"], sort_keys=True).encode(), envelope["checksum"])
    return Claim.model_validate(envelope["claim"])


def _restrict_access(directory: Path) -> None:
    """Remove the permissions of the group and of other users, unless they may write, as in a shared ledger."""
    mode = stat.S_IMODE(directory.stat().st_mode)
    removed = (0 if mode & stat.S_IWGRP else stat.S_IRWXG) | (0 if mode & stat.S_IWOTH else stat.S_IRWXO)
    if mode & removed:
        with suppress(OSError):  # another user owns it, or the file system has no permissions
            directory.chmod(mode & ~removed)


@lru_cache(maxsize=4096)
def _load_index_entry(path: Path, _modified: int) -> IndexEntry:
    """Load an entry, cached by path and modification time because one command reads the index several times."""
    return IndexEntry.from_bytes(path.read_bytes())


def _verify_record(name: str, content: bytes) -> bytes:
    return verify_checksum(content, name.partition("-")[2])
