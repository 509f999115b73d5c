import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from jsnorm.presets import list_presets, read_preset
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.train import TrainSpec
from jsnorm.storage.checkpoints import save_checkpoint
from tests.dashboard.helpers import MARKUP, build_form_query, fetch_page, get_text, import_job
from tests.support.runs import run_in_transaction


def fill_form(api, start="", **changes):
    return fetch_page(api, f"/new?{build_form_query(fetch_page(api, f'/new?{start}'), **changes)}")


def read_submitted_spec(page):
    return json.loads(page.select_one("#submit")["data-body"])


def preview_spec(api, spec):
    response = api.post("/api/v1/jobs/preview", json=spec).raise_for_status().json()
    return response | {"methods": sorted(response["methods"])}


@pytest.mark.parametrize("preset", list_presets())
def test_form_round_trips_preset(api, preset):
    page = fill_form(api, f"preset={preset}")
    expected = preview_spec(api, yaml.safe_load(read_preset(preset)))
    assert preview_spec(api, read_submitted_spec(page)) == expected
    assert get_text(page.select_one("#preview .headline")) == f"{expected['runs']} runs"


def test_form_round_trips_stored_spec(api):
    spec = {
        "name": MARKUP,
        "tags": ["paper", "table 2"],
        "dataset": "digits",
        "data": {"origin": "generated", "seed": 3},
        "model": "timm/vit_tiny_patch16_224",
        "pretrained": True,
        "norms": ["layer", "plugin/mine", {"kind": "group", "groups": 4, "eps": 1e-6}],
        "seeds": [7],
        "train": {"lr": 1e-5, "mixed_precision": False, "augment": True, "images": [10, 90]},
        "evaluate": {"corruptions": "all", "severities": [2], "adapt": ["tent"]},
        "sweep": {"train.optimizer": ["sgd", "adam"], "train.weight_decay": [0, 1e-5]},
        "reuse": False,
        "device": "gpu",
        "time_limit": 60,
    }
    job = api.post("/api/v1/jobs", json=spec).json()["id"]
    assert preview_spec(api, read_submitted_spec(fill_form(api, f"job={job}"))) == preview_spec(
        api, spec
    )


def test_form_recomputes_defaults_for_new_model_and_dataset(api):
    spec = {"dataset": "digits", "model": "simple_cnn", "norms": ["batch"]}
    job = api.post("/api/v1/jobs", json=spec).json()["id"]
    changes = {"dataset": "cifar10", "model": "resnet20"}
    page = fill_form(api, f"job={job}", name="", **changes)
    assert preview_spec(api, read_submitted_spec(page)) == preview_spec(api, spec | changes)


def test_form_omits_training_keys_for_checkpoints(api, database):
    inputs = {"mean": (0, 0, 0), "std": (1, 1, 1), "batch_statistics": True, "digest": "0" * 64}
    run_in_transaction(
        database, save_checkpoint, Checkpoint(name="mine", model="resnet20", classes=10, **inputs)
    )
    spec = read_submitted_spec(fill_form(api, checkpoints=["mine"]))
    job = api.post("/api/v1/jobs", json=spec).raise_for_status().json()
    assert job["kind"] == "evaluate"
    assert read_submitted_spec(fill_form(api, f"job={job['id']}")) == spec
    assert "mine resnet20" in get_text(fetch_page(api, "/data").select_one("#checkpoints"))


def test_form_rejects_imported_job(api):
    assert "is an import" in get_text(
        fetch_page(api, f"/new?job={import_job(api, ['a'])}", 422).main
    )


def test_form_has_control_for_every_training_key(api):
    page = fill_form(api, dataset="toy-scenes")
    names = {control["name"] for control in page.select("#spec [name]")}
    assert {f"train.{key}" for key in TrainSpec.model_fields} <= names


