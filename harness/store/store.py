import fcntl
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainsdc.analysis.store.archives import archives_at
from trainsdc.analysis.store.catalog import document_or_none, intact_record
from trainsdc.analysis.store.records import (
    FAILURE,
    MARKER,
    RECORD,
    REQUEST,
    DamagedFileError,
    Record,
    StoreError,
    file_digest,
    read_record,
    write_document,
)
from trainsdc.analysis.writing import PARTIAL, naming, replacing

_REBUILT = "%s, and will be rebuilt."


class Draft:
    """A record being written. It counts for nothing until `finish`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        with replacing(self._folder / name) as temporary:
            yield temporary
            self._files[name] = file_digest(temporary)

    def table(self, name: str, rows: Sequence[dict[str, Any]], schema: pa.Schema) -> None:
        with self.file(name) as path:
            pq.write_table(pa.Table.from_pylist(rows, schema), path)

    def finish(self, content: dict[str, Any]) -> None:
        write_document(self._folder / RECORD, {**content, "files": self._files})


@dataclass(frozen=True)
class Slot:
    """The folder of one record, which one process at a time may build."""

    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def saves(self) -> Path:
        """Where the builder keeps its state in mid-run."""
        return self.folder / "saves"

    def find(self, whole: bool = True, name_damage: bool = False) -> Record | None:
        """The record, if it is finished and undamaged. Unless `whole`, large files go unchecked."""
        return intact_record(self.folder, whole, _REBUILT if name_damage else None)

    def open(self) -> Record:
        record = read_record(self.folder)
        if record is None:
            raise DamagedFileError(self.folder / RECORD, "it is missing")
        return record

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[bool]:
        """Waits for any other builder, or says whether the lock was free. The system frees a dead process's."""
        with naming(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                held = False
            except OSError as error:
                raise StoreError(
                    f"{self.folder} cannot be locked ({error.strerror}). Put the store on a file system with locks; "
                    "Lustre has them if it is mounted with flock."
                ) from None
            yield held

    def busy(self) -> bool:
        try:
            with (self.folder / ".lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def clear(self, keep_record: bool = False) -> None:
        """Makes way for a new draft of the record. Call it with the lock held."""
        if not keep_record:
            (self.folder / RECORD).unlink(missing_ok=True)
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            if not leftover.name.startswith((f".{REQUEST}", f".{FAILURE}")):  # These are written without the lock.
                leftover.unlink(missing_ok=True)

    def draft(self) -> Draft:
        self.clear()
        return Draft(self.folder)

    def tidy(self) -> None:
        """Removes the saves of a finished record."""
        if self.saves.exists() and (self.folder / RECORD).exists():
            shutil.rmtree(self.saves, ignore_errors=True)


@dataclass(frozen=True)
class Store:
    root: Path

    def slot(self, kind: str, record_id: str) -> Slot:
        return Slot(self.root / kind / record_id)

    def create(self) -> None:
        """Makes the store if need be, and proves that it can be written."""
        if archives_at(self.root):
            raise StoreError(f"store={self.root} holds archives, which can only be read. Choose another folder.")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
            self.ensure_document(self.root / MARKER, {})
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise StoreError(
                f"store={self.root} cannot be written ({reason}). Choose a folder that you can write to."
            ) from None

    @staticmethod
    def ensure_document(path: Path, content: dict[str, Any]) -> None:
        """Writes the document, unless a whole one is there."""
        if document_or_none(path, _REBUILT) is None:
            write_document(path, content)
