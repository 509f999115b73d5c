import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.needs import skip_or_fail

# Tests run in parallel, and OpenMP threads that share cores waste time in spin waits.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Under nohup, child processes would inherit the ignored signal. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _no_user_settings(tmp_path_factory):
    """Keep every test, and what it starts, away from the user's state and from the network."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("JSNORM_") and name != "JSNORM_TEST_DATA":
                patch.delenv(name)
        patch.setenv("JSNORM_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("JSNORM_OFFLINE", "1")
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A fresh JSNORM_HOME."""
    monkeypatch.setenv("JSNORM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and reference values."""
    if not os.environ.get("JSNORM_TEST_DATA"):
        skip_or_fail("JSNORM_TEST_DATA is not set")
    return Path(os.environ["JSNORM_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def cifar10_folder(shared, tmp_path_factory):
    """The official `cifar-10-batches-bin` directory."""
    out = tmp_path_factory.mktemp("cifar10")
    unpack = [sys.executable, shared / "tools" / "unpack_cifar10.py", out]
    subprocess.run(unpack, check=True, capture_output=True)
    return out / "cifar-10-batches-bin"


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with closing(Postgres()) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(scope="session")
def _migrated_sqlite_file(tmp_path_factory):
    from jsnorm.storage.migrate import open_database

    path = tmp_path_factory.mktemp("template") / "migrated.db"
    open_database(f"sqlite:///{path}").engine.dispose()
    return path


@pytest.fixture
def _copy_migrated_schema(database_url, _migrated_sqlite_file):
    """Copying the file is much faster than running the migrations."""
    path = Path(database_url.removeprefix("sqlite:///"))
    if database_url.startswith("sqlite") and not path.exists():
        _migrated_sqlite_file.copy(path)


@pytest.fixture
def database(database_url, _copy_migrated_schema):
    from jsnorm.storage.migrate import open_database

    database = open_database(database_url)
    yield database
    database.engine.dispose()


@pytest.fixture
def api(home, database_url, _copy_migrated_schema):
    """An HTTP client on the app in this process, with an empty database and no worker."""
    from fastapi.testclient import TestClient

    from jsnorm.core.settings import Settings
    from jsnorm_api.app import create_app

    app = create_app(Settings(database_url=database_url))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture(scope="session")
def service(tmp_path_factory, _no_user_settings):
    """A real service with one worker. Tests share it, so look only at your own jobs."""
    from tests.support.service import Service

    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture
def run(tmp_path):
    """Executes a `RunPlan` in this process."""
    from tests.support.runner import Runner

    return Runner(tmp_path / "artifacts")


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    import torch

    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
