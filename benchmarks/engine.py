"""Whole jobs and evaluation against plain scripts, and the service's overhead.

    python -m benchmarks.engine [--device cuda]

Needs JSNORM_TEST_DATA, and works in a temporary home.
"""

import argparse
import os
from collections import Counter
from functools import partial
from itertools import product
from statistics import mean, median
from time import perf_counter, sleep

import numpy as np
import torch
from scipy.stats import ttest_rel

import jsnorm
from benchmarks import plain_script
from benchmarks.fidelity import install_real_data
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.checkpoints.extraction import read_weights
from jsnorm.checkpoints.weights import load_weights_strictly
from jsnorm.core.settings import Settings
from jsnorm.data.suite import Suite
from jsnorm.kernels._compat import use_ieee_float32
from jsnorm.launcher.local import run_local_service
from jsnorm.models.classifier import build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.presets import read_preset
from jsnorm.runs.assembly import build_sampler
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides, read_document
from jsnorm.spec.plan import plan_job
from jsnorm.tasks.base import create_task
from jsnorm.training.device import describe_device
from jsnorm.training.trainer import derive_stream_seed
from tests.support.resnet26_gn import load_resnet26_gn

KINDS = ["batch", "js_batch", "r_layer"]
PROTOCOL = apply_overrides(
    read_document(read_preset("rlayernorm-paper")),
    {"norms": KINDS, "evaluate.adapt": "none", "reuse": False},
)
STUDIES = {
    "The paper's protocol": PROTOCOL,
    "Five epochs of it with ResNet-20": apply_overrides(
        PROTOCOL, {"model": "resnet20", "train.epochs": 5, "seeds": PROTOCOL["seeds"][:2]}
    ),
}


def time_call(call, rounds=1):
    """Return the median seconds, and the last result."""
    seconds = []
    for _ in range(rounds):
        start = perf_counter()
        result = call()
        seconds.append(perf_counter() - start)
    return median(seconds), result


def build_script(spec, device):
    """The plain script is given the service's initial weights and batches, ready in memory."""
    suite = Suite("cifar10")
    job = plan_job(parse_spec(spec), suite.info, {})
    plan, cpu = job.variants[0].plan, torch.device("cpu")
    bounds = plan.evaluate.images
    cells = [torch.tensor(suite.images("test", *cell, *bounds)) for cell in plan.evaluate.cells]
    labels, batches = torch.tensor(suite.labels("test", *bounds)), {}
    for seed in job.seeds:
        source = build_sampler(
            plan.model_copy(update={"seed": seed}), create_task(suite.info), suite
        )
        batches[seed] = [
            b[:2] for n in range(plan.train.epochs) for b in source.iterate_epoch(n + 1, cpu)
        ]

    def measure_corrupted_accuracy(kind, seed):
        arguments = derive_stream_seed(seed, 0), batches[seed], cells, labels, device
        return mean(plain_script.train_and_test(plan.model, kind, *arguments)[1:])

    def run_script():
        scores = {
            kind: [measure_corrupted_accuracy(kind, seed) for seed in job.seeds] for kind in KINDS
        }
        for kind in KINDS[1:]:
            ttest_rel(scores[kind], scores["batch"])
        return [mean(scores[kind]) for kind in KINDS]

    return run_script


def run_job(client, spec):
    methods = client.submit(spec).wait(progress=False).compare(baseline="batch").methods
    means = {method.method: method.mean for method in methods}
    return [means[kind] for kind in KINDS]


def time_script(spec, device):
    build_script(apply_overrides(spec, {"train.epochs": 1, "seeds": 2}), device)()  # Loads kernels.
    return time_call(build_script(spec, device))


def time_service(client, spec, device):
    warm_up_changes = {"train.epochs": 1, "seeds": 3 * len(client.workers())}
    run_job(client, apply_overrides(spec, warm_up_changes))  # Loads kernels.
    return time_call(partial(run_job, client, spec), 1 if device == "cpu" else 3)


def build_study_row(work, script_result, service_result):
    (plain_time, expected), (jsnorm_time, actual) = script_result, service_result
    # The same work, but rounding makes two trainings diverge as a change of seed would.
    np.testing.assert_allclose(actual, expected, atol=0.04)
    formatted = [", ".join(f"{accuracy:.1%}" for accuracy in side) for side in (expected, actual)]
    return work, plain_time, jsnorm_time, " against ".join(formatted)


