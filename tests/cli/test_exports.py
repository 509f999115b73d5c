"""Files that commands and the client write, on a real service."""

import zipfile

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from jsnorm.core.errors import InvalidInputError
from tests.dashboard.helpers import import_job, read_charts
from tests.support.service import Service, create_tiny_spec

pytestmark = pytest.mark.slow
SEGMENTATION = {"dataset": "toy-scenes", "model": "unet"}


def test_extension_selects_format_or_is_rejected(service, tmp_path):
    job_id = import_job(service.http, ["batch", "mine"])
    for command, filename, expected_start in [
        (["compare", job_id, "--layout", "paper"], "table.TEX", b"% Needs"),
        (["results", job_id], "results.parquet", b"PAR1"),
        (["figure", job_id, "gains"], "gains.pdf", b"%PDF"),
    ]:
        result = service.run_cli(*command, "--out", tmp_path / filename)
        assert (tmp_path / filename).read_bytes().startswith(expected_start), result.stderr
    assert (tmp_path / "table.TEX").read_text() == service.client.format_table(
        job_id, layout="paper"
    )
    copy = service.client.import_results(tmp_path / "results.parquet")
    assert service.client.compare(copy.id).comparisons == service.client.compare(job_id).comparisons

    (directory := tmp_path / "rejected").mkdir()
    for command in ["report", job_id], ["compare", job_id, "--format", "csv"]:
        result = service.run_cli(*command, "--out", directory / "file.tex")
        assert (result.returncode, "extension" in result.stderr) == (2, True)
    job = service.client.job(job_id)
    for save in job.save_table, job.export, service.client.save_results:
        with pytest.raises(InvalidInputError, match=r"has the extension \.pdf; expected"):
            save(directory / "file.pdf")
    with pytest.raises(InvalidInputError, match="unknown chart"):
        job.save_figure("nothing", directory / "file.pdf")
    assert list(directory.iterdir()) == []


def read_pages(service, job_id):
    """Return the charts of a job and of its last run, and its classes and predictions."""
    run_id = service.client.job(job_id).detail().runs[-1].id
    job, run, classes = (
        BeautifulSoup(service.http.get(path).raise_for_status().text, "html.parser")
        for path in (f"/jobs/{job_id}", f"/runs/{run_id}", f"/jobs/{job_id}/segmentation")
    )
    images = [image["src"] for image in classes.select("main img")]
    assert images
    return read_charts(job), read_charts(run), [t.text for t in classes.select("table")], images


def test_archive_moves_job_weights_and_checkpoints_to_another_service(service, tmp_path):
    spec = create_tiny_spec(**SEGMENTATION, tune={"train.lr": [0.01, 0.001]}, tune_seeds=1)
    spec["train"] |= {"images": [0, 16], "batch_size": 8}
    spec["evaluate"]["images"] = [0, 4]
    job = service.client.submit(spec).wait()
    weights = service.client.download_weights(job.detail().runs[0].id, tmp_path / "a.safetensors")
    checkpoint = service.client.add_checkpoint("archived", weights)
    evaluation_spec = {key: spec[key] for key in ("dataset", "evaluate")}
    evaluation = service.client.submit(evaluation_spec | {"checkpoints": ["archived"]}).wait()
    path = tmp_path / "job.zip"
    assert service.run_cli("export", job.id, "--weights", "--out", path).returncode == 0

    with Service(tmp_path / "colleague") as other:
        assert "Job 1 holds" in other.run_cli("import", path).stdout
        assert read_pages(other, 1) == read_pages(service, job.id)
        run_id = other.client.job(1).detail().runs[0].id
        copy = other.client.download_weights(run_id, tmp_path / "b.safetensors")
        assert copy.read_bytes() == weights.read_bytes()

        rerun = other.client.submit(zipfile.ZipFile(path).extract("spec.yaml", tmp_path)).wait()
        assert rerun.runs().reused_from.isna().all()
        pd.testing.assert_series_equal(rerun.results().miou, job.results().miou)

        other.client.import_job(evaluation.export(tmp_path / "checkpoint.zip", weights=True))
        assert other.client.checkpoints() == [checkpoint]
    service.client.remove_checkpoint("archived")
