"""Register the commands, and map errors to exit codes."""

import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from jsnorm.cli import (
    analysis,
    archives,
    checkpoints,
    data,
    demo,
    host,
    jobs,
    plugins,
    results,
    run,
    service,
)
from jsnorm.cli.output import error_console
from jsnorm.core import errors
from jsnorm.core.processes import handle_hangup_as_sigterm, open_standard_streams

EXIT_CODES = {
    errors.InvalidInputError: 2,
    errors.TooLargeError: 2,
    errors.NotFoundError: 3,
    errors.UnavailableError: 4,
    errors.UnauthorizedError: 5,
    errors.ForbiddenError: 5,
}
"""Any other failure, a failed job among them, exits with 1."""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS_BY_PANEL: dict[str, dict[str, Callable[..., None]]] = {
    "Run": {
        "demo": demo.run_demo,
        "run": run.run_job,
        "presets": run.show_presets,
        "retry": run.retry_job,
        "cancel": jobs.cancel_job,
    },
    "Read": {
        "jobs": jobs.list_jobs,
        "compare": analysis.compare_methods,
        "results": results.list_results,
        "leaderboard": analysis.show_leaderboard,
        "report": analysis.save_report,
        "figure": analysis.save_figure,
    },
    "Manage": {
        "export": archives.export_job,
        "import": archives.import_job,
        "import-results": results.import_results,
        "tag": jobs.tag_job,
        "storage": host.show_storage,
        "delete": jobs.delete_job,
    },
    "Operate": {
        "doctor": host.check_host,
        "serve": service.run_service,
        "worker": service.run_worker,
        "workers": jobs.list_workers,
        "migrate": service.migrate_database,
    },
}
for panel, commands in _COMMANDS_BY_PANEL.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)
app.add_typer(data.app, name="data", rich_help_panel="Manage")
app.add_typer(checkpoints.app, name="checkpoints", rich_help_panel="Manage")
app.add_typer(plugins.app, name="plugins", rich_help_panel="Manage")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"jsnorm {version('jsnorm')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Does this normalization layer really make my model more robust?"""


def main() -> None:
    # Handle SIGTERM like Ctrl-C, and SIGINT even if the shell has set it to be ignored.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    handle_hangup_as_sigterm()
    open_standard_streams()
    try:
        app(prog_name="jsnorm")
    except (errors.JsnormError, OSError) as error:
        error_console.print(f"Error: {error}")
        sys.exit(
            next(
                (code for error_type, code in EXIT_CODES.items() if isinstance(error, error_type)),
                1,
            )
        )
