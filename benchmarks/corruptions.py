"""The generators against `imagecorruptions-imaug`: `python -m benchmarks.corruptions`.

Needs JSNORM_TEST_DATA and `pip install --no-deps imagecorruptions-imaug`; without `--no-deps` it
would put a second OpenCV beside the project's. The baseline takes one image at a time, so it is
timed on the first of the same images and scaled up, unless `--full` is given. Both sides are
warmed up and alternate; a figure is the median of at least three.
"""

import argparse
import subprocess
import sys
import warnings
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter

import imagecorruptions
import numpy as np
from sklearn.datasets import load_sample_images

import jsnorm
from benchmarks.fidelity import install_real_data
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.core.registries.corruptions import SEVERITIES, list_corruption_names

# A child inherits its parent's peak memory, so a small process in between starts the command.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", "from jsnorm.cli.data import app; app()", *sys.argv[1:]],
               check=True, capture_output=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024))
"""


def create_sample_crops(count):
    """224-pixel crops of scikit-learn's two sample images."""
    source_images = load_sample_images().images
    corners = np.random.default_rng(0).integers(0, (200, 400), (count, 2))
    return np.stack(
        [source_images[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
    )


def measure_corruption(name, images, sample):
    """Return each candidate's seconds per image, as a mean over the five severities."""
    candidates = {
        "baseline": (
            sample,
            lambda x, s: [imagecorruptions.corrupt(image, s, name) for image in x],
        ),
        "all cores": (images, lambda x, s: jsnorm.corrupt(x, name, s)),
        "one thread": (images, lambda x, s: jsnorm.corrupt(x, name, s, threads=1)),
        "singly": (sample, lambda x, s: [jsnorm.corrupt(image, name, s) for image in x]),
    }

    def corrupt_all_severities(batch, corrupt):
        for severity in SEVERITIES:
            corrupt(batch, severity)

    for batch, corrupt in candidates.values():
        corrupt_all_severities(batch[:1], corrupt)
    calls = {
        candidate: partial(corrupt_all_severities, *arguments)
        for candidate, arguments in candidates.items()
    }
    seconds = time_interleaved(calls, seconds=0.5, rounds=3, warmup=0)
    return [
        seconds[candidate] / (len(SEVERITIES) * len(batch))
        for candidate, (batch, _) in candidates.items()
    ]


def compare_corruptions(images, sample_size):
    times = {
        name: measure_corruption(name, images, images[:sample_size])
        for name in list_corruption_names("image")
    }
    total = np.sum(list(times.values()), axis=0)
    rows = [
        [name, *map(format_duration, row[:2]), *(f"{row[0] / seconds:.1f}x" for seconds in row[1:])]
        for name, row in {**times, "**All 19**": total}.items()
    ]
    print_table(
        f"{len(images):,} images of {images.shape[1]} px (baseline: {sample_size:,}), per image",
        ["Corruption", "Baseline", "jsnorm", "Faster", "On one thread", "One image a call"],
        rows,
    )
    baseline_seconds, seconds = total[:2] * len(SEVERITIES) * len(images)
    actual, baseline = format_duration(seconds), format_duration(baseline_seconds)
    print(f"\nThe whole suite: {actual}, against {baseline}.")


def time_export():
    with TemporaryDirectory() as directory:
        start = perf_counter()
        command = [sys.executable, "-c", PEAK_MEMORY, "export", "cifar10", directory]
        peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
        elapsed = format_duration(perf_counter() - start)
    print(f"\n`jsnorm data export cifar10`, 2.9 GB: {elapsed}, {peak / 1e6:.0f} MB at most.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    full = parser.parse_args().full
    warnings.simplefilter("ignore", RuntimeWarning)  # The baseline's spatter divides 0 by 0.
    print(describe_machine())
    with install_real_data():
        cifar = np.array(jsnorm.Suite("cifar10").images("test", "clean", 0))
        compare_corruptions(cifar, len(cifar) if full else 100)
        compare_corruptions(create_sample_crops(64), 64 if full else 4)
        time_export()
