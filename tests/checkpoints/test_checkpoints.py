"""Checkpoints through the real service."""

import json

import pytest
import safetensors.torch
import torch

import jsnorm
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import ConflictError, InvalidInputError, NotFoundError
from jsnorm.core.settings import Settings
from jsnorm.models.build import build_model
from jsnorm.schemas.records import Checkpoint
from tests.support.service import Service, create_tiny_spec

EVALUATE = {"corruptions": ["contrast"], "severities": [3], "images": [0, 40]}
QUERY = {"name": "raw", "model": "simple_cnn", "mean": "none", "std": "none", "classes": 10}


def save_model(file, seed=0):
    torch.manual_seed(seed)
    model = build_model("simple_cnn")
    torch.save({"net": torch.nn.DataParallel(model, []).state_dict()}, file)
    return model


def create_evaluation_spec(name, **evaluate):
    return {"dataset": "digits", "checkpoints": [name], "evaluate": EVALUATE | evaluate}


def get_scores(table):
    return table.sort_values(["method", "corruption"])[["accuracy", "nll"]].to_numpy()


def test_checkpoint_job_matches_local_evaluate_and_its_import(service, tmp_path):
    model, client = save_model(tmp_path / "model.pt"), service.client
    client.add_checkpoint("shared", tmp_path / "model.pt", "simple_cnn", "0.4,0.5,0.6", 0.25)
    adapt = ["none", "batch_stats"]
    remote = client.submit(create_evaluation_spec("shared", adapt=adapt)).wait(60, False).results()
    options = {"adapt": adapt, "mean": (0.4, 0.5, 0.6), "std": 0.25, "name": "shared"}
    local = jsnorm.evaluate(model, "digits", **EVALUATE, **options)
    assert set(remote.method) == set(local.method) == {"shared", "shared+batch_stats"}
    assert get_scores(remote) == pytest.approx(get_scores(local), rel=1e-5)
    uploaded = client.results(job=client.import_results(local).id)
    assert get_scores(uploaded) == pytest.approx(get_scores(local), rel=1e-6)


def test_add_checkpoint_reads_options_from_run_weights(service, tmp_path):
    client, norm = service.client, {"kind": "group", "groups": 2, "eps": 1e-3}
    job = client.submit(create_tiny_spec(norms=[norm], seeds=1, evaluate=EVALUATE)).wait(60, False)
    file = client.download_weights(job.detail().runs[0].id, tmp_path / "run.safetensors")
    added = client.add_checkpoint("trained", file)
    assert (added.norm, added.norm_options) == ("group", {"groups": 2, "eps": 1e-3})
    evaluation_job = client.submit(
        create_evaluation_spec("trained", adapt=["none", "batch_stats"])
    ).wait(60, False)
    assert get_scores(evaluation_job.results()) == pytest.approx(
        get_scores(job.results()), rel=1e-5
    )


def test_add_checkpoint_overwrites_name_only_with_replace(service, tmp_path):
    client, file, artifacts = service.client, tmp_path / "model.pt", Artifacts(service.settings)
    arguments = "my model", file, "simple_cnn", "none", "none"
    save_model(file, seed=1)
    first = client.add_checkpoint(*arguments)
    assert client.add_checkpoint(*arguments) == first
    before = client.submit(create_evaluation_spec("my model")).wait(60, False)
    save_model(file, seed=2)
    with pytest.raises(ConflictError, match="--replace"):
        client.add_checkpoint(*arguments)
    second = client.add_checkpoint(*arguments, replace=True)
    after = client.submit(create_evaluation_spec("my model")).wait(60, False)
    assert set(after.results().nll).isdisjoint(before.results().nll)
    assert [artifacts.exists(c.artifact) for c in (first, second)] == [False, True]

    client.remove_checkpoint("my model")
    assert not artifacts.exists(second.artifact)
    assert len(after.results()) == 2
    with pytest.raises(InvalidInputError, match="no checkpoint is named"):
        client.submit(create_evaluation_spec("my model"))
    with pytest.raises(NotFoundError):
        client.remove_checkpoint("my model")


