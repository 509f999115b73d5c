"""The compute process: the worker's child, which loads PyTorch and executes the runs."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from sqlalchemy import Connection

from jsnorm.core.artifacts import get_run_key_prefix
from jsnorm.core.errors import DataMissingError, JsnormError, NotInstalledError
from jsnorm.core.plugin_files import PluginChangedError
from jsnorm.core.progress import ProgressCallback
from jsnorm.core.settings import Settings
from jsnorm.runs.group_size import MAX_GROUP_SIZE, GroupSizer
from jsnorm.schemas.records import RunOutcome
from jsnorm.spec.plan import RunPlan
from jsnorm.storage.database import Database, retry_on_outage
from jsnorm.storage.queue import pin_provenance
from jsnorm.storage.results import find_results
from jsnorm.storage.runs import find_training
from jsnorm_worker.messages import (
    Done,
    Failed,
    GroupSize,
    Progress,
    Ready,
    Reply,
    Requeue,
    Restart,
    RunRequest,
)
lazy from jsnorm.runs.execution import DivergedRunError, RunContext
lazy from jsnorm.runs.scheduler import GroupTooLargeError, RunScheduler
lazy from jsnorm.runs.warm_up import warm_up
lazy from jsnorm.training.cuda_graphs import use_device
lazy from jsnorm.training.device import describe_device, has_memory_to_double, select_device

PROGRESS_INTERVAL_SECONDS = 0.2
MAX_REMEMBERED_JOBS = 32


class ParentConnection:
    """The pipes to the worker. When they close, this kills its own process group."""

    def __init__(self) -> None:
        self._reply_pipe = os.fdopen(os.dup(1), "wb")
        self._request_pipe = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)  # Redirect stdout to stderr, which is the run's log.
        self.requests: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._read_requests, daemon=True).start()

    def _read_requests(self) -> None:
        for line in self._request_pipe:
            self.requests.put(line)
        os.killpg(os.getpid(), signal.SIGKILL)

    def send_reply(self, reply: Reply) -> None:
        self._reply_pipe.write(reply.model_dump_json().encode() + b"\n")
        self._reply_pipe.flush()

    def create_progress_callback(self, run_id: int) -> ProgressCallback:
        last_time = 0.0

        def send_progress(fraction: float, phase: str) -> None:
            nonlocal last_time
            if time.monotonic() - last_time > PROGRESS_INTERVAL_SECONDS:
                last_time = time.monotonic()
                self.send_reply(Progress(run_id=run_id, fraction=fraction, phase=phase))

        return send_progress


def main(requested_device: str) -> None:
    # SLURM and systemd signal every process. The worker then releases the runs and kills this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = ParentConnection()
    # Load PyTorch only after the pipes are monitored: the worker may exit during the import.
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            device = select_device(requested_device)
    except JsnormError as error:
        parent.send_reply(Failed(reason=str(error)))
        return
    settings = Settings()
    database = Database(settings.database_url)
    warm_up(device)
    gc.freeze()  # Exclude the imported modules' objects from garbage collection.
    problems = [str(warning.message) for warning in caught]
    parent.send_reply(
        Ready(device=device, description=describe_device(device), gpu_problems=problems)
    )
    with use_device(device):
        _serve_requests(parent, settings, database, device)


def _serve_requests(
    parent: ParentConnection, settings: Settings, database: Database, device: str
) -> None:
    scheduler = RunScheduler(device)

    @lru_cache(MAX_REMEMBERED_JOBS)
    def get_sizer(job_id: int) -> GroupSizer:
        if settings.runs_per_worker:
            return GroupSizer(settings.runs_per_worker, settings.runs_per_worker)
        max_size = MAX_GROUP_SIZE if device.startswith("cuda") else 1
        return GroupSizer(1, max_size, partial(has_memory_to_double, device))

    while True:
        request = RunRequest.model_validate_json(parent.requests.get())
        try:
            plan = RunPlan.model_validate(request.plan)
        except Exception as error:
            parent.send_reply(_create_reply(request.run_id, error))
        else:
            context = _create_context(request, parent, settings, database, device)
            scheduler.add_run(request.run_id, plan, context)
        sizer, reported_size = get_sizer(request.job_id), 1
        while len(scheduler) and parent.requests.empty():
            if sizer.size != reported_size:
                parent.send_reply(GroupSize(size=(reported_size := sizer.size)))
            for run_id, result in scheduler.advance_runs(sizer):
                # The size comes first, so that a requeued run does not rejoin the same group.
                parent.send_reply(GroupSize(size=sizer.size))
                parent.send_reply(_create_reply(run_id, result))
                del result  # Its traceback would keep the run's memory.


def _create_context(
    request: RunRequest,
    parent: ParentConnection,
    settings: Settings,
    database: Database,
    device: str,
) -> RunContext:
    return RunContext(
        settings=settings,
        device=device,
        key_prefix=get_run_key_prefix(request.run_id, request.attempt),
        earlier_key_prefixes=[
            get_run_key_prefix(request.run_id, n) for n in range(request.attempt - 1, 0, -1)
        ],
        progress=parent.create_progress_callback(request.run_id),
        pin_provenance=partial(
            _run_transaction, database.write, pin_provenance, request.run_id, request.attempt
        ),
        find_training=partial(_run_transaction, database.read, find_training),
        find_results=partial(_run_transaction, database.read, find_results),
    )


def _create_reply(run_id: int, result: RunOutcome | Exception) -> Reply:
    if isinstance(result, RunOutcome):
        return Done(run_id=run_id, outcome=result)
    if isinstance(result, GroupTooLargeError):
        return Requeue(run_id=run_id)
    if isinstance(result, PluginChangedError):
        return Restart()
    return _create_failure(result).model_copy(update={"run_id": run_id})


def _run_transaction[T](
    begin: Callable[[], AbstractContextManager[Connection]],
    operation: Callable[..., T],
    *arguments: Any,
) -> T:
    def run_operation() -> T:
        with begin() as connection:
            return operation(connection, *arguments)

    return retry_on_outage(run_operation)


def _create_failure(error: Exception) -> Failed:
    if isinstance(error, DivergedRunError):
        return Failed(reason=str(error), record=error.record)
    if isinstance(error, JsnormError):
        fails_job = isinstance(error, DataMissingError | NotInstalledError)
        return Failed(reason=str(error), fails_job=fails_job)
    traceback.print_exception(error)
    return Failed(reason=f"{type(error).__name__}: {error}", is_unexpected=True)


if __name__ == "__main__":
    main(sys.argv[1])
