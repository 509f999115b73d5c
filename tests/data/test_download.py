"""Download from a mock mirror on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from tenacity import wait_none

import jsnorm
from jsnorm.core.errors import DataMissingError, InvalidInputError
from jsnorm.core.registries.corruptions import list_corruption_names
from jsnorm.core.registries.datasets import get_dataset
from jsnorm.data import download, frost
from jsnorm.data.arrays import compute_file_digest
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.install import download_data
from tests.data.samples import (
    create_random_images,
    create_tar,
    patch_dataset,
    save_image,
    write_tiny_cifar,
)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    state = SimpleNamespace(directory=tmp_path / "served", fault=None, requests=[], headers=[])
    monkeypatch.setattr(download, "RETRY_WAIT", wait_none())
    state.directory.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = (state.directory / self.path[1:]).read_bytes()
            state.headers.append(self.headers)
            if isinstance(state.fault, list):
                self.send_part(content, state.fault.pop(0) if state.fault else len(content))
                return
            self.send_response(403 if state.fault == "forbidden" else 200)
            if state.fault != "truncated without length":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            half = content[: len(content) // 2]
            faults = {"truncated": half, "truncated without length": half, "altered": content[::-1]}
            self.wfile.write(faults.get(state.fault, content))

        def send_part(self, content, size):
            """Honor Range, and drop the connection after `size` bytes; None answers 503."""
            start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
            self.send_response(503 if size is None else 206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start:][: size or 0])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JSNORM_DOWNLOAD_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("JSNORM_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


@pytest.fixture
def publish_archive(mirror, monkeypatch):
    def publish_archive(directory, name, field):
        archive = getattr(get_dataset(name), field)
        digest = compute_file_digest(
            create_tar(directory, mirror.directory / archive.file_name), "md5"
        )
        patch_dataset(monkeypatch, name, **{field: archive._replace(checksum=f"md5:{digest}")})

    return publish_archive


@pytest.fixture
def cifar10(tmp_path, monkeypatch, publish_archive):
    publish_archive(
        write_tiny_cifar(tmp_path, "cifar-10-batches-bin", monkeypatch), "cifar10", "archive"
    )


def test_suite_downloads_once_and_reports_progress(mirror, cifar10):
    reports = []
    suites = [
        jsnorm.Suite("cifar10", progress=lambda *arguments: reports.append(arguments))
        for _ in "abc"
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda suite: suite.ensure_corruptions(["fog"]), suites))
    assert mirror.requests == ["/cifar-10-binary.tar.gz"]
    assert ("Downloading cifar-10-binary.tar.gz", 1) in reports
    assert all(0 <= fraction <= 1 for _, fraction in reports)
    assert np.array_equal(suites[0].images("test", "clean", 0), create_random_images(4, 32, 32, 3))
    assert suites[1].info.installed


@pytest.mark.parametrize("fault", ["forbidden", "truncated", "truncated without length", "altered"])
def test_download_data_installs_nothing_on_failure_and_can_be_retried(mirror, cifar10, home, fault):
    mirror.fault = fault
    with pytest.raises(DataMissingError, match="jsnorm data import"):
        download_data("cifar10")
    assert not get_dataset_info("cifar10").installed
    files = [path.name for path in home.rglob("*") if path.is_file() and path.stat().st_size]
    assert files == ["cifar-10-binary.tar.gz.partial"] * (fault == "truncated")
    mirror.fault = None
    download_data("CIFAR-10")
    assert get_dataset_info("cifar10").installed


def test_download_resumes_within_a_call_and_across_calls(mirror, cifar10, home):
    mirror.fault = [100, None, 50] + [0] * 20
    with pytest.raises(DataMissingError, match="resumes"):
        download_data("cifar10")
    download_data("cifar10")
    ranges = [headers["Range"] for headers in mirror.headers]
    assert ranges == [None, "bytes=100-", "bytes=100-"] + ["bytes=150-"] * 21
    assert mirror.headers[0]["User-Agent"].startswith("jsnorm/")
    assert get_dataset_info("cifar10").installed
    assert list((home / "downloads").iterdir()) == []


def test_download_that_never_starts_fails_after_five_attempts(mirror, cifar10):
    mirror.fault = [None] * 20
    with pytest.raises(DataMissingError, match="503"):
        download_data("cifar10")
    assert len(mirror.requests) == 5


def test_download_starts_over_after_a_corrupt_part(mirror, cifar10, home):
    (home / "downloads").mkdir(parents=True)
    (home / "downloads" / "cifar-10-binary.tar.gz.partial").write_bytes(b"another file")
    mirror.fault = []
    download_data("cifar10")
    assert [headers["Range"] for headers in mirror.headers] == ["bytes=12-", None]


def test_suite_sends_no_request_when_offline(mirror, cifar10, monkeypatch):
    monkeypatch.setenv("JSNORM_OFFLINE", "1")
    with pytest.raises(DataMissingError, match="jsnorm data download cifar10"):
        jsnorm.Suite("cifar10").ensure_corruptions([])
    with pytest.raises(DataMissingError, match="jsnorm data download frost"):
        jsnorm.Suite("digits").ensure_corruptions(["frost"])
    assert mirror.requests == []


def test_suite_downloads_corruptions_only_for_published_origin(
    tmp_path, monkeypatch, mirror, publish_archive
):
    publish_archive(
        write_tiny_cifar(tmp_path, "cifar-100-python", monkeypatch), "cifar100", "archive"
    )
    (directory := tmp_path / "CIFAR-100-C").mkdir()
    for name in list_corruption_names("image"):
        np.save(directory / f"{name}.npy", create_random_images(20, 32, 32, 3))
    np.save(directory / "labels.npy", np.uint8([99, 0, 3, 1] * 5))
    publish_archive(directory, "cifar100", "corrupted_archive")

    assert jsnorm.Suite("cifar100").get_identity("fog").origin == "generated"
    suite = jsnorm.Suite("cifar100", "published")
    suite.ensure_corruptions(["fog", "frost"])
    download_data("cifar100-c")
    assert mirror.requests == ["/cifar-100-python.tar.gz", "/CIFAR-100-C.tar"]
    assert suite.get_identity("frost").origin == "published"
    assert np.array_equal(
        suite.images("test", "frost", 3), create_random_images(20, 32, 32, 3)[8:12]
    )


def test_frost_images_are_equal_whether_downloaded_or_imported(mirror, monkeypatch, tmp_path):
    for seed, name in enumerate(frost.FROST_IMAGE_DIGESTS):
        save_image(mirror.directory / name, create_random_images(40, 50, 3, seed=seed))
        monkeypatch.setitem(
            frost.FROST_IMAGE_DIGESTS, name, compute_file_digest(mirror.directory / name, "sha256")
        )
    downloaded = jsnorm.corrupt(create_random_images(9, 8, 8, 3), "frost")
    assert len(mirror.requests) == 5

    monkeypatch.setenv("JSNORM_HOME", str(tmp_path / "other"))
    jsnorm.import_data(mirror.directory)
    assert np.array_equal(jsnorm.corrupt(create_random_images(9, 8, 8, 3), "frost"), downloaded)
    assert len(mirror.requests) == 5
    save_image(mirror.directory / "frost3.png", create_random_images(4, 4, 3))
    with pytest.raises(InvalidInputError, match=r"frost3\.png does not match"):
        jsnorm.import_data(mirror.directory)
