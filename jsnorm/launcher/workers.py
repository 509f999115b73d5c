"""Plan how many workers suit this machine, and on which devices."""

import logging
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
from joblib import cpu_count

from jsnorm.core.processes import run_json_module

logger = logging.getLogger(__name__)


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the smallest of the machine's memory, the cgroup limits and SLURM's, in bytes."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits(root), *_read_slurm_limits()])


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, filename = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, filename = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # SLURM limits an ancestor of the task's group, and Docker mounts the group as the root.
        path = PurePosixPath(group.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                yield int((mount / directory / filename).read_text())


def _read_slurm_limits() -> Iterator[int]:
    """Read the allocation, which some clusters enforce by polling instead of with a cgroup."""
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        yield megabytes * 1024**2
    elif megabytes := int(os.environ.get("SLURM_MEM_PER_CPU") or 0):
        yield megabytes * int(os.environ.get("SLURM_CPUS_ON_NODE") or 1) * 1024**2


MAX_CPU_WORKERS = 8
BYTES_PER_WORKER = 2 * 1024**3
WorkerConfig = tuple[str, int]
"""A worker's device, and its number of threads."""


def plan_workers(
    worker_count: int | None, gpus: dict[str, str | None] | None = None
) -> list[WorkerConfig]:
    """By default, plan one worker per GPU, else one per core: small models scale best so."""
    if worker_count == 0:
        return []
    core_count = cpu_count()  # Unlike the standard library's, this obeys a container's quota.
    if gpus is None:
        gpus = check_gpus()
        outcome = "without it" if None in gpus.values() else "on the CPU"
        for problem in filter(None, gpus.values()):
            logger.warning("%s Running %s.", problem, outcome)
    devices = [device for device, problem in gpus.items() if problem is None]
    if worker_count is None:
        has_apple_gpu = sys.platform == "darwin" and platform.machine() == "arm64"
        memory_capacity = get_memory_limit() // BYTES_PER_WORKER
        worker_count = len(devices) or (
            1 if has_apple_gpu else max(1, min(core_count, memory_capacity, MAX_CPU_WORKERS))
        )
    devices = devices or ["cpu" if gpus else "auto"]
    return [
        (devices[index % len(devices)], max(1, core_count // worker_count))
        for index in range(worker_count)
    ]


def check_gpus() -> dict[str, str | None]:
    """Map each CUDA device to the reason why PyTorch cannot use it, or to None."""
    if shutil.which("nvidia-smi") is None:  # Importing PyTorch takes seconds.
        return {}
    try:
        gpus: dict[str, str | None] = run_json_module("jsnorm.training.gpu_check")
    except ChildProcessError as error:  # A broken driver can crash the process.
        return {"cuda": f"PyTorch cannot initialize CUDA: {error}."}
    return gpus
