"""The installed datasets, the gallery of corruptions, and the form that uploads results."""

from io import BytesIO
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import Field
lazy from PIL import Image

from jsnorm.core.errors import NotFoundError
from jsnorm.core.registries.corruptions import IMAGE_MODALITY, SEVERITIES, list_corruptions
from jsnorm.core.registries.tasks import find_task
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info, list_datasets
from jsnorm.data.frost import is_frost_installed
from jsnorm.data.suite import Suite
from jsnorm.runs.plugin_installation import list_plugins
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.results import list_importable_metrics
from jsnorm.schemas.validation import MAX_ID, SpecModel, Text
from jsnorm.storage.checkpoints import list_checkpoints
from jsnorm_dashboard.rendering import Id, open_read_transaction, parse_query, render_page

router = APIRouter()


class GalleryQuery(SpecModel):
    dataset: Text | None = None
    image: int = Field(default=0, ge=0, le=MAX_ID)


@router.get("/data")
def show_data(request: Request) -> Response:
    settings, query = request.app.state.settings, parse_query(request, GalleryQuery)
    datasets = list_datasets(settings)
    image_datasets = [
        info for info in datasets if _has_images(info) and (info.installed or info.published)
    ]
    dataset = get_dataset_info(query.dataset, settings) if query.dataset else image_datasets[0]
    if not _has_images(dataset):
        raise NotFoundError(f"dataset {dataset.name!r} has no images to show")
    with open_read_transaction(request) as connection:
        checkpoints = list_checkpoints(connection)
    return render_page(
        request,
        "data.html",
        datasets=datasets,
        image_datasets=image_datasets,
        dataset=dataset,
        image=min(query.image, dataset.test_size - 1),
        available=_list_available_corruptions(dataset, settings),
        has_frost=is_frost_installed(settings),
        corruptions=list_corruptions(lambda d: d.modality == IMAGE_MODALITY),
        severities=SEVERITIES,
        checkpoints=checkpoints.values(),
        plugins=list_plugins(settings),
    )


@router.get("/data/{dataset}/{corruption}/{severity}/{image}.png")
def get_sample_image(
    request: Request,
    dataset: str,
    corruption: str,
    severity: Annotated[int, Path(ge=0, le=5)],
    image: Id,
) -> Response:
    """Return one test image, exactly as a job with the default data settings sees it."""
    settings = request.app.state.settings.model_copy(update={"offline": True})
    suite = Suite(dataset, settings=settings)
    if corruption not in _list_available_corruptions(suite.info, settings):
        raise NotFoundError(f"dataset {dataset!r} has no installed images for {corruption!r}")
    load_images = suite.images if corruption == CLEAN else suite.generate_samples
    png = BytesIO()
    Image.fromarray(load_images("test", corruption, severity, image, image + 1)[0]).save(png, "png")
    return Response(png.getvalue(), 200, {"Cache-Control": "private, max-age=60"}, "image/png")


def _list_available_corruptions(info: DatasetInfo, settings: Settings) -> set[str]:
    """Return what can be shown without a download, which a page must never start."""
    if not (_has_images(info) and info.installed):
        return set(info.published)
    has_frost = is_frost_installed(settings)
    definitions = list_corruptions(lambda d: d.modality == IMAGE_MODALITY)
    generated = (d.name for d in definitions if has_frost or not d.requires_frost_images)
    return {CLEAN, *generated, *info.published}


def _has_images(info: DatasetInfo) -> bool:
    task = find_task(info.task)
    return task is not None and task.modality == IMAGE_MODALITY


@router.get("/upload")
def show_upload_form(request: Request) -> Response:
    return render_page(
        request,
        "upload.html",
        datasets=list_datasets(request.app.state.settings),
        metrics=list_importable_metrics(),
        max_mebibytes=request.state.body_limits["/api/v1/imports"] // 2**20,
    )
