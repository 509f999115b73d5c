"""Each feature through each interface, on an input and on ten times as much.

A ratio above ten would mean that time grows faster than the work.
"""

import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

import jsnorm
from benchmarks.compare import build_results_csv
from benchmarks.timing import describe_machine, format_duration, print_table
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from tests.support.service import JSNORM_EXECUTABLE, Service, create_tiny_spec

Case = tuple[str, str, Callable[[], object]]
"""A feature, an interface and the call. A command's call returns its peak memory."""


class PeakMemory(int):
    pass


def run_command(service: Service, *arguments: object) -> PeakMemory:
    process = psutil.Popen(
        [JSNORM_EXECUTABLE, *map(str, arguments)],
        env=service.env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    # Sampled, since the kernel's own figure starts from the size of this large process.
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0, arguments
    return PeakMemory(peak)


def list_result_cases(service: Service, directory: Path, scale: int) -> Iterator[Case]:
    file = directory / "results.csv"
    file.write_bytes(build_results_csv(7, 13 * scale))
    client, cli = service.client, partial(run_command, service)
    job = client.import_results(file).id

    def build_request(path: str) -> Callable[[], object]:
        return lambda: service.http.get(path).raise_for_status()

    feature = "Import results (91 runs of 75 cells)"
    yield feature, "REST", lambda: client.request("POST", "/imports", content=file.read_bytes())
    yield feature, "CLI", partial(cli, "import-results", file)
    yield "Compare them", "REST", build_request(f"/api/v1/compare?job={job}")
    yield "Compare them", "Python", partial(client.compare, job)
    yield "Compare them", "CLI", partial(cli, "compare", job)
    yield "Compare them", "Page", build_request(f"/jobs/{job}")
    yield "Export them", "REST", build_request(f"/api/v1/results?job={job}&format=csv")
    yield "Export them", "Python", partial(client.results, job)
    yield "Export them", "CLI", partial(cli, "results", job, "--format", "csv")
    yield "Export them as JSON", "CLI", partial(cli, "results", job, "--json")
    yield "Report on them", "CLI", partial(cli, "report", job, "--out", directory / "report.html")


def list_publishing_cases(service: Service, directory: Path, scale: int) -> Iterator[Case]:
    (file := directory / "results.csv").write_bytes(build_results_csv(7, 13 * scale))
    client, cli = service.client, partial(run_command, service)
    job = client.job(client.import_results(file).id)
    archive, table = directory / "job.zip", ("--layout", "paper", "--format", "latex")
    save_table = partial(job.save_table, directory / "table.tex", layout="paper")
    yield "Their paper table", "Python", save_table
    yield "Their paper table", "CLI", partial(cli, "compare", job.id, *table)
    figure = "severity", directory / "figure.pdf"
    yield "Their figure as PDF", "Python", partial(job.save_figure, *figure)
    yield (
        "Their figure as PDF",
        "CLI",
        partial(cli, "figure", job.id, figure[0], "--out", figure[1]),
    )
    parquet = directory / "results.parquet"
    yield "Export them as Parquet", "Python", partial(client.save_results, parquet, job=job.id)
    yield "Export their archive", "Python", partial(job.export, archive)
    yield "Export their archive", "CLI", partial(cli, "export", job.id, "--out", archive)
    yield "Import that archive", "Python", partial(client.import_job, archive)
    yield "Import that archive", "CLI", partial(cli, "import", archive)


def list_model_cases(service: Service, directory: Path, scale: int) -> Iterator[Case]:
    client, cli = service.client, partial(run_command, service)

    def build_job(**changes: object) -> Callable[[], object]:
        spec = {"reuse": False, "seeds": 1, "norms": "batch"} | changes
        return lambda: client.submit(create_tiny_spec(**spec)).wait(progress=False).compare()

    files = [directory / f"seed{index}.safetensors" for index in range(4 * scale)]
    runs = client.submit(create_tiny_spec(seeds=2 * scale)).wait(progress=False).detail().runs
    for run, file in zip(runs, files, strict=True):
        client.download_weights(run.id, file)
    yield "Add 4 checkpoints", "CLI", partial(cli, "checkpoints", "add", *files, "--replace")
    groups = {label: [file.stem for file in files[i::2]] for i, label in enumerate("ab")}
    unset = dict.fromkeys(["model", "norms", "seeds", "train", "tune"])
    yield "Compare them in two groups", "Python", build_job(checkpoints=groups, **unset)
    yield "Show the storage", "CLI", partial(cli, "storage")
    lines = [f"jsnorm.register_norm('n{index}')(nn.BatchNorm2d)" for index in range(scale)]
    (plugin := directory / "own.py").write_text(
        "\n".join(["import jsnorm", "from torch import nn", *lines])
    )
    yield "Add a plugin file (1 norm)", "CLI", partial(cli, "plugins", "add", plugin)
    train = {
        "epochs": scale,
        "batch_size": 32,
        "augment": ["augmix", "mixup", "random_resized_crop"],
    }
    yield "Train with three augmentations (1 epoch)", "Python", build_job(train=train)
    evaluate = {"corruptions": "fog", "severities": 3, "images": [0, 40 * scale]}
    evaluate |= {"adapt": ["tent", "eta", "sar"], "adapt_batch_size": 8}
    evaluate |= {"stream": {"reset": "never", "order": "by_class"}}
    yield "Three adapters on a stream (40 images)", "Python", build_job(evaluate=evaluate)
    for dataset, model, corruption in (
        ("toy-scenes", "unet", "fog"),
        ("solids", "pointnet", "jitter"),
    ):
        train, evaluate = {"epochs": scale, "batch_size": 16}, {"corruptions": corruption}
        job = build_job(dataset=dataset, model=model, train=train, evaluate=evaluate)
        yield f"Train {model} on {dataset} (1 epoch)", "Python", job


def list_job_cases(service: Service, _: Path, scale: int) -> Iterator[Case]:
    client, cli = service.client, partial(run_command, service)
    sweep = {"train.epochs": [1, 2, 3, 4, 5]}
    spec = create_tiny_spec(seeds=90 * scale, sweep=sweep, device="gpu")
    job = client.submit(spec)
    yield "Submit and cancel (900 runs)", "Python", lambda: client.submit(spec).cancel()
    yield "Read that job", "REST", lambda: client.request("GET", f"/jobs/{job.id}")
    yield "Read that job", "CLI", partial(cli, "jobs", job.id)
    yield "Read that job", "Page", lambda: service.http.get(f"/jobs/{job.id}").raise_for_status()
    yield "List jobs", "CLI", partial(cli, "jobs")
    yield "List jobs", "Page", lambda: service.http.get("/").raise_for_status()
    job.cancel()
    small = create_tiny_spec(seeds=3 * scale, reuse=False)
    yield "Run a job (6 tiny runs)", "Python", lambda: client.submit(small).wait(progress=False)


def list_image_cases(service: Service, directory: Path, scale: int) -> Iterator[Case]:
    cli, seed_counter = partial(run_command, service), itertools.count()
    pixels = np.random.default_rng(0).integers(0, 256, (2000 * scale, 40, 40, 3), dtype=np.uint8)
    np.savez(directory / "own.npz", images=pixels, labels=np.arange(len(pixels)) % 7)
    name = f"own{scale}"
    add = partial(cli, "data", "import", directory / "own.npz", "--name", name, "--replace")
    yield "Import images (2,000 of 40 px)", "CLI", add
    yield "Corrupt them with snow", "Python", partial(jsnorm.corrupt, pixels, "snow", 3, 0)
    export = partial(cli, "data", "export", name, directory / "out", "--corruptions", "noise")
    yield "Export 15 cells of 400", "CLI", lambda: export("--replace", "--seed", next(seed_counter))
    model = build_model("resnet20", ModelOptions(class_count=7))
    yield "Evaluate 2 cells of 400", "Python", partial(jsnorm.evaluate, model, name, "fog", 3)

    def swap_norms() -> None:
        blocks = [(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)) for _ in range(50 * scale)]
        network = torch.nn.Sequential(*itertools.chain(*blocks))
        jsnorm.replace_norms(network, "r_layer", example_input=torch.randn(2, 8, 8, 8))

    yield "Swap 50 norms", "Python", swap_norms


