"""How close the generated CIFAR-10-C is to the published one: `python -m benchmarks.fidelity`.

Needs JSNORM_TEST_DATA. By default the model scores the 15 cells of severity 5; with `--full`, all
45 cells whose published errors are known. Exits with 1 if a target is missed.
"""

import argparse
import csv
import hashlib
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jsnorm
from benchmarks.timing import describe_machine, print_table
from jsnorm.core.registries.corruptions import SEVERITIES, get_corruption_groups
lazy from tests.support.resnet26_gn import load_resnet26_gn

GROUPS = get_corruption_groups("image")
EXACT = (
    *("defocus_blur", "zoom_blur", "brightness", "contrast"),
    *("pixelate", "gaussian_blur", "saturate"),
)
MAX_Z, MAX_CELL_POINTS, MAX_MEAN_POINTS = 4, 1.5, 0.3


@contextmanager
def install_real_data():
    """Install CIFAR-10 and the frost images in a fresh home, and yield the data's directory."""
    if not os.environ.get("JSNORM_TEST_DATA"):
        sys.exit("Set JSNORM_TEST_DATA to the directory of real data and reference values.")
    shared = Path(os.environ["JSNORM_TEST_DATA"])
    with TemporaryDirectory() as home:
        os.environ |= {"JSNORM_HOME": home, "JSNORM_ARTIFACT_URL": "", "JSNORM_OFFLINE": "1"}
        unpack = [sys.executable, shared / "tools" / "unpack_cifar10.py", home]
        subprocess.run(unpack, check=True, capture_output=True)
        jsnorm.import_data(Path(home, "cifar-10-batches-bin"))
        jsnorm.import_data(shared / "data" / "frost")
        yield shared


def published_md5(shared):
    lines = (shared / "reference" / "cifar10c.md5").read_text().splitlines()
    return {name.removesuffix(".npy"): md5 for md5, name in map(str.split, lines)}


def npy_md5(array):
    np.save(file := io.BytesIO(), array)
    return hashlib.md5(file.getbuffer()).hexdigest()


def read_reference(shared, name):
    with (shared / "reference" / name).open() as file:
        return list(csv.DictReader(file))


def image_statistics(clean, corrupted):
    """Each image's mean change, RMS change and roughness, in grey levels."""
    corrupted = corrupted.astype(np.int16)
    change = (corrupted - clean).reshape(len(clean), -1)
    squares = np.einsum("ij,ij->i", change, change, dtype=np.int64)
    return {
        "mean_change": change.mean(axis=1),
        "rms_change": np.sqrt(squares / change.shape[1]),
        "roughness": np.abs(np.diff(corrupted, axis=2)).reshape(len(clean), -1).mean(axis=1),
    }


def deviations(clean, corrupted, reference):
    """For each statistic: its mean's distance in standard errors, and its spread's ratio."""
    found = []
    for name, values in image_statistics(clean, corrupted).items():
        mean, sd = float(reference[name]), float(reference[f"{name}_sd"])
        error = sd * np.sqrt(1 / len(values) + 1 / 10_000)
        found.append((abs(values.mean() - mean) / error, values.std() / sd))
    return found


def check_images(shared):
    clean, md5 = np.array(jsnorm.Suite("cifar10").images("test", "clean", 0)), published_md5(shared)
    rows = read_reference(shared, "corruption_statistics.csv")
    reference = {(row["corruption"], int(row["severity"])): row for row in rows}
    table, passed = [], True
    for name in GROUPS["all"]:
        cells = [jsnorm.corrupt(clean, name, severity) for severity in SEVERITIES]
        if name in EXACT:
            same = npy_md5(np.concatenate(cells)) == md5[name]
            table.append([name, "identical" if same else "DIFFERENT", "", ""])
        else:
            found = [deviations(clean, cells[s - 1], reference[name, s]) for s in SEVERITIES]
            z, spread = np.reshape(found, (-1, 2)).T
            same = z.max() < MAX_Z
            table.append([name, "", f"{z.max():.1f}", f"{spread.min():.2f} to {spread.max():.2f}"])
        passed &= same
    header = ["Corruption", "Bytes", "Worst of 15 means, in standard errors", "Ratio of spreads"]
    print_table("The 10,000 test images at five severities", header, table)
    return passed


def check_model(shared, severities):
    model = load_resnet26_gn(shared / "data" / "checkpoints" / "resnet26_gn.pt")
    rows = read_reference(shared, "resnet26_gn_published_error.csv")
    published = {int(row["severity"]): row for row in rows}
    scores = jsnorm.evaluate(model, "cifar10", "benchmark", severities, origin="generated")
    error = {
        (row.corruption, row.severity): 100 * (1 - row.accuracy) for row in scores.itertuples()
    }
    gap = {
        (name, severity): error[name, severity] - float(published[severity][name])
        for name in GROUPS["benchmark"]
        for severity in severities
    }
    print_table(
        "resnet26_gn.pt: error on generated data in points, and its distance from the published",
        ["Corruption", *(f"Severity {severity}" for severity in severities)],
        (
            [name, *(f"{error[name, s]:.2f} ({gap[name, s]:+z.2f})" for s in severities)]
            for name in GROUPS["benchmark"]
        ),
    )
    worst, mean = max(map(abs, gap.values())), np.mean(list(gap.values()))
    print(
        f"\nClean error {error['clean', 0]:.2f}. Worst cell {worst:.2f}, mean {mean:+.2f} points."
    )
    return worst <= MAX_CELL_POINTS and abs(mean) <= MAX_MEAN_POINTS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    severities = [1, 3, 5] if parser.parse_args().full else [5]
    print(describe_machine())
    with install_real_data() as shared:
        sys.exit(0 if all([check_images(shared), check_model(shared, severities)]) else 1)
