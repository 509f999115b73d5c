"""A container's health check: exit with 0 if a worker on this host has a recent heartbeat."""

import socket
import sys

from jsnorm.core.settings import load_settings
from jsnorm.storage.database import Database
from jsnorm.storage.workers import list_live_workers

with Database(load_settings().database_url).read() as connection:
    hosts = {worker.name.rpartition("-")[0] for worker in list_live_workers(connection)}
sys.exit(0 if socket.gethostname() in hosts else "no worker on this host has a recent heartbeat")
