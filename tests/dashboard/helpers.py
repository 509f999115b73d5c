"""Fetch and parse pages without a browser, and create imported jobs."""

import csv
import json
from io import StringIO
from itertools import product
from urllib.parse import urlencode

from bs4 import BeautifulSoup

from jsnorm.schemas.records import RunOutcome, RunRecord
from jsnorm.spec.plan import RunPlan
from jsnorm.storage import queue
from tests.support.scored_jobs import generate_results

MARKUP = "<img src=x onerror=alert(1)></script><b>%{x}\"'&amp;"


def fetch_page(api, path, status=200, **headers):
    response = api.get(path, headers={"Accept": "text/html"} | headers)
    assert response.status_code == status, response.text[-2000:]
    return BeautifulSoup(response.text.replace("<wbr>", ""), "html.parser")


def get_text(element):
    return " ".join(element.get_text(" ").split())


def read_charts(page):
    """Each chart's figures, by the names of the chart and the view."""
    return {
        chart["id"].removeprefix("chart-"): dict(json.loads(chart.script.string))
        for chart in page.select(".chart")
    }


def read_table(page):
    rows = page.select("#table tbody tr")
    return {
        get_text(row.select_one(".method")): [get_text(cell) for cell in row("td")] for row in rows
    }


def build_form_query(page, **changes):
    """Return the job form's query string after `changes`; `__` stands for a dot."""
    params = []
    for control in page.select("#spec [name]"):
        if control.name == "select":
            value = (control.select_one("[selected]") or control.option)["value"]
        elif control.get("type") == "checkbox" and not control.has_attr("checked"):
            continue
        else:
            value = control.get("value", control.get_text())
        params.append((control["name"], value))
    overrides = {key.replace("__", "."): value for key, value in changes.items()}
    return urlencode(
        [item for item in params if item[0] not in overrides] + [*overrides.items()], doseq=True
    )


def build_results_csv(methods, seeds=3, corruptions=("fog", "snow"), severities=(1, 5)):
    """Each method scores higher than the previous one, with a small variation by seed."""
    file = StringIO()
    writer = csv.writer(file)
    writer.writerow(["method", "seed", "corruption", "severity", "accuracy"])
    for (index, label), seed, corruption, severity in product(
        enumerate(methods), range(seeds), corruptions, severities
    ):
        steps = index + (seed * index + len(corruption)) % 7 / 20
        accuracy = 0.6 + 0.3 * steps / len(methods) - 0.04 * severity
        writer.writerow([label, seed, corruption, severity, accuracy])
    return file.getvalue()


def import_job(http, methods, name="Imported", **shape):
    response = http.post(
        "/api/v1/imports", content=build_results_csv(methods, **shape), params={"name": name}
    )
    return response.raise_for_status().json()["id"]


def complete_runs(database, count, **outcome_fields):
    """Give the next `count` queued runs synthetic scores."""
    with database.write() as connection:
        for _ in range(count):
            claim = queue.claim_run(connection, "any", "worker")
            plan = RunPlan.model_validate(claim.plan)
            cells = list(generate_results(plan))
            cells += [
                cell.model_copy(update={"data": cell.data.model_copy(update={"dataset": name})})
                for name in plan.evaluate.datasets
                for cell in generate_results(plan.model_copy(update={"seed": plan.seed + 100}))
                if cell.severity == 0
            ]
            outcome = RunOutcome(
                cells=cells, record=RunRecord(), training_key="key", weights=None, **outcome_fields
            )
            queue.complete_run(connection, claim, outcome, "")
