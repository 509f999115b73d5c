"""The form for a new job. Its state is in the URL, and each change is validated."""

import json
import shlex
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError, Problem
from jsnorm.core.registries.corruptions import find_corruption
from jsnorm.core.settings import Settings
from jsnorm.data.frost import is_frost_installed
from jsnorm.presets import list_presets, read_preset
from jsnorm.reporting.tuning import format_grid
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.jobs import JobPreview
from jsnorm.schemas.validation import MAX_ID, SpecModel, Text
from jsnorm.services import submission
from jsnorm.spec import JobSpec, parse_spec
from jsnorm.spec.documents import read_document
from jsnorm.spec.plan import JobPlan
from jsnorm.storage.jobs import get_stored_spec, list_recent_jobs_with_spec
from jsnorm_dashboard.form.choices import FormChoices, load_choices
from jsnorm_dashboard.form.fields import CUSTOM_CONTROL_KEYS, FormField, get_form_fields
from jsnorm_dashboard.form.lists import FormValues
from jsnorm_dashboard.form.values import (
    build_form_values,
    convert_values_to_task,
    get_nested_value,
    parse_form_values,
)
from jsnorm_dashboard.formats import dump_yaml, pluralize_samples
from jsnorm_dashboard.palette import Palette
from jsnorm_dashboard.rendering import open_read_transaction, parse_query, render_page

router = APIRouter()
MAX_RECENT_JOBS = 15


class NewJobQuery(SpecModel):
    preset: Text = "demo"
    job: Annotated[int, Field(ge=1, le=MAX_ID)] | None = None


@router.get("/new")
def show_job_form(request: Request) -> Response:
    settings, params = request.app.state.settings, request.query_params
    query = parse_query(request, NewJobQuery)
    spec = preview = None
    problems: list[Problem] = []
    with open_read_transaction(request) as connection:
        values = {key: params.getlist(key) for key in params}
        if "dataset" in values:
            choices = load_choices(connection, settings, values["dataset"][0])
            values = convert_values_to_task(values, choices)
        else:
            values, choices = _load_initial_values(connection, query, settings)
        try:
            spec = parse_form_values(values, choices)
            job = _plan_job(connection, settings, parse_spec(spec))
            preview = submission.build_preview(connection, job, settings)
        except InvalidInputError as error:
            problems = error.problems or [Problem(field="", message=str(error))]
        recent_jobs = list_recent_jobs_with_spec(connection, MAX_RECENT_JOBS)
    dataset = choices.dataset
    fields = get_form_fields(dataset.task)
    return render_page(
        request,
        "new_job.html",
        values=defaultdict(list, values),
        fields=fields,
        list_section_keys=lambda name: [key for key in fields if key.rpartition(".")[0] == name],
        errors=_group_errors_by_control(problems, spec, fields),
        spec=spec,
        changed_keys={key for key in fields if get_nested_value(spec, key) is not None},
        original_job_id=query.job,
        preview=preview,
        tuning_grid=preview and format_grid(preview.tuning_grid),
        palette=_create_preview_palette(preview) if preview else Palette([]),
        norm_palette=Palette(choices.norms),
        yaml=spec and dump_yaml(spec, width=30),
        curl=spec and _format_curl_command(request, spec),
        dataset=dataset,
        choices=choices,
        needs_frost_download=_needs_frost_download(values, dataset, settings),
        samples=pluralize_samples(dataset.task),
        presets=list_presets(),
        recent_jobs=recent_jobs,
    )


def _plan_job(connection: Connection, settings: Settings, spec: JobSpec) -> JobPlan:
    dataset = submission.load_job_dataset(spec, settings)
    return submission.plan_submission(connection, spec, dataset)


def _load_initial_values(
    connection: Connection, query: NewJobQuery, settings: Settings
) -> tuple[FormValues, FormChoices]:
    if query.job is None:
        document = read_document(read_preset(query.preset))
    elif (document := get_stored_spec(connection, query.job)) is None:
        raise InvalidInputError(f"job {query.job} is an import, so it has no spec to copy")
    spec = parse_spec(document)
    # A generated name lists the methods, so the copy generates its own.
    with suppress(InvalidInputError):
        if spec.name == submission.format_default_name(_plan_job(connection, settings, spec)):
            spec.name = ""
    choices = load_choices(connection, settings, spec.dataset)
    return build_form_values(spec, choices), choices


def _needs_frost_download(values: FormValues, dataset: DatasetInfo, settings: Settings) -> bool:
    names = set(values.get("evaluate.corruptions", [])) - set(dataset.published)
    definitions = filter(None, map(find_corruption, names))
    return any(d.requires_frost_images for d in definitions) and not is_frost_installed(settings)


def _group_errors_by_control(
    problems: list[Problem], spec: dict[str, Any] | None, fields: dict[str, FormField]
) -> dict[str, list[str]]:
    """Return the messages by control. Those that have no control are under the empty key."""
    errors = defaultdict(list)
    for problem in problems:
        path = problem["field"]
        control_keys = (
            key for key in (*fields, *CUSTOM_CONTROL_KEYS) if f"{path}.".startswith(f"{key}.")
        )
        control_key = next(control_keys, "")
        if get_nested_value(spec, control_key) == []:
            errors[control_key].append("choose at least one")
            continue
        nested_keys = [
            key for key in path.removeprefix(control_key).split(".") if key.isidentifier()
        ]
        errors[control_key].append(
            ": ".join(filter(None, [".".join(nested_keys), problem["message"]]))
        )
    return errors


def _create_preview_palette(preview: JobPreview) -> Palette:
    norms = preview.spec.get("norms", [])
    return Palette(preview.methods, {n["label"]: n["kind"] for n in norms if "label" in n})


def _format_curl_command(request: Request, spec: dict[str, Any]) -> str:
    jobs_url = request.base_url.replace(path=f"{request.state.base_path}/api/v1/jobs")
    lines = [
        f"curl {shlex.quote(str(jobs_url))}",
        *(['-H "Authorization: Bearer $JSNORM_TOKEN"'] * request.state.needs_token),
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(json.dumps(spec))}",
    ]
    return " \\\n  ".join(lines)
