"""`jsnorm doctor` and `storage`."""

import typer
from rich.filesize import decimal

from jsnorm.cli.connection import open_client
from jsnorm.cli.output import JsonFlag, print_message, show_json, show_table
lazy from jsnorm.core.settings import load_settings
lazy from jsnorm.launcher.diagnosis import diagnose_host

_STYLES = {"ok": "", "warning": "yellow", "problem": "red"}


def check_host(as_json: JsonFlag = False) -> None:
    """Report what a worker here would use. Exit with 1 if jobs could not run."""
    findings = []
    for finding in diagnose_host(load_settings()):
        findings.append(finding)
        if not as_json:
            line = f"{finding.status:<8} {finding.subject:<10} {finding.detail}"
            print_message(line, _STYLES[finding.status])
            if finding.remedy:
                print_message(f"{'':<19} {finding.remedy}")
    if as_json:
        show_json(findings)
    raise typer.Exit(any(finding.status == "problem" for finding in findings))


def show_storage(as_json: JsonFlag = False) -> None:
    """Show the size of the stored files, and of each job's weights."""
    with open_client() as client:
        usage = client.measure_storage()
    if as_json:
        show_json(usage)
        return
    show_table([{"kind": kind, "size": decimal(size)} for kind, size in usage.totals.items()])
    if usage.jobs:
        show_table(
            [{"job": j.job, "name": j.name, "weights": decimal(j.bytes)} for j in usage.jobs]
        )
        print_message("`jsnorm delete JOB --weights` deletes weights and keeps the results.")
