"""Groups of checkpoints, labels and further test sets, through a real service."""

import io

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import stats

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from tests.support.service import create_tiny_spec

pytestmark = pytest.mark.slow
TRAIN = {"epochs": 2, "batch_size": 16, "images": [0, 128], "augment": ["augmix", "mixup"]}
NORMS = [{"kind": "batch", "label": "Base"}, {"kind": "instance", "label": "Ours (new)"}]


def import_test_set(service, directory, name, images, labels):
    np.savez(directory / f"{name}.npz", test_images=images, test_labels=labels)
    result = service.run_cli("data", "import", directory / f"{name}.npz")
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def shifted(service, tmp_path_factory):
    suite = jsnorm.Suite("digits")
    images, labels = np.roll(suite.images("test", "clean", 0)[:90], 2, 2), suite.labels("test")[:90]
    import_test_set(service, tmp_path_factory.mktemp("data"), "shifted", images, labels)
    return images, labels


@pytest.fixture(scope="module")
def jobs(service, shifted):
    spec = create_tiny_spec(norms=NORMS, seeds=3, train=TRAIN)
    plain = service.client.submit(spec | {"norms": ["batch", "instance"]}).wait()
    spec["evaluate"]["datasets"] = "shifted"
    return plain, service.client.submit(spec).wait()


def test_further_test_set_equals_a_plain_loop(service, shifted, jobs, tmp_path):
    run, (images, labels) = jobs[1].detail().runs[0], shifted
    service.client.download_weights(run.id, tmp_path / "weights.safetensors")
    details = service.client.run(run.id).record.details
    model = build_model("simple_cnn", ModelOptions(10, (32, 32))).eval()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    mean, std = (torch.tensor(details[key]) for key in ("input_mean", "input_std"))
    logits = model(((torch.tensor(images) / 255 - mean) / std).permute(0, 3, 1, 2))
    [row] = jobs[1].results(dataset="shifted", method="Base", seed=0).itertuples()
    assert (row.corruption, row.images) == ("clean", 90)
    assert row.accuracy == pytest.approx((logits.argmax(1).numpy() == labels).mean())
    expected_nll = torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()
    assert row.nll == pytest.approx(expected_nll, rel=1e-4)
    assert run.reused_from
    assert (details["cells_reused"], details["cells_computed"]) == (2, 1)


def test_further_test_set_has_its_own_verdict_and_changes_no_other(service, jobs):
    plain, further = (job.compare() for job in jobs)
    assert [(m.values, m.clean) for m in further.methods] == [
        (m.values, m.clean) for m in plain.methods
    ]
    assert further.notes == plain.notes
    scores = jobs[1].results(dataset="shifted").pivot(index="seed", columns="method").accuracy
    [result] = further.further_results
    [difference] = result.comparisons
    assert (difference.method, difference.baseline) == ("Ours (new)", "Base")
    assert difference.p_value == pytest.approx(stats.ttest_rel(*scores.T.values).pvalue)
    assert result.summary.startswith("On shifted: ")
    assert result.summary in str(further)
    selected = service.http.get(f"/api/v1/compare?job={jobs[1].id}&dataset=shifted").json()
    assert selected["comparisons"][0] == difference.model_dump()
    reliability = [
        service.http.get(f"/api/v1/compare?job={job.id}&evidence=true").json()["evidence"]
        for job in jobs
    ]
    for expected, actual in zip(*(charts["reliability"] for charts in reliability), strict=True):
        assert actual["counts"] == expected["counts"]


def test_export_keeps_further_test_sets(service, jobs):
    exported = service.http.get(f"/api/v1/results?job={jobs[1].id}&format=csv").text
    assert set(pd.read_csv(io.StringIO(exported)).dataset) == {"digits", "shifted"}
    job_id = service.http.post("/api/v1/imports", content=exported).json()["id"]
    assert str(service.client.compare(job_id)) == str(jobs[1].compare())


def test_incompatible_test_set_is_rejected(service, shifted, tmp_path):
    images, labels = shifted
    import_test_set(service, tmp_path, "five", images, labels % 5)
    import_test_set(service, tmp_path, "small", images[:, :16, :16], labels)
    for name, message in {
        "five": "five has 5 classes, and digits has 10",
        "small": "shape 16 x 16 x 3",
        "solids": "is for point",
        "digits": "own dataset",
        "shiftd": "shifted",
    }.items():
        with pytest.raises(InvalidInputError, match=f"evaluate.datasets.*{message}"):
            service.client.submit(create_tiny_spec(evaluate={"datasets": [name]}))


def test_groups_are_tested_across_their_entries(service, jobs, tmp_path):
    groups = {"batch": [], "instance": []}
    for run in jobs[0].detail().runs:
        groups[run.variant].append(name := f"grouped-{run.variant}{run.seed}")
        service.client.download_weights(run.id, tmp_path / f"{name}.safetensors")
        service.client.add_checkpoint(name, tmp_path / f"{name}.safetensors")
    trained = jobs[0].compare()
    spec = {"dataset": "digits", "evaluate": create_tiny_spec()["evaluate"]}
    stated = {label: dict(enumerate(names)) for label, names in groups.items()}
    submitted = [service.client.submit(spec | {"checkpoints": g}) for g in (groups, stated)]
    for name in groups["instance"]:  # The files stay while a run needs them.
        service.http.delete(f"/api/v1/checkpoints/{name}").raise_for_status()
    unpaired, paired = (job.wait().compare() for job in submitted)
    assert [sorted(m.values) for m in unpaired.methods] == [
        sorted(m.values) for m in trained.methods
    ]
    assert (unpaired.comparisons[0].test, unpaired.comparisons[0].n) == ("banerjee", 3)
    baseline, candidate = (method.values for method in trained.methods)
    expected = stats.ttest_ind(candidate, baseline, equal_var=False).pvalue
    assert submitted[0].compare(test="welch").comparisons[0].p_value == pytest.approx(expected)
    assert paired.comparisons[0].p_value == pytest.approx(stats.ttest_rel(candidate, baseline)[1])
    frame = pd.read_parquet(
        service.client.save_results(tmp_path / "a.parquet", job=submitted[1].id)
    )
    assert list(frame.checkpoint) == list("grouped-" + frame.method + frame.seed.astype(str))
    assert "3 seeds" in paired.protocol.description
    assert "6 seeds" not in unpaired.protocol.description
