"""One run: its scores, training curves, layer statistics and provenance."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from jsnorm.runs.identity import describe_component
from jsnorm.schemas.comparisons import list_task_metrics
from jsnorm.schemas.jobs import ACTIVE_STATUSES, RunDetail
from jsnorm.schemas.records import RunRecord
from jsnorm.schemas.validation import MAX_ID, SpecModel, Text
from jsnorm.services.jobs import load_job_summary
from jsnorm.services.runs import list_same_seed_runs
from jsnorm.spec.checkpoint_groups import MIN_DERIVED_SEED
from jsnorm.storage.jobs import is_run_stored, list_method_labels, map_variants_to_norms
from jsnorm.storage.run_scores import load_run_scores
from jsnorm.storage.runs import get_run_detail
from jsnorm_dashboard.charts import build_run_charts
from jsnorm_dashboard.charts.loading import load_run_pair
from jsnorm_dashboard.formats import dump_yaml, format_duration
from jsnorm_dashboard.palette import MAX_METHODS, Palette
from jsnorm_dashboard.rendering import Id, open_read_transaction, parse_query, render_page
from jsnorm_dashboard.run_scores import build_score_table

router = APIRouter()
MAX_PEER_OPTIONS = 100


class RunPageQuery(SpecModel):
    beside: Annotated[int, Field(ge=1, le=MAX_ID)] | None = None
    metric: Text | None = None


@router.get("/runs/{run_id}")
def show_run(request: Request, run_id: Id) -> Response:
    query = parse_query(request, RunPageQuery)
    with open_read_transaction(request) as connection:
        detail = get_run_detail(connection, run_id)
        job = load_job_summary(connection, detail.job_id)
        labels = list_method_labels(connection, [job.id])
        norms = map_variants_to_norms(connection, [job.id])
        peers = list_same_seed_runs(connection, detail)
        candidates = [*peers, run_id]
        beside = next((i for i in candidates if i == query.beside), candidates[0])
        pair = load_run_pair(connection, detail, beside)
        metrics = [m for m in list_task_metrics(job.task, False) if not m.is_relative_to_clean]
        metric = next((m for m in metrics if m.name == query.metric), metrics[0])
        scores = load_run_scores(connection, run_id, metric.stored_metric)
        has_source_run = bool(detail.reused_from and is_run_stored(connection, detail.reused_from))
    palette = Palette(labels if len(labels) <= MAX_METHODS else [detail.variant], norms)
    return render_page(
        request,
        "run.html",
        run=detail,
        job=job,
        seed_label=_describe_seed(detail),
        is_active=detail.status in ACTIVE_STATUSES,
        palette=palette,
        charts=build_run_charts(pair) if pair else [],
        peers={i: label for i, label in list(peers.items())[:MAX_PEER_OPTIONS] if i != run_id},
        beside=beside,
        has_source_run=has_source_run,
        metrics=metrics,
        metric=metric,
        score_tables=[build_score_table(label, cells, metric) for label, cells in scores.items()],
        provenance=_describe_provenance(detail, detail.record or RunRecord()),
        plan=detail.plan and dump_yaml(_remove_none_values(detail.plan), width=30),
    )


def _describe_seed(detail: RunDetail) -> str:
    checkpoint = (detail.plan or {}).get("checkpoint")
    is_derived = detail.seed >= MIN_DERIVED_SEED
    return checkpoint["name"] if checkpoint and is_derived else f"seed {detail.seed}"


def _describe_provenance(detail: RunDetail, record: RunRecord) -> dict[str, Any]:
    facts = {
        "worker": detail.worker,
        "device": record.device,
        "attempt": detail.attempt or None,
        "started": detail.started_at and f"{detail.started_at:%Y-%m-%d %H:%M:%S} UTC",
        **{f"{stage} time": format_duration(seconds) for stage, seconds in record.seconds.items()},
        "layers swapped": len(record.swapped) or None,
        **record.details,
        **{f"layers adapted by {k}": ", ".join(v) for k, v in record.adapted_layers.items()},
        **{describe_component(k).removeprefix("the "): v for k, v in record.provenance.items()},
        **record.versions,
    }
    return {
        name.replace("_", " "): _format_fact(fact)
        for name, fact in facts.items()
        if fact not in (None, "", {}, [])
    }


def _format_fact(fact: Any) -> str:
    if isinstance(fact, dict):
        return "; ".join(f"{key}: {_format_fact(value)}" for key, value in fact.items())
    if isinstance(fact, list):
        return ", ".join(map(_format_fact, fact))
    if isinstance(fact, float):
        return f"{fact:.4g}"
    return f"{fact:,}" if type(fact) is int else str(fact)


def _remove_none_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _remove_none_values(item) for key, item in value.items() if item is not None}
