import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsnorm.core.errors import UnavailableError
from jsnorm.data import arrays, cache
from jsnorm.data.cache import Cache, CacheKey
from jsnorm.data.store import DataStore
from tests.data.samples import create_uniform_images

CACHE_KEY = CacheKey("mine", "variant", "fog", 1)


class RecordingCell:
    """A cell whose image i has the pixel value i."""

    def __init__(self):
        self.cache, self.generated_indices = Cache(DataStore()), []

    def generate(self, start, stop):
        self.generated_indices += range(start, stop)
        return create_uniform_images(range(start, stop))

    def load_range(self, start, stop, key=CACHE_KEY):
        images = self.cache.load_samples(key, start, stop, (8, 8, 3), self.generate)
        assert np.array_equal(images, create_uniform_images(range(start, stop)))
        return images


def test_load_samples_generates_only_requested_samples_once(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_ELEMENTS", 7 * 8 * 8 * 3)

    @given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), max_size=6))
    def check_property(requests):
        cell = RecordingCell()
        cell.cache.clear()
        for start, count in requests:
            cell.load_range(start, start + count)
        expected = {i for start, count in requests for i in range(start, start + count)}
        assert sorted(cell.generated_indices) == sorted(expected)

    check_property()


def test_clear_deletes_one_dataset_and_keeps_open_maps():
    cell = RecordingCell()
    cell.load_range(0, 5)
    mapped = cell.load_range(0, 10)
    cell.load_range(0, 10, CACHE_KEY._replace(dataset="other"))
    size = 128 + mapped.nbytes
    assert cell.cache.list_entries() == [(name, "variant", 1, size) for name in ("mine", "other")]
    assert cell.cache.clear("mine") == size
    assert [entry.dataset for entry in cell.cache.list_entries()] == ["other"]
    assert np.array_equal(mapped, create_uniform_images(range(10)))


def test_load_samples_regenerates_interrupted_or_damaged_cell(home):
    cell = RecordingCell()

    def raise_interrupt(start, stop):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cell.cache.load_samples(CACHE_KEY, 0, 10, (8, 8, 3), raise_interrupt)
    assert cell.cache.list_entries() == []
    cell.load_range(0, 10)
    os.truncate(next(home.rglob("0-10.npy")), 500)
    cell.load_range(0, 10)
    assert len(cell.generated_indices) == 20


def test_load_samples_evicts_least_recently_used_on_full_disk(home, monkeypatch):
    def get_disk_usage(_):
        used_bytes = sum(path.stat().st_size for path in home.rglob("*.npy"))
        return SimpleNamespace(free=cache._RESERVED_BYTES + 5000 - used_bytes)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    cell = RecordingCell()
    for start in (0, 10):
        cell.load_range(start, start + 10)
        os.utime(next(home.rglob(f"{start}-*.npy")), (start, start))
    cell.load_range(0, 10)
    cell.load_range(20, 30)
    with pytest.raises(UnavailableError, match="MB more disk space"):
        cell.load_range(100, 200)
    assert sorted(path.name for path in home.rglob("*.npy")) == ["0-10.npy", "20-30.npy"]


WORKER_SCRIPT = """
import sys, time, numpy as np
from jsnorm.data.cache import Cache, CacheKey
from jsnorm.data.store import DataStore

def generate(start, stop):
    print("generated")
    time.sleep(0.3)
    return np.full((stop - start, 8, 8, 3), 7, np.uint8)

print("ready", flush=True)
sys.stdin.read()
key = CacheKey("a", "b", "fog", 1)
assert (Cache(DataStore()).load_samples(key, 0, 9, (8, 8, 3), generate) == 7).all()
"""


def test_load_samples_generates_once_for_concurrent_processes():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], **pipes) for _ in range(2)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 2
    for worker in workers:
        worker.stdin.close()
    assert "".join(worker.stdout.read() for worker in workers) == "generated\n"
    assert [worker.wait() for worker in workers] == [0, 0]


MEMORY_SCRIPT = """
import re, sys, jsnorm
from pathlib import Path
jsnorm.import_data(sys.argv[1])
print(jsnorm.Suite("large").images("test", "contrast", 1).nbytes)
print(1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_import_and_corruption_use_less_memory_than_dataset_size(tmp_path, home):
    count = 150_000
    images = np.broadcast_to(create_uniform_images([9], 32), (count, 32, 32, 3))
    np.savez(tmp_path / "large.npz", x_test=images, y_test=np.arange(count) // (count // 2))
    command = [sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "large.npz"]
    size, peak = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    (tmp_path / "large.npz").unlink()
    shutil.rmtree(home)
    assert size == images.size
    assert peak < 0.7 * size


def test_load_samples_evicts_least_recently_used_above_size_limit(home, monkeypatch):
    monkeypatch.setenv("JSNORM_CACHE_GB", str(4200 / 1e9))  # Two files of 2,048 bytes.
    cell = RecordingCell()
    for access_time, severity in enumerate([1, 2, 1, 3], 1):
        cell.load_range(0, 10, CACHE_KEY._replace(severity=severity))
        os.utime(next(home.rglob(f"fog/{severity}/*.npy")), (access_time, access_time))
    assert {path.parent.name for path in home.rglob("0-10.npy")} == {"1", "3"}
    images = cell.load_range(0, 30, CACHE_KEY._replace(severity=4))
    assert [entry.bytes for entry in cell.cache.list_entries()] == [4096]
    assert np.array_equal(images, create_uniform_images(range(30)))


def test_load_samples_lists_files_rarely_and_keeps_size_limit(home, monkeypatch):
    monkeypatch.setenv("JSNORM_CACHE_GB", str(100 * 320 / 1e9))  # 100 files of one image.
    cell = RecordingCell()
    with patch.object(cache, "_stat_files", wraps=cache._stat_files) as spy:
        for index in range(130):
            cell.load_range(index, index + 1)
            assert len(list(home.rglob("*.npy"))) <= 100
            if index == 99:
                assert spy.call_count == 1
    assert spy.call_count <= 7
    assert len(list(home.rglob("*.npy"))) >= 95
    next(home.rglob("corrupted.size")).write_text("")
    cell.load_range(130, 160)
    assert sum(entry.bytes for entry in cell.cache.list_entries()) <= 100 * 320
