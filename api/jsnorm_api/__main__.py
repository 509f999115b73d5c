"""The API process of `jsnorm serve`, which passes it a listening socket."""

import gc
import socket
from argparse import ArgumentParser
from contextlib import suppress
from importlib import import_module

import uvicorn

from jsnorm.core.errors import JsnormError
from jsnorm.core.processes import report_startup_error, start_logging, stop_with_parent
from jsnorm.core.settings import load_settings
from jsnorm_api.app import create_app

parser = ArgumentParser()
parser.add_argument("--socket", type=int, required=True)
parser.add_argument("--quiet", action="store_true")
options = parser.parse_args()

start_logging(options.quiet)
stop_with_parent()
try:
    # A service waits for its database; one started for a single command fails at once.
    app = create_app(load_settings(), wait_for_database=not options.quiet)
except JsnormError as error:
    raise report_startup_error(error) from None
if not options.quiet:  # Preload SciPy, so that the first comparison is not slow.
    import_module("jsnorm.reporting.comparison")
gc.freeze()  # Excludes imported objects from garbage collection during requests.
config = uvicorn.Config(
    app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=3
)
with suppress(KeyboardInterrupt):
    uvicorn.Server(config).run([socket.socket(fileno=options.socket)])