def measure_studies(options):
    """Return the studies' rows, and the service's overhead with each number of workers."""
    scripts = {name: time_script(spec, options.device) for name, spec in STUDIES.items()}
    rows, overheads = [], []
    for workers in options.workers:
        with run_local_service(Settings(), workers=workers) as service:
            client, workers = jsnorm.Client(service.url), len(service.processes) - 1
            while len(client.workers()) < workers:
                service.check_processes()
                sleep(0.2)
            for name, spec in STUDIES.items():
                work = f"{name}, {len(KINDS) * len(spec['seeds'])} runs, workers: {workers}"
                result = time_service(client, spec, options.device)
                rows.append(build_study_row(work, scripts[name], result))
            overheads.append(measure_overhead(client))
    return rows, overheads


def measure_evaluation(name, model, device, count):
    suite, corruptions = Suite("cifar10"), ["gaussian_noise", "contrast"]
    severities = [3] if device == "cpu" else [1, 2, 3, 4, 5]
    cells = [("clean", 0), *product(corruptions, severities)]
    labels = suite.labels("test", 0, count)
    model.to(device).eval()

    def run_plain_loop():
        images = (suite.images("test", *cell, 0, count) for cell in cells)
        return [plain_script.count_correct(model, cell, labels, device) for cell in images]

    def run_jsnorm():
        table = jsnorm.evaluate(model, "cifar10", corruptions, severities, images=(0, count))
        return (table.accuracy * count).round().astype(int).tolist()

    # The baseline is timed as it is usually run, in TF32 on a GPU, but checked in float32.
    with use_ieee_float32():
        exact = run_plain_loop()
    counts = run_jsnorm()
    assert counts == exact, (counts, exact)
    plain_time, jsnorm_time = time_interleaved(
        {"plain": run_plain_loop, "jsnorm": run_jsnorm}, 0, 3, warmup=0
    ).values()
    return (
        f"{name}, {len(cells)} cells of {count:,}",
        plain_time,
        jsnorm_time,
        f"{sum(counts):,} correct in both",
    )


def load_networks(directory):
    built_in = build_classifier("resnet20", ModelOptions())
    load_weights_strictly(
        built_in.network, read_weights(directory / "resnet20-12fca82f.th").state, "resnet20"
    )
    third_party = load_resnet26_gn(directory / "resnet26_gn.pt")
    return {
        "Evaluating ResNet-20": built_in,
        "Evaluating a user's ResNet-26 with GroupNorm": third_party,
    }


def measure_overhead(client):
    """Return the fraction of a job's time that its busiest worker spends outside the engine."""

    def time_job(epochs, seeds):
        spec = apply_overrides(PROTOCOL, {"norms": "batch", "seeds": seeds, "train.epochs": epochs})
        wall, done = time_call(lambda: client.submit(spec).wait(progress=False))
        return wall, [client.run(run.id) for run in done.detail().runs]

    workers = len(client.workers())
    _, runs = time_job(10, workers)
    epochs = round(10 * 5 / mean(run.record.seconds["train"] for run in runs))
    wall, runs = time_job(epochs, 2 * workers)
    busy = Counter()
    for run in runs:
        busy[run.worker] += run.record.seconds["total"]
    size = f"{len(runs)} runs of {format_duration(busy.total() / len(runs))}, workers: {workers}"
    return size, format_duration(wall), f"{1 - max(busy.values()) / wall:.1%}"


def print_measurements(options, checkpoints):
    rows, overheads = measure_studies(options)
    for name, model in load_networks(checkpoints).items():
        rows.append(measure_evaluation(name, model, options.device, 10_000))
    print_table(
        f"{describe_device(options.device)}, {describe_machine()}, PyTorch {torch.__version__}",
        ["Work", "Plain script", "jsnorm", "Speed-up", "Results"],
        [
            (work, format_duration(a), format_duration(b), f"{a / b:.1f}x", same)
            for work, a, b, same in rows
        ],
    )
    print_table("Outside the engine", ["Job", "Submit to end", "Queue and database"], overheads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, nargs="+", default=[None], help="counts to try")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in "URL", "DATABASE_URL", "BROKER_URL":
        os.environ.pop(f"JSNORM_{name}", None)
    with install_real_data() as shared:
        print_measurements(options, shared / "data" / "checkpoints")


if __name__ == "__main__":
    main()
