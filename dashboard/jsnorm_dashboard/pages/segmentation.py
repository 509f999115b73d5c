"""A segmentation job's IoU by class, and a few images with each method's predicted mask."""

from base64 import b64encode
from colorsys import hsv_to_rgb
from io import BytesIO
from typing import NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
lazy from PIL import Image

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.core.errors import NotFoundError
from jsnorm.data.arrays import Images
from jsnorm.data.previews import Preview, read_preview
from jsnorm.schemas.jobs import RunSummary
from jsnorm.services.class_names import load_class_names
from jsnorm.services.jobs import load_job_summary
from jsnorm.storage.class_scores import load_class_scores
from jsnorm.storage.jobs import list_method_labels, map_variants_to_norms
from jsnorm.storage.runs import list_job_runs
from jsnorm.tasks.semantic_segmentation import CLASS_METRIC, IGNORE_LABEL, TASK_NAME
from jsnorm_dashboard.palette import Palette
from jsnorm_dashboard.rendering import Id, open_read_transaction, render_page

router = APIRouter()
MAX_PREVIEWED_RUNS = 8

# Hues that are a golden angle apart stay distinct for any number of classes.
_HSV_COLORS = [(0.58 + 0.382 * i, (0.55, 0.8)[i % 2], (0.95, 0.7, 0.85)[i % 3]) for i in range(256)]
LABEL_COLORS = np.array([hsv_to_rgb(h % 1, s, 255 * v) for h, s, v in _HSV_COLORS], np.uint8)
LABEL_COLORS[IGNORE_LABEL] = 0


class Figure(NamedTuple):
    caption: str
    url: str


@router.get("/jobs/{job_id}/segmentation")
def show_segmentation(request: Request, job_id: Id) -> Response:
    settings = request.app.state.settings
    with open_read_transaction(request) as connection:
        job = load_job_summary(connection, job_id)
        if job.task != TASK_NAME:
            raise NotFoundError(f"job {job_id} is not a segmentation job")
        clean, corrupted = load_class_scores(connection, job_id, CLASS_METRIC)
        names = dict(enumerate(load_class_names(connection, settings, job_id)))
        palette = Palette(
            list_method_labels(connection, [job_id]), map_variants_to_norms(connection, [job_id])
        )
        runs = [run for run in list_job_runs(connection, job_id) if run.status == "succeeded"]
    labels = sorted({*ious for scores in (clean, corrupted) for ious in scores.values()})
    seed = min((run.seed for run in runs), default=0)
    previews = _read_previews([run for run in runs if run.seed == seed], Artifacts(settings))
    return render_page(
        request,
        "segmentation.html",
        job=job,
        palette=palette,
        tables={"clean": clean, "corrupted": corrupted},
        classes=[(i, names.get(i, str(i)), LABEL_COLORS[i].tobytes().hex()) for i in labels],
        seed=seed,
        figure_rows=_build_figure_rows(previews),
    )


def _read_previews(runs: list[RunSummary], artifacts: Artifacts) -> dict[str, Preview]:
    return {
        run.variant: preview
        for run in runs[:MAX_PREVIEWED_RUNS]
        if (preview := read_preview(artifacts, get_run_key_prefix(run.id, run.attempt)))
    }


def _build_figure_rows(previews: dict[str, Preview]) -> list[list[Figure]]:
    """Return a row for each image and cell. All runs of a job preview the same ones."""
    if not previews:
        return []
    first = next(iter(previews.values()))
    return [
        [
            Figure(cell_name, _encode_png_url(first.images[cell, image])),
            Figure("truth", _encode_png_url(LABEL_COLORS[first.targets[cell, image]])),
            *(
                Figure(variant, _encode_png_url(LABEL_COLORS[preview.predictions[cell, image]]))
                for variant, preview in previews.items()
            ),
        ]
        for image in range(first.images.shape[1])
        for cell, cell_name in enumerate(first.cell_names)
    ]


def _encode_png_url(pixels: Images) -> str:
    png = BytesIO()
    Image.fromarray(pixels).save(png, "png")
    return f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
