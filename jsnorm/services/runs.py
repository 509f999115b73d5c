"""Read a run's weights, and find the runs to display beside it."""

from collections.abc import Generator

from sqlalchemy import Connection

from jsnorm.analysis.baselines import DEFAULT_BASELINE
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import NotFoundError
from jsnorm.schemas.jobs import RunDetail
from jsnorm.storage.database import Database
from jsnorm.storage.runs import get_weights_key, list_seed_runs

_CHUNK_BYTES = 1 << 20


def stream_weights(database: Database, artifacts: Artifacts, run_id: int) -> Generator[bytes]:
    """Yield the run's safetensors file. The first `next` may raise `NotFoundError`."""
    with database.read() as connection:
        key = get_weights_key(connection, run_id)
    try:
        with artifacts.open(key) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    except FileNotFoundError:
        raise NotFoundError(
            f"the weights of run {run_id} are missing from the artifact store"
        ) from None


def list_same_seed_runs(connection: Connection, run: RunDetail) -> dict[int, str]:
    """Return the variants of the job's succeeded runs with this seed, by run id.

    The baseline at the same sweep point comes first.
    """
    peers = list_seed_runs(connection, run.job_id, run.seed)
    sweep_point = next((peer.sweep for peer in peers if peer.id == run.id), None)
    ranked = sorted(
        peers, key=lambda peer: (peer.sweep != sweep_point, peer.norm != DEFAULT_BASELINE)
    )
    return {peer.id: peer.variant for peer in ranked if peer.status == "succeeded"}
