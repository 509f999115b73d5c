import io
import tarfile
import zipfile

import pytest

import jsnorm
from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.progress import ignore_progress
from jsnorm.data import arrays
from jsnorm.data.importers.archives import extract_archive
from tests.data.samples import create_tar, write_class_directories


@pytest.fixture
def target(tmp_path):
    (tmp_path / "outer" / "target").mkdir(parents=True)
    return tmp_path / "outer" / "target"


def write_archive(path, name, kind=tarfile.REGTYPE):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "x")
    else:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, ".."
        with tarfile.open(path, "w") as archive:
            archive.addfile(member, io.BytesIO())
    return path


@pytest.mark.parametrize("suffix", [".tar", ".zip"])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{outer}/out", "C:/out"])
def test_extract_archive_rejects_path_outside_directory(tmp_path, target, suffix, name):
    archive = write_archive(tmp_path / f"a{suffix}", name.format(outer=target.parent))
    with pytest.raises(InvalidInputError, match="outside its directory"):
        extract_archive(archive, target, ignore_progress)
    assert list(target.parent.rglob("*")) == [target]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_extract_archive_rejects_links_and_devices(tmp_path, target, kind):
    with pytest.raises(InvalidInputError, match="link or a device"):
        extract_archive(write_archive(tmp_path / "a.tar", "up", kind), target, ignore_progress)


def test_extract_archive_rejects_oversized_member_from_header(tmp_path, target):
    member = tarfile.TarInfo("vast")
    member.size = 10**12
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    with pytest.raises(TooLargeError, match="100 GB"):
        extract_archive(tmp_path / "a.tar", target, ignore_progress)


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_ARCHIVE_FILES"])
def test_extract_archive_checks_zip_limits_before_writing(tmp_path, target, monkeypatch, limit):
    monkeypatch.setattr(arrays, limit, 0)
    with pytest.raises(TooLargeError):
        extract_archive(write_archive(tmp_path / "a.zip", "one"), target, ignore_progress)
    assert not any(target.iterdir())


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.zst"])
@pytest.mark.parametrize("kept_fraction", [0, 0.25, 0.5, 0.51])
def test_import_data_rejects_truncated_archive(tmp_path, home, name, kept_fraction):
    """`tarfile` accepts an uncompressed tar that is truncated between two members."""
    archive = create_tar(
        write_class_directories(tmp_path / "pets", images_per_class=20), tmp_path / name
    )
    content = archive.read_bytes()
    archive.write_bytes(content[: int(len(content) * kept_fraction)])
    with pytest.raises(InvalidInputError, match="truncated or damaged"):
        jsnorm.import_data(archive)
    assert not any((home / "cache" / "scratch").iterdir())


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_extract_archive_rejects_damaged_zip(tmp_path, target, method):
    with zipfile.ZipFile(
        file := tmp_path / "a.zip", "w", getattr(zipfile, f"ZIP_{method}")
    ) as item:
        item.writestr("name", str(list(range(999))))
    content = file.read_bytes()
    file.write_bytes(content[:40] + b"\xff" * 40 + content[80:])
    with pytest.raises(InvalidInputError, match="truncated or damaged"):
        extract_archive(file, target, ignore_progress)
