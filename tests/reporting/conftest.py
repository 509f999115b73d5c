import pytest
from fastapi.testclient import TestClient

from jsnorm.core.settings import Settings
from jsnorm_api.app import create_app


class Importer:
    """Imports files through the REST API, and reads back what was stored."""

    def __init__(self, http):
        self.http = http

    def post(self, body, **options):
        return self.http.post("/api/v1/imports", content=body, params=options)

    def import_file(self, body, **options):
        response = self.post(body, **options)
        assert response.status_code == 201, response.text
        return response.json()

    def get_rejection(self, body, **options):
        response = self.post(body, **options)
        assert response.status_code in (413, 422), response.text
        return response.json()["detail"]

    def list_results(self, job):
        return self.http.get("/api/v1/results", params={"job": job["id"]}).json()["results"]

    def import_accuracies(self, body, **options):
        """Return the stored accuracies by method, seed, corruption and severity."""
        return {
            (row["method"], row["seed"], row["corruption"], row["severity"]): row["accuracy"]
            for row in self.list_results(self.import_file(body, **options))
        }

    def compare(self, *jobs, **query):
        response = self.http.get(
            "/api/v1/compare", params={"job": [job["id"] for job in jobs], **query}
        )
        assert response.status_code == 200, response.text
        return response.json()


@pytest.fixture(scope="module")
def importer(tmp_path_factory):
    """Tests of one module share its database."""
    app = create_app(Settings(home=tmp_path_factory.mktemp("imports")))
    with TestClient(app, base_url="http://127.0.0.1") as http:
        yield Importer(http)
