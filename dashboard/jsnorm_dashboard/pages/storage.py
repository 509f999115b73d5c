"""What the artifact store holds. It has its own page, since listing a bucket can be slow."""

from fastapi import APIRouter, Request, Response

from jsnorm.services.weights import measure_storage
from jsnorm_dashboard.rendering import render_page

router = APIRouter()
MAX_LISTED_JOBS = 100


@router.get("/storage")
def show_storage(request: Request) -> Response:
    usage = measure_storage(request.app.state.database, request.app.state.artifacts)
    return render_page(request, "storage.html", usage=usage, max_job_count=MAX_LISTED_JOBS)
