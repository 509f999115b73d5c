import pytest
from s3fs import S3FileSystem

import jsnorm
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.settings import Settings
from tests.cluster import test_remote_worker
from tests.data.samples import create_random_images, save_image

bucket = test_remote_worker.bucket


@pytest.mark.slow
def test_suite_fetches_only_requested_files_of_packed_cell(bucket, tmp_path, monkeypatch):
    S3FileSystem.clear_instance_cache()  # Another test's instance has another server's address.
    for index, image in enumerate(create_random_images(40, 64, 64, 3)):
        save_image(tmp_path / "pets-c" / "fog" / "1" / "ab"[index % 2] / f"{index}.png", image)
    file_size = (tmp_path / "pets-c/fog/1/a/0.png").stat().st_size
    local, remote = Settings(home=tmp_path / "local"), Settings(artifact_url="s3://lab/jsnorm")
    for settings in local, remote:
        jsnorm.import_data(tmp_path / "pets-c", settings=settings)
    call_s3, response_sizes = S3FileSystem._call_s3, []

    async def record_call(self, method, *arguments, **options):
        response = await call_s3(self, method, *arguments, **options)
        if method == "get_object" and options["Key"].endswith(".pack"):
            response_sizes.append(response["ContentLength"])
        return response

    monkeypatch.setattr(S3FileSystem, "_call_s3", record_call)
    expected, actual = (
        jsnorm.Suite("pets", settings=settings).generate_samples("test", "fog", 1, 5, 8)
        for settings in (local, remote)
    )
    assert (actual == expected).all()
    assert sum(response_sizes) == pytest.approx(3 * file_size, rel=0.01)
    sizes = Artifacts(remote).list_sizes("datasets/pets")
    assert sizes == Artifacts(local).list_sizes("datasets/pets")


def test_list_sizes_covers_only_the_prefix(home):
    artifacts = Artifacts(Settings())
    assert artifacts.list_sizes("runs/1") == {}
    for key in "runs/1/a", "runs/1/b/c", "runs/10/a":
        artifacts.write(key, key.encode())
    assert artifacts.list_sizes("runs/1") == {"runs/1/a": 8, "runs/1/b/c": 10}