@pytest.mark.parametrize(
    ("changes", "field", "message"),
    [
        ({"train__epochs": "0"}, "train.epochs", "nearest valid value is 1"),
        ({"train__lr": "nan"}, "train.lr", "finite"),
        ({"train__dropout": "0,5"}, "train.dropout", "valid number"),
        ({"evaluate__images": ["", "501"]}, "evaluate.images", "500 test images"),
        ({"evaluate__adapt": []}, "evaluate.adapt", "at least one"),
        ({"seeds": "4-0"}, "seeds", "ends before it starts"),
        ({"seeds": "0-2000000000"}, "seeds", "exceed the limit"),
        ({"checkpoints__lines": "a: [b]\na: [c]"}, "checkpoints", "listed twice"),
        ({"evaluate__severities": []}, "evaluate.severities", "at least one"),
        ({"norms": []}, "norms", "Name the norms"),
        ({"norms__lines": "{kind: r_layer, lambda: 1}"}, "norms", "'lambda_init'"),
        ({"norms__lines": "{kind: "}, "norms", "not valid YAML"),
        ({"norms__lines": "!!binary /w=="}, "norms", "Only names, numbers, lists and mappings"),
        ({"seeds": "1, 1"}, "seeds", "twice"),
        ({"third_party_model": "resnet2O"}, "model", "Unknown model"),
        ({"sweep": "train.batchsize: [1]"}, "sweep", "'train.batch_size'"),
        ({"sweep": "train.epochs: [0]"}, "sweep", "train.epochs"),
    ],
)
def test_form_shows_error_beside_field(api, changes, field, message):
    page = fill_form(api, **changes)
    assert message in get_text(page.find(id=f"about-{field}").select_one(".error"))
    assert not page.select_one("#submit").has_attr("data-body")
    assert all(section.has_attr("open") for section in page.select("details:has(.error)"))


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [
        (" 3 ", [0, 1, 2]),
        ("[3]", [3]),
        ("4 5", [4, 5]),
        ("4, 5,", [4, 5]),
        ("0-2", [0, 1, 2]),
        ("3 to 4, 9..10", [3, 4, 9, 10]),
    ],
)
def test_form_parses_seed_formats(api, seeds, expected):
    assert (
        preview_spec(api, read_submitted_spec(fill_form(api, seeds=seeds)))["spec"]["seeds"]
        == expected
    )


def test_form_yaml_and_curl_match_submitted_spec(api):
    page = fill_form(api, name=f"{MARKUP} $(id) `id` é: 007")
    assert yaml.safe_load(page.select_one("#as-yaml pre").text) == read_submitted_spec(page)
    command = shlex.split(page.select_one("#as-curl pre").text)
    assert command[:2] == ["curl", "http://127.0.0.1/api/v1/jobs"]
    assert json.loads(command[-1]) == read_submitted_spec(page)


def test_form_offers_choices_of_dataset_task(home):
    """Uses a subprocess, because an extension cannot be unregistered."""
    script = """
import json, toy_signal
from fastapi.testclient import TestClient
from jsnorm.core.settings import Settings
from jsnorm_api.app import create_app
from tests.dashboard.test_new_job import fill_form, read_submitted_spec

with TestClient(create_app(Settings()), base_url="http://127.0.0.1") as api:
    pages = [fill_form(api, dataset=dataset) for dataset in ("digits", "sines")]
selector = "[name=model] option, [name='evaluate.corruptions'], [name='train.augment']"
choices = [[item["value"] for item in page.select(selector) if item["value"]] for page in pages]
print(json.dumps([*choices, read_submitted_spec(pages[1])]))
"""
    tests_directory = Path(__file__).parents[1]
    path = os.pathsep.join(
        map(str, [tests_directory.parent, tests_directory / "extensions", *sys.path])
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}
    )
    image_choices, signal_choices, spec = json.loads(output)
    assert {"simple_cnn", "crop", "fog"} <= set(image_choices)
    assert signal_choices == ["signal_cnn", "drift"]
    assert set(signal_choices).isdisjoint(image_choices)
    assert (spec["dataset"], spec["model"]) == ("sines", "signal_cnn")
