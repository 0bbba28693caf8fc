"""A store's results without its weights, as one small file. Archives in one folder open together, as one store."""

import atexit
import hashlib
import io
import lzma
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trainsdc.analysis.store.catalog import document_or_none, intact_record, require_store
from trainsdc.analysis.store.joining import covers, disagreement
from trainsdc.analysis.store.records import EVENTS, FAILURE, MARKER, RECORD, REQUEST, StoreError, document_text
from trainsdc.analysis.writing import check_writable, write_file

SUFFIX = ".runs.tar.xz"
MOST_BYTES = 4 * 10**9  # Unpacked.

_KINDS = ("checkpoints", "clean", "baselines", "calibrations", "traces", "trials", "screens", "runs")
# The sample of each strike's elements, which would be most of an archive.
_SAMPLES = ("indices", "masks", "before", "after")


def archives_at(path: Path) -> list[Path]:
    if path.name.endswith(SUFFIX) and path.is_file():
        return [path]
    return [] if (path / MARKER).exists() else sorted(path.glob(f"*{SUFFIX}"))


def opened(store: Path) -> Path:
    """The folder to read: the store itself, or a temporary one with the contents of its archives."""
    found = archives_at(store)
    return _unpacked(tuple((path.resolve(), path.stat().st_mtime_ns) for path in found)) if found else store


def beside(store: Path, name: str) -> Path:
    """The usual place of a page or a picture: in a store, but for archives in the present folder."""
    return Path(name) if archives_at(store) else store / name


def write_archive(store: Path, path: Path) -> None:
    require_store(store)
    if not path.name.endswith(SUFFIX):
        raise StoreError(f"-o {path} is not an archive's name. End it with {SUFFIX}.")
    check_writable(path)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        # Files of one name are alike, and compress best side by side.
        for name, content in sorted(_files(store), key=lambda file: (Path(file[0]).name, file[0])):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write_file(path, packed.getvalue())


def _folders(store: Path) -> list[Path]:
    return [folder for kind in _KINDS for folder in store.glob(f"{kind}/*/")]


def _files(store: Path) -> Iterator[tuple[str, bytes]]:
    """A record still lists its weights, so that their checksums stay on record."""
    yield MARKER, document_text({}).encode()
    for folder in _folders(store):
        place = folder.relative_to(store).as_posix()
        for name in (name for name in (REQUEST, FAILURE) if document_or_none(folder / name)):
            yield f"{place}/{name}", (folder / name).read_bytes()
        if record := intact_record(folder):
            tables = {name: _plain_table(folder / name) for name in record.tables}
            yield from ((f"{place}/{name}", content) for name, content in tables.items())
            files = record.content["files"] | {name: hashlib.sha256(data).hexdigest() for name, data in tables.items()}
            yield f"{place}/{RECORD}", document_text(record.content | {"files": files}).encode()


def _plain_table(path: Path) -> bytes:
    """Not compressed by itself, so that the archive can find what tables share."""
    table, sink = pq.ParquetFile(path).read(), io.BytesIO()
    for name in _SAMPLES if path.name == EVENTS else ():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.nulls(len(table), field.type))
    pq.write_table(table, sink, compression="none", use_dictionary=False, write_statistics=False)
    return sink.getvalue()


@cache
def _unpacked(versions: tuple[tuple[Path, int], ...]) -> Path:
    folder, size = Path(tempfile.mkdtemp(prefix="trainsdc-")), 0
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for number, (path, _) in enumerate(versions):
        try:
            with tarfile.open(path, "r|xz") as archive:
                for member in archive:
                    if (size := size + member.size) > MOST_BYTES:
                        raise StoreError(f"{path} unpacks to over {MOST_BYTES // 10**9} GB. Unpack it with tar.")
                    archive.extract(member, folder / str(number), filter="data")
        except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
            raise StoreError(f"{path} is damaged ({error}). Copy it again, or repeat `trainsdc archive`.") from None
        if number:
            _join(folder / str(number), folder / "0", path)
    return folder / "0"


def _join(source: Path, target: Path, archive: Path) -> None:
    require_store(source)
    for theirs in _folders(source):
        ours = target / theirs.relative_to(source)
        if own := intact_record(ours, warning=None):
            record = intact_record(theirs)
            if record and (how := disagreement(record, own)):
                raise StoreError(f"{archive} and an archive beside it have {how}. Move it to a folder of its own.")
            if not record or covers(own, record):
                continue
        shutil.rmtree(ours, ignore_errors=True)
        os.renames(theirs, ours)
