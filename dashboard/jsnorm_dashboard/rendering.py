"""Render templates, and provide the routes' query parsing and database access."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Path, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel
from sqlalchemy import Connection

from jsnorm.core.wording import format_list, format_p_value, pluralize
from jsnorm.reporting.images import is_kaleido_installed
from jsnorm.reporting.tuning import format_values
from jsnorm.schemas.cells import UNNAMED_DATASET
from jsnorm.schemas.validation import MAX_ID, validate_model
from jsnorm_dashboard import assets, formats
from jsnorm_dashboard.form.syntax import format_comma_list

Id = Annotated[int, Path(ge=0, le=MAX_ID)]
_URL_ATTRIBUTE = re.compile(
    r' (?:href|src|action|data-(?:post|patch|delete|uploads|url|src))="(?=/)'
)
"""Where a proxy's path prefix belongs. Users' text cannot match, since its quotes are escaped."""

_templates = Environment(
    loader=PackageLoader("jsnorm_dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {
    "get_static_url": assets.get_static_url,
    "unnamed_dataset": UNNAMED_DATASET,
    "can_render_pdf": is_kaleido_installed(),
}
_templates.filters |= {
    "capitalize_sentence": formats.capitalize_sentence,
    "dump_script_json": formats.dump_script_json,
    "format_comma_list": format_comma_list,
    "format_count": "{:,}".format,
    "format_duration": formats.format_duration,
    "format_list": format_list,
    "format_tuned_values": format_values,
    "format_p_value": format_p_value,
    "format_ranges": formats.format_ranges,
    "format_relative_time": formats.format_relative_time,
    "format_time_left": formats.format_time_left,
    "highlight_verdicts": formats.highlight_verdicts,
    "insert_word_breaks": formats.insert_word_breaks,
    "pluralize": pluralize,
    "render_inline_code": formats.render_inline_code,
    "render_run_chips": formats.render_run_chips,
}


def render_page(
    request: Request, template: str, status: int = 200, /, **context: Any
) -> HTMLResponse:
    def build_link(**changes: Any) -> str:
        """Return this page's URL with `changes` applied. None removes a parameter."""
        kept_params = [
            item for item in request.query_params.multi_items() if item[0] not in changes
        ]
        new_params = [item for item in changes.items() if item[1] is not None]
        query = urlencode(kept_params + new_params, doseq=True)
        return f"{quote(request.state.route_path)}?{query}".removesuffix("?")

    role = getattr(request.state, "role", None)
    common_context = {
        "build_link": build_link,
        "role": role,
        "can_write": role == "write",
        "needs_token": getattr(request.state, "needs_token", False),
        "offline": False,
    }
    html = _templates.get_template(template).render(common_context | context)
    if (base_path := request.state.base_path) and not context.get("offline"):
        html = _URL_ATTRIBUTE.sub(rf"\g<0>{base_path}", html)
    return HTMLResponse(html, status)


@contextmanager
def open_read_transaction(request: Request) -> Iterator[Connection]:
    with request.app.state.database.read() as connection:
        yield connection


def parse_query[Query: BaseModel](request: Request, model: type[Query], **fixed: Any) -> Query:
    """Unlike the API, ignore blank fields and unknown parameters, such as `utm_source`."""
    params: dict[str, Any] = {}
    for name in model.model_fields:
        if values := [value for value in request.query_params.getlist(name) if value]:
            params[name] = values if len(values) > 1 else values[0]
    return validate_model(model, params | fixed)
