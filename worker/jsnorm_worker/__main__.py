"""The entry point of `jsnorm worker`."""

import warnings
from argparse import ArgumentParser
from contextlib import suppress
from functools import partial

from celery.exceptions import SecurityWarning

from jsnorm.core.errors import JsnormError
from jsnorm.core.processes import report_startup_error, start_logging, stop_with_parent
from jsnorm.core.settings import load_settings
from jsnorm_worker.app import run_worker
from jsnorm_worker.child import ComputeProcess

parser = ArgumentParser()
parser.add_argument("--device", default="auto")
parser.add_argument("--threads", type=int)
parser.add_argument("--idle-timeout", type=float)
parser.add_argument("--quiet", action="store_true")
parser.add_argument("--with-parent", action="store_true")
options = parser.parse_args()

start_logging(options.quiet)
if options.with_parent:
    stop_with_parent()
# Celery warns about root because of pickle, which this worker does not accept.
warnings.simplefilter("ignore", SecurityWarning)
try:
    with suppress(KeyboardInterrupt):
        start_compute_process = partial(ComputeProcess, options.device, options.threads)
        run_worker(load_settings(), start_compute_process, options.idle_timeout)
except JsnormError as error:
    raise report_startup_error(error) from None
