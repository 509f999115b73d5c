"""Interleaved timing and Markdown tables, shared by the benchmarks."""

import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from time import perf_counter


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]],
    seconds: float = 1.0,
    rounds: int = 5,
    warmup: int = 1,
    sync: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Return each candidate's median seconds per call.

    The candidates alternate, so that noise affects all equally, for about `seconds` in total
    and at least `rounds` rounds. A round repeats a quick call until it lasts about 5 ms. `sync`
    waits for a device, as `torch.cuda.synchronize` does.
    """

    def time_calls(call: Callable[[], object], repeats: int) -> float:
        sync()
        start = perf_counter()
        for _ in range(repeats):
            call()
        sync()
        return (perf_counter() - start) / repeats

    repeats = dict.fromkeys(candidates, 1)
    for name, call in candidates.items():
        for _ in range(warmup):
            time_calls(call, 1)
        if warmup:
            repeats[name] = max(1, int(0.005 / time_calls(call, 1)))
    times: dict[str, list[float]] = {name: [] for name in candidates}
    deadline = perf_counter() + seconds
    while min(map(len, times.values())) < rounds or perf_counter() < deadline:
        for name, call in candidates.items():
            times[name].append(time_calls(call, repeats[name]))
    return {name: median(values) for name, values in times.items()}


def format_duration(seconds: float) -> str:
    """Format with three significant digits, in s, ms or µs."""
    unit, unit_seconds = (
        ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    )
    value = seconds / unit_seconds
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def describe_machine() -> str:
    """Describe the hardware, for a table's title."""
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
