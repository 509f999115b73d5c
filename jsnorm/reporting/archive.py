"""The container of a job archive: a zip file with a manifest, tables and runs' files."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BytesIO, FileIO
from pathlib import Path
from typing import IO, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from jsnorm.core.errors import InvalidInputError, TooLargeError

MANIFEST_NAME = "jsnorm-archive.json"
FORMAT_VERSION = 1
MIB = 1024**2
MAX_ARCHIVE_BYTES = 4096 * MIB
"""After decompression, as are the following limits."""
MAX_TABLE_BYTES = 1024 * MIB
MAX_ROW_BYTES = 16 * MIB
MAX_ARRAY_FILE_BYTES = 64 * MIB
MAX_FILE_COUNT = 50_000

RUN_FILE = re.compile(r"runs/(?P<run_id>\d{1,10})/(?P<name>\w{1,100}\.(npz|safetensors))", re.ASCII)
CHECKPOINT_FILE = re.compile(r"checkpoints/(?P<digest>[0-9a-f]{64})\.safetensors")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


class Manifest(BaseModel):
    format: Literal["jsnorm-job"] = "jsnorm-job"
    format_version: int
    jsnorm_version: str
    row_counts: dict[str, int]


def get_table_filename(table_name: str) -> str:
    return f"tables/{table_name}.jsonl"


def _find_root(archive: zipfile.ZipFile) -> str | None:
    """Return the manifest's directory. An archive that was unpacked and zipped again has one."""
    names = (name for name in archive.namelist() if name.rpartition("/")[2] == MANIFEST_NAME)
    roots = [name.removesuffix(MANIFEST_NAME) for name in names]
    return roots[0] if len(roots) == 1 else None


def is_job_archive(file: Path | IO[bytes]) -> bool:
    """Return whether `file` is a zip file that has the manifest."""
    try:
        with zipfile.ZipFile(file) as archive:
            return _find_root(archive) is not None
    except _ZIP_ERRORS:
        return False


def check_sizes(members: list[zipfile.ZipInfo]) -> None:
    """Check the declared sizes. `zipfile` reads no more of a member than it declares."""
    if len(members) > MAX_FILE_COUNT:
        raise TooLargeError(f"an archive holds at most {MAX_FILE_COUNT:,} files")
    tables = [member for member in members if member.filename.endswith(".jsonl")]
    for subject, selected, limit in (
        ("files", members, MAX_ARCHIVE_BYTES),
        ("tables", tables, MAX_TABLE_BYTES),
    ):
        if (size := sum(member.file_size for member in selected)) > limit:
            raise TooLargeError(
                f"the archive's {subject} take {size / MIB:,.0f} MiB uncompressed, "
                f"and the limit is {limit // MIB:,} MiB"
            )


class ArchiveReader:
    """Reads members by name, so that no path in the archive reaches the file system."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        check_sizes(archive.infolist())
        if (root := _find_root(archive)) is None:
            raise InvalidInputError(f"expected one {MANIFEST_NAME}, as `jsnorm export` writes it")
        self._root = root
        self.filenames = [n.removeprefix(root) for n in archive.namelist() if n.startswith(root)]
        for member in archive.infolist():
            is_encrypted = member.flag_bits & 1
            if is_encrypted or member.compress_type not in (
                zipfile.ZIP_STORED,
                zipfile.ZIP_DEFLATED,
            ):
                raise InvalidInputError(f"{member.filename[:100]!r} is encrypted or not deflated")
        with archive.open(root + MANIFEST_NAME) as file:
            try:
                self.manifest = Manifest.model_validate_json(file.read(MIB))
            except ValidationError:
                raise InvalidInputError(f"{MANIFEST_NAME} is not a valid manifest") from None
        if self.manifest.format_version != FORMAT_VERSION:
            raise InvalidInputError(
                f"it has format {self.manifest.format_version}, from jsnorm "
                f"{self.manifest.jsnorm_version[:50]}; upgrade jsnorm"
            )

    def iterate_lines(self, table_name: str) -> Iterator[bytes]:
        """Yield a table's rows. One that the manifest does not list has none."""
        if not (expected_count := self.manifest.row_counts.get(table_name)):
            return
        if (filename := get_table_filename(table_name)) not in self.filenames:
            raise InvalidInputError(f"{filename} is missing")
        row_count = 0
        with self._archive.open(self._root + filename) as file:
            while line := file.readline(MAX_ROW_BYTES + 1):
                if len(line) > MAX_ROW_BYTES:
                    raise TooLargeError(f"a row of {filename} exceeds {MAX_ROW_BYTES // MIB} MiB")
                row_count += 1
                yield line
        if row_count != expected_count:
            raise InvalidInputError(f"{filename} has {row_count:,} of {expected_count:,} rows")

    def extract_file(self, filename: str, path: Path) -> None:
        """Copy a .safetensors or .npz member to `path`, and check that it holds only arrays."""
        with self._archive.open(self._root + filename) as source, path.open("wb") as target:
            while chunk := source.read(MIB):
                target.write(chunk)
        try:
            if filename.endswith(".npz"):
                _check_array_file(path)
            else:
                with safe_open(path, "numpy"):
                    pass
        except (SafetensorError, ValueError, MemoryError, *_ZIP_ERRORS) as error:
            raise InvalidInputError(f"{filename} is not a valid file of arrays: {error}") from None


def _check_array_file(path: Path) -> None:
    with zipfile.ZipFile(path) as arrays:
        if sum(member.file_size for member in arrays.infolist()) > MAX_ARRAY_FILE_BYTES:
            raise ValueError(f"it exceeds {MAX_ARRAY_FILE_BYTES // MIB} MiB uncompressed")
        for member in arrays.infolist():
            with arrays.open(member) as file:
                np.lib.format.read_array(file, allow_pickle=False)


class _BoundedReader(BufferedReader):
    """`zipfile` reads and parses the whole list of members at once, before it can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > 2 * MAX_ROW_BYTES:
            raise TooLargeError(f"an archive holds at most {MAX_FILE_COUNT:,} files")
        return super().read(size)


@contextmanager
def open_archive(file: FileIO | BytesIO) -> Iterator[ArchiveReader]:
    """Yield a reader. Any fault in the archive becomes an `InvalidInputError` that says so."""
    try:
        with _BoundedReader(file) as reader, zipfile.ZipFile(reader) as archive:
            yield ArchiveReader(archive)
    except _ZIP_ERRORS as error:
        raise InvalidInputError(
            f"the archive is damaged, incomplete or not a zip file: {str(error)[:200]}"
        ) from None
    except InvalidInputError as error:
        raise InvalidInputError(f"the archive cannot be imported: {error}") from None
