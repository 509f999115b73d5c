"""The Celery app that the API publishes to and the workers consume from.

A wake-up message tells one worker that a queue has a run; the worker claims one in the database.
Messages are interchangeable: a lost one is detected by counting, and a duplicate is harmless.
"""

import ssl
from pathlib import Path

from celery import Celery
from filelock import FileLock
from kombu.transport import sqlalchemy as sqlalchemy_transport
from sqlalchemy import make_url, text

from jsnorm.core.host_lease import acquire_host_lease, select_journal_mode
from jsnorm.core.settings import Settings

TASK_NAME = "jsnorm.work"
QUEUES = {"any": "jsnorm.any", "gpu": "jsnorm.gpu"}
"""The broker's queue for each value of a spec's `device`."""

# With ack emulation, a worker stops consuming permanently if Redis is down when a task ends.
_REDIS_OPTIONS = {
    "ack_emulation": False,
    "socket_timeout": 5,
    "socket_connect_timeout": 2,
    "socket_keepalive": True,
}
_SQLITE_OPTIONS = {"connect_args": {"timeout": 30}}


def is_embedded(settings: Settings) -> bool:
    return settings.broker_url.startswith("sqla+sqlite")


def create_celery_app(settings: Settings) -> Celery:
    app = Celery("jsnorm", broker=settings.broker_url, set_as_current=False)
    app.conf.update(
        broker_transport_options=_SQLITE_OPTIONS if is_embedded(settings) else _REDIS_OPTIONS,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        # Leases recover a lost run; late acknowledgement would rerun a live one.
        task_acks_late=False,
        task_publish_retry=False,
        worker_pool="solo",
        worker_concurrency=1,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    if settings.broker_url.startswith("rediss://"):
        # Kombu verifies nothing by default. `ssl_*` parameters in the URL replace these.
        app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    if is_embedded(settings):
        _initialize_embedded_broker(app, settings)
    return app


def commit_embedded_session(channel: sqlalchemy_transport.Channel, purge_delivered: bool) -> None:
    """End the channel's transaction. The transport only hides the messages that it delivers."""
    if purge_delivered:
        channel.session.execute(text("DELETE FROM kombu_message WHERE NOT visible"))
    channel.session.commit()


def _initialize_embedded_broker(app: Celery, settings: Settings) -> None:
    # This transport passes its options to SQLAlchemy, which rejects a polling interval.
    sqlalchemy_transport.Transport.polling_interval = 0.1
    path = Path(make_url(settings.broker_url.removeprefix("sqla+")).database or "")
    path.parent.mkdir(parents=True, exist_ok=True)
    acquire_host_lease(path.parent)
    # Kombu's check-then-create of tables and queues races with other processes.
    with FileLock(f"{path}.lock"), app.connection_for_write() as connection:
        channel = connection.default_channel
        channel.session.execute(text(f"PRAGMA journal_mode = {select_journal_mode(path)}"))
        for queue in QUEUES.values():
            channel.queue_declare(queue)
        channel.session.close()
