"""A three-norm job of segmentation, and one of point clouds, against plain scripts on the CPU.

    python -m benchmarks.tasks [--fraction 0.25] [DATASET ...]

Needs JSNORM_TEST_DATA, and works in a temporary home.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import sleep

import torch
from joblib import cpu_count
from scipy.stats import ttest_rel

import jsnorm
from benchmarks import plain_tasks
from benchmarks.engine import KINDS, build_study_row, run_job, time_call
from benchmarks.timing import describe_machine, format_duration, print_table
from jsnorm.core.settings import Settings
from jsnorm.launcher.local import run_local_service
from jsnorm.runs.assembly import build_sampler
from jsnorm.spec import parse_spec
from jsnorm.spec.plan import plan_job
from jsnorm.tasks.base import create_task
from jsnorm.training.device import describe_device
from jsnorm.training.optimizer import compute_learning_rates
from jsnorm.training.trainer import derive_stream_seed

STUDIES = {
    "camvid": {
        "import": {"path": "camvid/camvid-240x180.tar.gz"},
        "model": "unet",
        "train": {"batch_size": 8, "lr": 0.005},
        "corruptions": ["gaussian_noise", "contrast"],
        "sample_counts": (192, 64),
    },
    "modelnet10": {
        "import": {"path": "modelnet10/modelnet10.npz", "up_axis": "z"},
        "model": "pointnet",
        "train": {"batch_size": 32, "lr": 0.003},
        "corruptions": ["jitter", "dropout_local", "add_local"],
        "sample_counts": (1280, 256),
    },
}
WARM_UP_FRACTION = 1 / 16


def create_spec(dataset, fraction):
    study = STUDIES[dataset]
    train_count, test_count = (round(fraction * count) for count in study["sample_counts"])
    train = {"epochs": 1, "images": [0, train_count], "optimizer": "adam"}
    evaluate = {"corruptions": study["corruptions"], "severities": [3], "images": [0, test_count]}
    return {
        "dataset": dataset,
        "model": study["model"],
        "norms": KINDS,
        "seeds": 2,
        "reuse": False,
        "tune": False,
        "train": study["train"] | train,
        "evaluate": evaluate,
    }


def build_script(spec):
    """The plain script is given the service's initial weights, batches and cells, in memory."""
    suite = jsnorm.Suite(spec["dataset"])
    job, task = plan_job(parse_spec(spec), suite.info, {}), create_task(suite.info)
    plan, cpu = job.variants[0].plan, torch.device("cpu")
    cells = [
        [
            torch.tensor(load("test", *cell, *plan.evaluate.images))
            for load in (suite.images, suite.map_targets)
        ]
        for cell in plan.evaluate.cells
    ]
    batches = {}
    for seed in job.seeds:
        sampler = build_sampler(plan.model_copy(update={"seed": seed}), task, suite)
        batches[seed] = [batch[:2] for batch in sampler.iterate_epoch(1, cpu)]
    rates = compute_learning_rates(plan.train, sampler.batch_size, sampler.steps_per_epoch).tolist()

    def measure_corrupted_score(kind, seed):
        arguments = task.class_count, derive_stream_seed(seed, 0), batches[seed], rates, cells
        return mean(plain_tasks.train_and_test(plan.model, kind, *arguments)[1:])

    def run_script():
        scores = {kind: [measure_corrupted_score(kind, s) for s in job.seeds] for kind in KINDS}
        for kind in KINDS[1:]:
            ttest_rel(scores[kind], scores["batch"])
        return [mean(scores[kind]) for kind in KINDS]

    return run_script


def measure_studies(datasets, fraction):
    script_results = {}
    for dataset in datasets:
        build_script(create_spec(dataset, WARM_UP_FRACTION))()
        script_results[dataset] = time_call(build_script(create_spec(dataset, fraction)))
    with run_local_service(Settings(), workers=None) as service:
        client, worker_count = jsnorm.Client(service.url), len(service.processes) - 1
        while len(client.workers()) < worker_count:
            service.check_processes()
            sleep(0.2)
        for dataset in datasets:
            spec = create_spec(dataset, fraction)
            # Enough runs for every worker to load the kernels of every norm.
            run_job(client, create_spec(dataset, WARM_UP_FRACTION) | {"seeds": 2 * worker_count})
            result = time_call(partial(run_job, client, spec))
            work = f"{spec['model']} on {dataset}, workers: {worker_count}"
            work, plain, actual, scores = build_study_row(work, script_results[dataset], result)
            yield work, *map(format_duration, (plain, actual)), f"{plain / actual:.1f}x", scores


def import_datasets(datasets, directory):
    for dataset in datasets:
        options = dict(STUDIES[dataset]["import"])
        jsnorm.import_data(directory / options.pop("path"), dataset, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--fraction", type=float, default=1, help="scales the sample counts")
    options = parser.parse_args()
    if not os.environ.get("JSNORM_TEST_DATA"):
        sys.exit("Set JSNORM_TEST_DATA to the directory of real data and reference values.")
    for name in "URL", "DATABASE_URL", "BROKER_URL", "ARTIFACT_URL":
        os.environ.pop(f"JSNORM_{name}", None)
    torch.set_num_threads(cpu_count())  # The plain script gets as many cores as the workers.
    with TemporaryDirectory() as home:
        os.environ |= {"JSNORM_HOME": home, "JSNORM_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        import_datasets(options.datasets, Path(os.environ["JSNORM_TEST_DATA"], "data"))
        print_table(
            f"{describe_device('cpu')}, {describe_machine()}, PyTorch {torch.__version__}",
            ["Six runs of", "Plain script", "jsnorm", "Speed-up", "Corrupted scores"],
            measure_studies(options.datasets, options.fraction),
        )


if __name__ == "__main__":
    main()
