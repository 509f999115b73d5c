"""The dashboard's charts, as figures for print."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from pydantic_core import to_json

from jsnorm.reporting.images import IMAGE_MEDIA_TYPES, render_image
from jsnorm.schemas.queries import FigureQuery, ImageFormat
from jsnorm_api.dependencies import DatabaseDep
from jsnorm_dashboard.charts.loading import CHART_NAMES, load_figure

router = APIRouter(tags=["results"])
ChartName = Annotated[str, Path(json_schema_extra={"enum": list(CHART_NAMES)})]


class FigureRequest(FigureQuery):
    format: Literal["json", ImageFormat] = "json"


@router.get(
    "/figures/{chart}",
    responses={200: {"content": {media_type: {} for media_type in IMAGE_MEDIA_TYPES.values()}}},
)
def get_figure(
    chart: ChartName, query: Annotated[FigureRequest, Query()], database: DatabaseDep
) -> Response:
    """Return a chart of a comparison or of a run, at print size.

    JSON is a Plotly figure. The other formats need Kaleido on the service's host.
    """
    with database.read() as connection:
        figure = load_figure(connection, chart, query)
    if query.format == "json":
        return Response(to_json(figure, inf_nan_mode="null"), media_type="application/json")
    return Response(
        render_image(figure, query.format),
        media_type=IMAGE_MEDIA_TYPES[query.format],
        headers={"Content-Disposition": f'attachment; filename="jsnorm-{chart}.{query.format}"'},
    )
