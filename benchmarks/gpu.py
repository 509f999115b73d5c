"""The `cifar10c` preset's runs on one GPU against two scripts, and the cost of an eager step.

    python -m benchmarks.gpu [--epochs 3 --seeds 2 --plain-steps 100] [TABLE ...]

The data is synthetic, with CIFAR-10's shape and size. With fewer epochs than the preset's, the
number of evaluated cells shrinks in proportion.
"""

import argparse
import multiprocessing
import sys
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from statistics import mean
from tempfile import TemporaryDirectory

import torch

from benchmarks import layers
from benchmarks.gpu_baselines import (
    BATCH_SIZE,
    Timing,
    create_dataset,
    measure_seconds,
    time_expert_script,
    time_plain_script,
)
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info
from jsnorm.evaluation.predictor import Predictor
from jsnorm.kernels._compat import use_ieee_float32
from jsnorm.presets import read_preset
from jsnorm.runs.assembly import build_initial_model
from jsnorm.runs.execution import STEPS_PER_TURN
from jsnorm.runs.warm_up import check_fast_paths, warm_up
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides, read_document
from jsnorm.spec.plan import plan_job
from jsnorm.tasks.base import compute_metrics, create_task
from jsnorm.training.cuda_graphs import use_device
from jsnorm.training.device import get_float32_memory_format
from jsnorm.training.resume import ResumeStore
from jsnorm.training.sampler import BatchSampler
from jsnorm.training.trainer import Trainer

PRESET = read_document(read_preset("cifar10c"))
PRESET_CELL_COUNT = 76
DEVICE = torch.device("cuda:0")
MIN_ACCURACY = 0.5
"""A run below this has not learned the synthetic classes, so its time would mean nothing."""


class EngineRuns:
    """Trains and evaluates with the engine's own classes, on arrays in host memory."""

    def __init__(self, dataset, epoch_count, directory):
        self.dataset, self.settings = dataset, Settings(artifact_url=directory)
        self.info = get_dataset_info("cifar10")
        self.task = create_task(self.info)
        spec = parse_spec(apply_overrides(PRESET, {"train.epochs": epoch_count}))
        variants = plan_job(spec, self.info, {}).variants
        self.plans = {variant.plan.norm.kind: variant.plan for variant in variants}

    def start_training(self, kind, seed):
        plan = self.plans[kind].model_copy(update={"seed": seed})
        model, _ = build_initial_model(plan, self.task, self.settings)
        images, labels = self.dataset.train_images, self.dataset.train_labels
        sampler = BatchSampler([[images]], labels, plan.train, seed, self.task.random_value_count)
        trainer = Trainer(model, sampler, plan, self.task, DEVICE)
        points = ResumeStore(Artifacts(self.settings), f"{kind}-{seed}", [], kind)
        return model, trainer.start_training(points, lambda *_: None)

    def train(self, runs, group_size=1):
        """Advance up to `group_size` of the (kind, seed) runs in turn, and return the models."""
        waiting, active, models = deque(runs), deque(), []
        while waiting or active:
            if waiting and len(active) < group_size:
                model, training = self.start_training(*waiting.popleft())
                models.append(model)
                active.append(training)
            elif (training := active.popleft()).run_steps(STEPS_PER_TURN):
                active.append(training)
            else:
                training.close()
        return models

    def evaluate(self, model, cell_count):
        model.move_to_device(DEVICE, get_float32_memory_format(DEVICE))
        predictor = Predictor(model.eval(), self.task, BATCH_SIZE)
        with use_ieee_float32():
            for _ in range(cell_count):
                logits = predictor.predict_logits(self.dataset.test_images, lambda *_: None)
                evaluator = self.task.create_evaluator()
                evaluator.update(logits, self.dataset.test_labels)
                metrics = compute_metrics(self.info.task, evaluator.compute().statistics)
        return metrics["accuracy"]

    def time_run(self, kind, cell_count):
        model, training = self.start_training(kind, 0)
        with closing(training):
            training.run_steps(3)  # Compiles and autotunes.
        self.evaluate(model, 1)
        train_seconds, (model,) = measure_seconds(partial(self.train, [(kind, 0)]))
        return Timing(train_seconds, *measure_seconds(partial(self.evaluate, model, cell_count)))


def time_expert_scripts(kinds, epoch_count, cell_count):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(kinds), context) as pool:
        arguments = epoch_count, cell_count, manager.Barrier(len(kinds)), manager.Lock()
        futures = {kind: pool.submit(time_expert_script, kind, *arguments) for kind in kinds}
        return {kind: future.result() for kind, future in futures.items()}


