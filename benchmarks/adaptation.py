"""`jsnorm.evaluate` with an adapter, against the same method as a plain PyTorch loop.

    python -m benchmarks.adaptation [--images 2000] [--batch-sizes 200 8]

Needs JSNORM_TEST_DATA, and works in a temporary home.
"""

import argparse
from functools import partial
from itertools import product

import torch

import jsnorm
from benchmarks.fidelity import install_real_data
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.checkpoints.extraction import read_weights
from jsnorm.checkpoints.weights import load_weights_strictly
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from tests.adaptation.plain_loops import configure_model, run_tent

CELLS = ("clean", 0), ("gaussian_noise", 5)
MEAN, STD = IMAGENET_STATISTICS


@torch.no_grad()
def run_batch_stats(source, batches):
    model, _ = configure_model(source)
    return [model(x) for x in batches]


def measure_adapter(model, adapt, batch_size, image_count, rounds):
    suite, accuracies = jsnorm.Suite("cifar10"), {}
    labels = torch.tensor(suite.labels("test", 0, image_count))
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    # The plain loop is handed its inputs, ready in memory.
    images = (torch.tensor(suite.images("test", *cell, 0, image_count)) for cell in CELLS)
    cells = [((x.permute(0, 3, 1, 2) / 255 - mean) / std).contiguous() for x in images]

    def run_plain_loop():
        loop = {"batch_stats": run_batch_stats, "tent": run_tent}[adapt]
        for inputs in cells:
            predictions = torch.cat(loop(model, inputs.split(batch_size))).argmax(1)
            accuracies["plain"] = (predictions == labels).float().mean().item()

    def run_jsnorm():
        options = {"images": (0, image_count), "mean": MEAN, "std": STD, "adapt": adapt}
        table = jsnorm.evaluate(model, "cifar10", *CELLS[1], adapt_batch_size=batch_size, **options)
        accuracies["jsnorm"] = table.accuracy.iloc[-1]

    candidates = {"plain": run_plain_loop, "jsnorm": run_jsnorm}
    plain_time, jsnorm_time = time_interleaved(candidates, 0, rounds, warmup=0).values()
    return (
        *(adapt, batch_size, format_duration(plain_time), format_duration(jsnorm_time)),
        f"{plain_time / jsnorm_time:.2f}",
        f"{accuracies['plain']:.1%} and {accuracies['jsnorm']:.1%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[200, 64, 8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with install_real_data() as shared:
        model = build_model("resnet20", ModelOptions(10, (32, 32)))
        weights = read_weights(shared / "data" / "checkpoints" / "resnet20-12fca82f.th")
        load_weights_strictly(model, weights.state, "resnet20")
        measure_adapter(model, "tent", 200, 200, 1)  # Loads the kernels.
        measure = partial(measure_adapter, model, image_count=options.images, rounds=options.rounds)
        print_table(
            f"ResNet-20, {len(CELLS)} cells of {options.images:,} images; {describe_machine()}",
            ["Adapter", "Batch size", "Plain loop", "jsnorm", "Speedup", "Corrupted accuracy"],
            (measure(*case) for case in product(["batch_stats", "tent"], options.batch_sizes)),
        )


if __name__ == "__main__":
    main()
