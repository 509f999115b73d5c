"""A worker that shares no directory with the API, only the database, the broker and S3."""

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from safetensors.numpy import load_file

from tests.cluster.harness import Cluster, wait_for_job
from tests.support.service import create_tiny_spec

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    yield boto3.resource("s3").create_bucket(Bucket="lab")
    server.stop()


def test_remote_worker_shares_artifacts_through_s3(bucket, tmp_path):
    generator = np.random.default_rng(0)
    images = generator.integers(0, 256, (200, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "mine.npz", images=images, labels=np.arange(200) % 10)

    with Cluster(tmp_path, "postgresql", artifact_url="s3://lab/jsnorm") as cluster:
        cluster.start_worker(cluster.api.env | {"JSNORM_HOME": str(tmp_path / "another-host")})
        imported = cluster.api.run_cli("data", "import", tmp_path / "mine.npz")
        assert imported.returncode == 0, imported.stderr
        spec = create_tiny_spec(dataset="mine", norms=["batch"], seeds=1)
        spec["evaluate"]["images"] = [0, 20]
        trained, reused = cluster.client.submit(spec), cluster.client.submit(spec)
        [first], [second] = wait_for_job(trained).runs, wait_for_job(reused).runs
        assert second.reused_from == first.id, (first.error, second.error)

        trained.delete()
        keys = [file.key for file in bucket.objects.filter(Prefix="jsnorm/runs/")]
        assert {key.split("/")[2] for key in keys} == {str(second.id)}
        weights = cluster.client.download_weights(second.id, tmp_path / "weights.safetensors")
        assert load_file(weights)

        inputs = ["--model", "simple_cnn", "--mean", "none", "--std", "none"]
        added = cluster.api.run_cli("checkpoints", "add", "again", weights, *inputs)
        assert added.returncode == 0, added.stderr
        checkpoint_spec = {
            "dataset": "mine",
            "checkpoints": ["again"],
            "evaluate": spec["evaluate"],
        }
        evaluated = cluster.client.submit(checkpoint_spec).wait(progress=False)
        assert list(evaluated.results().nll) == pytest.approx(list(reused.results().nll), rel=1e-4)
    assert not (tmp_path / "home" / "artifacts").exists()
