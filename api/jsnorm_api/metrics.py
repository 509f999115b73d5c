"""Prometheus metrics: request latency of this process, and queue state from the database."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client import REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Connection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jsnorm.schemas.jobs import Status
from jsnorm.storage.runs import count_runs_by_status
from jsnorm.storage.workers import list_live_workers

_REQUEST_SECONDS = Histogram(
    "jsnorm_request_seconds", "Time to the start of the response.", ["handler", "status"]
)


class RequestTimer:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The label is the function's name, since paths have unbounded cardinality.
                handler = getattr(scope.get("endpoint"), "__name__", "other")
                _REQUEST_SECONDS.labels(handler, message["status"]).observe(
                    time.perf_counter() - start_time
                )
            await send(message)

        await self._app(scope, receive, send_and_record)


class _QueueCollector(Collector):
    def __init__(self, connection: Connection, broker_reachable: bool) -> None:
        self._connection = connection
        self._broker_reachable = broker_reachable

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = count_runs_by_status(self._connection)
        runs = GaugeMetricFamily("jsnorm_runs", "Stored runs.", labels=["status"])
        for status in get_args(Status):
            runs.add_metric([status], counts.get(status, 0))
        yield runs
        live_workers = list_live_workers(self._connection)
        workers = GaugeMetricFamily("jsnorm_workers", "Live workers.", labels=["device"])
        workers.add_metric(["cpu"], sum(not worker.gpu for worker in live_workers))
        workers.add_metric(["gpu"], sum(worker.gpu for worker in live_workers))
        yield workers
        yield GaugeMetricFamily("jsnorm_broker_up", "1 if reachable.", self._broker_reachable)


def render_metrics(connection: Connection, broker_reachable: bool) -> bytes:
    return generate_latest(REGISTRY) + generate_latest(
        _QueueCollector(connection, broker_reachable)
    )