CASE_SOURCES = (
    list_result_cases,
    list_publishing_cases,
    list_job_cases,
    list_image_cases,
    list_model_cases,
)


def measure_call(call: Callable[[], object]) -> tuple[float, PeakMemory | None]:
    """The median of three calls, after one that warms up; or of one, if it is slow."""
    times = []
    while len(times) < 4 and sum(times) < 6:
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return median(times[1:] or times), result if isinstance(result, PeakMemory) else None


def main() -> None:
    measurements: dict[tuple[str, str], list[tuple[float, PeakMemory | None]]] = {}
    api_peaks = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            os.environ.update(JSNORM_HOME=str(directory / "home"), JSNORM_OFFLINE="1")
            with Service(directory / "home") as service:
                service.client.submit(create_tiny_spec()).wait(progress=False)
                for cases in CASE_SOURCES:
                    for feature, interface, call in cases(service, directory, scale):
                        measurements.setdefault((feature, interface), []).append(measure_call(call))
                [api] = service.list_descendants("jsnorm_api")
                api_peaks.append(api.memory_info().rss)
    rows = [
        [
            *case,
            format_duration(small),
            format_duration(large),
            f"{large / small:.1f}",
            f"{small_peak >> 20} and {large_peak >> 20} MiB" if small_peak and large_peak else "",
        ]
        for case, [(small, small_peak), (large, large_peak)] in measurements.items()
    ]
    header = ["Feature", "Through", "Time", "Ten times the input", "Ratio", "The command's memory"]
    print_table(f"Interfaces ({describe_machine()})", header, rows)
    print(f"\nThe API process ended at {api_peaks[0] >> 20} and {api_peaks[1] >> 20} MiB.")


if __name__ == "__main__":
    main()