def compute_mean_seconds(timings):
    return mean(timing.train_seconds + timing.evaluate_seconds for timing in timings.values())


def report_preset(options):
    kinds, dataset = PRESET["norms"], create_dataset()
    step_count = options.epochs * (len(dataset.train_labels) // BATCH_SIZE)
    cell_count = max(1, round(PRESET_CELL_COUNT * options.epochs / PRESET["train"]["epochs"]))
    plain_step_count = options.plain_steps or step_count
    plain = {}
    for kind in kinds:
        timing = time_plain_script(kind, dataset, plain_step_count, cell_count)
        scale = step_count / plain_step_count
        plain[kind] = timing._replace(train_seconds=timing.train_seconds * scale)
    expert = time_expert_scripts(kinds, options.epochs, cell_count)
    with TemporaryDirectory() as directory, use_device(DEVICE):
        engine = EngineRuns(dataset, options.epochs, directory)
        solo = {kind: engine.time_run(kind, cell_count) for kind in kinds}

        def format_timing(timing):
            step, cell = timing.train_seconds / step_count, timing.evaluate_seconds / cell_count
            return f"{format_duration(step)} / {format_duration(cell)} / {timing.accuracy:.1%}"

        print_table(
            f"One run of {step_count:,} steps and {cell_count} cells: step / cell / accuracy",
            ["Norm", f"Plain script ({plain_step_count:,} steps)", "Expert's script", "jsnorm"],
            ([kind, *(format_timing(t[kind]) for t in (plain, expert, solo))] for kind in kinds),
        )
        runs = [(kind, seed) for seed in range(options.seeds) for kind in kinds]
        evaluate_seconds = mean(timing.evaluate_seconds for timing in solo.values())

        def measure_group(group_size):
            torch.cuda.reset_peak_memory_stats()
            train_seconds = measure_seconds(partial(engine.train, runs, group_size))[0] / len(runs)
            seconds = train_seconds + evaluate_seconds
            return [
                group_size,
                format_duration(train_seconds / step_count),
                format_duration(seconds),
                *(f"{compute_mean_seconds(t) / seconds:.2f}x" for t in (expert, plain)),
                f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB",
            ]

        print_table(
            f"{len(runs)} runs, of which several train at once",
            ["At once", "Step", "Run", "Against the expert", "Against plain", "Reserved memory"],
            map(measure_group, options.group_sizes),
        )
    if failed := [k for k in kinds if min(solo[k].accuracy, expert[k].accuracy) < MIN_ACCURACY]:
        sys.exit(f"accuracy is below {MIN_ACCURACY} for {', '.join(failed)}")


def report_eager_step(_):
    bench, kinds = layers.Bench("cuda", full=False), ["js_batch", "r_layer"]

    def measure_step(model_name, batch_size):
        x = torch.rand(batch_size, 3, 32, 32, device=DEVICE)
        x = x.contiguous(memory_format=torch.channels_last)
        steps = {k: layers.model_call(bench, model_name, k, x, True) for k in ["batch", *kinds]}
        seconds = time_interleaved(steps, 2, warmup=3, sync=torch.cuda.synchronize)
        ratios = (f"{seconds[kind] / seconds['batch']:.2f}x" for kind in kinds)
        return model_name, batch_size, format_duration(seconds["batch"]), *ratios

    print_table(
        "An eager training step in bfloat16 and channels-last, in BatchNorm steps",
        ["Model", "Batch size", "BatchNorm", *kinds],
        (measure_step(name, size) for name in ("simple_cnn", "resnet20") for size in (32, 128)),
    )


TABLES = {"eager": report_eager_step, "preset": report_preset}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--epochs", type=int, default=PRESET["train"]["epochs"])
    parser.add_argument("--seeds", type=int, default=PRESET["seeds"])
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument(
        "--plain-steps", type=int, help="time this many steps of the plain script, and scale"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("benchmarks.gpu needs a CUDA GPU, and PyTorch finds none")
    print(f"{torch.cuda.get_device_name()}, {describe_machine()}, PyTorch {torch.__version__}")
    seconds, fallbacks = measure_seconds(partial(check_fast_paths, DEVICE))
    if fallbacks:
        sys.exit(f"the self-check disabled fast paths: {fallbacks}")
    print(f"Every fast path passed its self-check, in {format_duration(seconds)}.")
    warm_up(str(DEVICE))
    for name in options.tables:
        TABLES[name](options)


if __name__ == "__main__":
    main()
