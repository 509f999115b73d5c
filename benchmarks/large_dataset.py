"""Time and peak memory of importing and evaluating a set laid out as ImageNet's validation set.

The files are links to ten JPEGs of ImageNet's usual size, and the model is tiny, so the times
are those of the data path. The largest size needs 15 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
from PIL import Image

from benchmarks.timing import describe_machine, format_duration, print_table
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES

SOURCE_COUNT = 10
MODEL = """
import jsnorm, pathlib, torch
from PIL import Image
from torch import nn
from torchvision import transforms as T

model = nn.Sequential(nn.Conv2d(3, 8, 32, 32), nn.Flatten(), nn.Linear(392, 1000))
transform = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor()])

class Files(torch.utils.data.Dataset):
    paths = sorted(pathlib.Path("val").iterdir())
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return transform(Image.open(self.paths[index]).convert("RGB")), index % 1000
"""
PLAIN_LOOP = """
with torch.no_grad():
    for x, y in torch.utils.data.DataLoader(Files(), 64):
        (model(x).argmax(1) == y).sum()
"""
STEPS = {
    "import": ("`jsnorm data import`", ["-m", "jsnorm", "data", "import", "val"]),
    "name": ("`evaluate` by name", ["-c", f"{MODEL}jsnorm.evaluate(model, 'imagenet', 'clean')"]),
    "path": ("`evaluate` on the path", ["-c", f"{MODEL}jsnorm.evaluate(model, './val', 'clean')"]),
    "dataset": (
        "`evaluate` on a `Dataset`",
        ["-c", f"{MODEL}jsnorm.evaluate(model, Files(), 'clean')"],
    ),
    "plain": ("A plain `DataLoader` loop", ["-c", MODEL + PLAIN_LOOP]),
}


def write_validation_set(root: Path, image_count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(SOURCE_COUNT):
        # Upscaled noise compresses to about 110 kB, as ImageNet's photographs do.
        noise = Image.fromarray(generator.integers(0, 256, (94, 125, 3), np.uint8))
        noise.resize((500, 375) if index else (375, 500)).save(root / f"{index}.jpg", quality=92)
    (root / "val").mkdir()
    for index in range(image_count):
        link = root / "val" / f"ILSVRC2012_val_{index + 1:08}.JPEG"
        link.hardlink_to(root / f"{index % SOURCE_COUNT}.jpg")
    labels = IMAGENET_CLASSES * (image_count // len(IMAGENET_CLASSES) + 1)
    (root / "imagenet_2012_validation_synset_labels.txt").write_text(
        "\n".join(labels[: max(image_count, len(IMAGENET_CLASSES))])
    )


def measure_steps(image_count: int, steps: list[str]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as directory:
        write_validation_set(Path(directory), image_count)
        environment = os.environ | {"JSNORM_HOME": f"{directory}/home", "JSNORM_ARTIFACT_URL": ""}
        for title, arguments in map(STEPS.__getitem__, steps):
            command, start = [sys.executable, *arguments], perf_counter()
            with subprocess.Popen(
                command, cwd=directory, env=environment, stdout=subprocess.DEVNULL
            ) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise RuntimeError(f"{title} failed with status {status}")
            times = perf_counter() - start, usage.ru_utime + usage.ru_stime
            memory = f"{usage.ru_maxrss / 1024:,.0f} MiB"
            yield [title, f"{image_count:,}", *map(format_duration, times), memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[500, 5000, 50_000])
    parser.add_argument("--steps", choices=STEPS, nargs="+", default=list(STEPS))
    options = parser.parse_args()
    print_table(
        f"Images of 224 pixels, with the start of the process; {describe_machine()}",
        ["Step", "Images", "Time", "CPU time", "Peak memory"],
        (*measure_steps(count, options.steps) for count in options.images),
    )


if __name__ == "__main__":
    main()
