"""Extract untrusted tar and zip archives."""

import shutil
import tarfile
import zipfile
from pathlib import Path, PureWindowsPath
from typing import IO

from jsnorm.core.errors import InvalidInputError, JsnormError, TooLargeError
from jsnorm.core.progress import ProgressCallback
from jsnorm.data import arrays
from jsnorm.data.store import check_disk_space

ARCHIVE_SUFFIXES = (".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tgz", ".tar", ".zip")


def extract_archive(archive: Path, directory: Path, progress_callback: ProgressCallback) -> None:
    """Extract the regular files of `archive` into `directory`. Links and devices are rejected."""
    extractor = _ArchiveExtractor(archive, directory, progress_callback)
    try:
        if archive.suffix.lower() in (".zip", ".npz"):
            extractor.extract_zip()
        else:
            extractor.extract_tar()
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"The names in {archive} are not UTF-8. Extract it manually and import the directory."
        ) from error
    except JsnormError:
        raise
    except Exception as error:  # Each codec raises its own exception types.
        raise InvalidInputError(f"{archive} is truncated or damaged: {error}") from error
    progress_callback(1, extractor.phase)


class _ArchiveExtractor:
    def __init__(self, archive: Path, directory: Path, progress_callback: ProgressCallback) -> None:
        self._archive, self._directory, self._progress_callback = (
            archive,
            directory,
            progress_callback,
        )
        self.phase = f"Extracting {archive.name}"

    def extract_zip(self) -> None:
        with zipfile.ZipFile(self._archive, metadata_encoding="utf-8") as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            total_bytes = sum(member.file_size for member in members)
            self._check_limits(len(members), total_bytes)
            check_disk_space(self._directory, total_bytes)
            for index, member in enumerate(members):
                self._progress_callback(index / len(members), self.phase)
                with archive.open(member) as content:
                    self._write_member(member.filename, content)

    def extract_tar(self) -> None:
        total_bytes, archive_bytes = 0, self._archive.stat().st_size
        with self._archive.open("rb") as file, tarfile.open(fileobj=file) as archive:
            for member_count, member in enumerate(archive, 1):
                total_bytes += member.size
                self._check_limits(member_count, total_bytes)
                if member.isdir():
                    continue
                content = archive.extractfile(member) if member.isfile() else None
                if content is None:
                    raise InvalidInputError(
                        f"{self._archive} contains a link or a device, {member.name!r}. Extract it "
                        "manually, if you trust it, and import the directory."
                    )
                check_disk_space(self._directory, member.size)
                self._write_member(member.name, content)
                self._progress_callback(file.tell() / archive_bytes, self.phase)
            # tarfile accepts truncation between members, so check for the end-of-archive block.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("the end-of-archive block is missing")

    def _check_limits(self, file_count: int, total_bytes: int) -> None:
        if file_count > arrays.MAX_ARCHIVE_FILES or total_bytes > arrays.MAX_UNPACKED_BYTES:
            raise TooLargeError(
                f"{self._archive} exceeds the limit for an archive: {arrays.MAX_ARCHIVE_FILES:,} "
                f"files and {arrays.MAX_UNPACKED_BYTES / 1e9:g} GB extracted"
            )

    def _write_member(self, name: str, content: IO[bytes]) -> None:
        path = PureWindowsPath(name)  # Parses both separators, and drive letters.
        if path.anchor or ".." in path.parts or any(PureWindowsPath(p).drive for p in path.parts):
            raise InvalidInputError(f"{self._archive} would write outside its directory: {name!r}")
        target = self._directory.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)
