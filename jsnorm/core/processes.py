"""Start-up, logging and shutdown of the long-lived processes."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from jsnorm.core.errors import JsnormError


def build_module_command(name: str, *arguments: object) -> list[str]:
    """Build the command that runs a module, without the working directory on its import path."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


def stop_with_parent() -> None:
    """Stop gracefully once standard input closes, as it does however the parent dies."""

    def wait_for_eof() -> None:
        while os.read(0, 1024):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_eof, daemon=True).start()


def handle_hangup_as_sigterm() -> None:
    """Stop gracefully when the terminal closes, unless `nohup` has disabled SIGHUP."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def open_standard_streams() -> None:
    """Point closed standard streams at /dev/null, so that no socket or file takes their numbers."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def start_logging(quiet: bool) -> None:
    logging.basicConfig(level="WARNING", format="%(asctime)s %(levelname)s %(name)s %(message)s")
    for package in ("jsnorm_api", "jsnorm_worker"):
        logging.getLogger(package).setLevel("WARNING" if quiet else "INFO")


EXIT_CONFIG_ERROR = 78
"""The exit code of a process that a restart would not help (EX_CONFIG)."""


def report_startup_error(error: JsnormError) -> SystemExit:
    print(f"Error: {error}", file=sys.stderr)
    return SystemExit(EXIT_CONFIG_ERROR)


def run_json_module(module: str, *arguments: object) -> Any:
    """Return the JSON on the module's last line of output, or raise `ChildProcessError`."""
    command = build_module_command(module, *arguments)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(last_line or f"exit code {result.returncode}")
    return json.loads(result.stdout.splitlines()[-1])
