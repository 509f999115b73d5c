"""The worker's handle on its compute process."""

import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from typing import IO, cast

from jsnorm.core.processes import build_module_command
from jsnorm_worker.messages import REPLY_ADAPTER, Reply, RunRequest

MAX_LOG_BYTES = 64 * 1024
_DEFAULT_ENVIRONMENT = {
    # OpenMP's threads spin-wait long by default, which is very slow on a shared core.
    "GOMP_SPINCOUNT": "10000",
    # glibc caches the fragments left by aligned allocation, which prevents memory reuse.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    "PYTHONUNBUFFERED": "1",
}


class ComputeProcessDiedError(Exception):
    """The compute process exited unexpectedly."""


class ComputeProcess:
    def __init__(self, device: str, thread_count: int | None) -> None:
        thread_limit = {"OMP_NUM_THREADS": str(thread_count)} if thread_count else {}
        self._process = subprocess.Popen(
            build_module_command("jsnorm_worker.compute", device),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_DEFAULT_ENVIRONMENT | thread_limit | os.environ,
            start_new_session=True,  # Only the worker receives Ctrl-C, and releases the run.
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies, self._log = bytearray(), bytearray()
        self.log_position = 0
        """The number of bytes of output so far."""
        self._selector = selectors.DefaultSelector()
        for pipe, buffer in (
            (self._process.stdout, self._replies),
            (self._process.stderr, self._log),
        ):
            self._selector.register(cast(IO[bytes], pipe), selectors.EVENT_READ, buffer)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def read_log(self, position: int = 0) -> str:
        """Return the output since `position`, up to its last `MAX_LOG_BYTES`."""
        start = max(0, len(self._log) - (self.log_position - position))
        return self._log[start:].decode(errors="replace").replace("\0", "")

    def send_request(self, request: RunRequest) -> None:
        with suppress(BrokenPipeError):  # `receive_reply` reports the exit.
            self._requests.write(request.model_dump_json().encode() + b"\n")
            self._requests.flush()

    def receive_reply(self, timeout: float) -> Reply | None:
        """Return the next reply, or None after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (end := self._replies.find(b"\n")) < 0:
            was_alive = self.is_alive
            remaining_seconds = deadline - time.monotonic()
            if (
                not self._read_pipes(max(remaining_seconds, 0) if was_alive else 0)
                and not was_alive
            ):
                raise ComputeProcessDiedError(self._describe_exit())
            if remaining_seconds <= 0:
                return None
        line = self._replies[:end]
        del self._replies[: end + 1]
        return REPLY_ADAPTER.validate_json(line)

    def _read_pipes(self, timeout: float) -> bool:
        # With both pipes closed the process is exiting, so shorten the timeout.
        events = self._selector.select(timeout if self._selector.get_map() else min(timeout, 0.01))
        for pipe, _ in events:
            if chunk := os.read(pipe.fd, 1 << 20):
                pipe.data.extend(chunk)
                self.log_position += len(chunk) * (pipe.data is self._log)
            else:
                self._selector.unregister(pipe.fileobj)
        del self._log[:-MAX_LOG_BYTES]
        return bool(events)

    def _describe_exit(self) -> str:
        exit_code = self._process.returncode
        if exit_code == -signal.SIGKILL:
            return "compute process received SIGKILL (possibly out of memory)"
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        return f"compute process exited ({cause})"

    def kill(self) -> None:
        """Kill the compute process and its process group."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._selector.close()
        with suppress(BrokenPipeError), self._process:  # Closes the pipes, and reaps the process.
            pass