def test_remove_checkpoint_keeps_weights_of_resumable_job(service, tmp_path):
    client = service.client
    save_model(tmp_path / "model.pt", seed=3)
    added = client.add_checkpoint("waiting", tmp_path / "model.pt", "simple_cnn", 0, 1)
    job = client.submit(create_evaluation_spec("waiting") | {"device": "gpu"}).cancel()
    client.remove_checkpoint("waiting")
    assert job.status == "cancelled"
    assert Artifacts(service.settings).exists(added.artifact)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "safetensors"),
        ({"mean": None}, "mean"),
        ({"std": "0"}, "above 0"),
        ({"name": "../up"}, "name"),
        ({"model": "timm/hf-hub:a/b"}, "unknown model"),
        ({"norm": "{kind: group, group: 2}"}, "groups"),
    ],
)
def test_upload_checkpoint_rejects_invalid_request_and_stores_nothing(
    change, message, service, tmp_path
):
    save_model(tmp_path / "pickle.pt")
    query = {key: value for key, value in (QUERY | change).items() if value is not None}
    body = (tmp_path / "pickle.pt").read_bytes()[:10_000]
    response = service.http.post("/api/v1/checkpoints", params=query, content=body)
    assert response.status_code == 422
    assert message in response.text
    # The body is always invalid, so make sure that a bad query is rejected for its own reason.
    assert ("safetensors" in response.text) == (not change)
    assert "raw" not in [checkpoint.name for checkpoint in service.client.checkpoints()]
    assert not list(service.settings.home.glob(".upload-*"))


def test_checkpoint_job_fails_on_missing_key(service):
    state = dict(build_model("simple_cnn").state_dict())
    del state["fc2.bias"]
    query, body = QUERY | {"name": "partial"}, safetensors.torch.save(state)
    service.http.post("/api/v1/checkpoints", params=query, content=body).raise_for_status()
    with pytest.raises(jsnorm.JsnormError, match=r"missing: fc2\.bias"):
        service.client.submit(create_evaluation_spec("partial")).wait(60, False)


@pytest.mark.slow
def test_checkpoint_job_reproduces_published_resnet20_error(shared, cifar10_folder, tmp_path):
    file = shared / "data" / "checkpoints" / "resnet20-12fca82f.th"
    add = "checkpoints", "add", "akamaster", file, "--model", "resnet20"
    with Service(tmp_path / "home", workers=2) as service:
        service.run_cli("data", "import", cifar10_folder, check=True)
        incomplete = service.run_cli(*add)
        assert incomplete.returncode
        assert "--mean none" in incomplete.stderr
        service.run_cli(
            *add, "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225", check=True
        )
        [checkpoint] = json.loads(service.run_cli("checkpoints", "list", "--json").stdout)
        assert (checkpoint["name"], checkpoint["std"]) == ("akamaster", [0.229, 0.224, 0.225])
        spec = create_evaluation_spec("akamaster", images=None) | {"dataset": "cifar10"}
        results = service.client.submit(spec).wait(300, False).results()
        assert results.set_index("corruption").accuracy["clean"] == (10_000 - 827) / 10_000
        service.run_cli("checkpoints", "remove", "akamaster", check=True)
        assert service.client.checkpoints() == []


def test_checkpoint_queries_run_on_each_database(api, tmp_path):
    def upload_checkpoint(seed, **query):
        body = safetensors.torch.save(save_model(tmp_path / "model.pt", seed).state_dict())
        response = api.post("/api/v1/checkpoints", params=QUERY | query, content=body)
        return Checkpoint.model_validate(response.raise_for_status().json())

    first = upload_checkpoint(0, run_weights_sha256="0" * 64)
    job_url = api.post("/api/v1/jobs", json=create_evaluation_spec("raw")).headers["Location"]
    second, artifacts = upload_checkpoint(1, replace=True), Artifacts(Settings())
    assert artifacts.exists(first.artifact)
    api.post(f"{job_url}/cancel").raise_for_status()
    api.delete(job_url).raise_for_status()
    assert [artifacts.exists(stored.artifact) for stored in (first, second)] == [False, True]
