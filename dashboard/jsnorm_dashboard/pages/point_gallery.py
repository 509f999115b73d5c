"""The gallery of one point cloud under each corruption."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from jsnorm.core.errors import NotFoundError
from jsnorm.core.registries.corruptions import POINT_CLOUD_MODALITY, SEVERITIES, list_corruptions
from jsnorm.core.registries.tasks import find_task
from jsnorm.data.catalog import get_dataset_info, list_datasets
from jsnorm.data.suite import Suite
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.validation import MAX_ID, SpecModel, Text
from jsnorm_dashboard.rendering import Id, parse_query, render_page

router = APIRouter()


class PointGalleryQuery(SpecModel):
    dataset: Text | None = None
    sample: int = Field(default=0, ge=0, le=MAX_ID)


@router.get("/point-clouds")
def show_point_gallery(request: Request) -> Response:
    settings, query = request.app.state.settings, parse_query(request, PointGalleryQuery)
    datasets = list(filter(_has_point_clouds, list_datasets(settings)))
    dataset = get_dataset_info(query.dataset, settings) if query.dataset else datasets[0]
    _require_point_clouds(dataset)
    return render_page(
        request,
        "point_gallery.html",
        datasets=datasets,
        dataset=dataset,
        sample=min(query.sample, dataset.test_size - 1),
        corruptions=list_corruptions(lambda d: d.modality == POINT_CLOUD_MODALITY),
        severities=SEVERITIES,
    )


@router.get("/point-clouds/{dataset}/{corruption}/{severity}/{sample}.json")
def get_point_cloud(
    request: Request,
    dataset: str,
    corruption: str,
    severity: Annotated[int, Path(ge=0, le=5)],
    sample: Id,
) -> Response:
    """Return one test cloud as a job with the default data settings sees it, to three decimals."""
    suite = Suite(dataset, settings=request.app.state.settings)
    _require_point_clouds(suite.info)
    points = suite.generate_samples("test", corruption, severity, sample, sample + 1)[0]
    return JSONResponse(points.astype(float).round(3).tolist())


def _has_point_clouds(info: DatasetInfo) -> bool:
    task = find_task(info.task)
    return info.installed and task is not None and task.modality == POINT_CLOUD_MODALITY


def _require_point_clouds(info: DatasetInfo) -> None:
    if not _has_point_clouds(info):
        raise NotFoundError(f"dataset {info.name!r} has no point clouds to show")
