"""An unchanged copy of a job, made through the form's controls, has the same spec."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsnorm.core.plugin_files import PluginFile, PluginStore
from jsnorm.data.store import DataStore
from jsnorm.schemas.datasets import Manifest
from jsnorm.schemas.records import Checkpoint
from jsnorm.storage.checkpoints import save_checkpoint
from jsnorm_dashboard.form import lists, syntax
from tests.dashboard.helpers import fetch_page, get_text
from tests.dashboard.test_new_job import fill_form, read_submitted_spec
from tests.support.runs import run_in_transaction

TRAINING = {"dataset": "digits", "model": "simple_cnn", "norms": ["batch"]}
ADAPTATIONS = ["sar", {"kind": "batch_stats", "prior": 16}, "none", "plugin/mine", "batch_stats"]
SPECS = [
    TRAINING | {"norms": ["plugin/mine", {"kind": "batch", "label": "1e3"}, "instance"]},
    TRAINING | {"model": "plugin/mine", "seeds": [3, 1], "tune": True, "train": {"lr": 0.01}},
    TRAINING | {"model": None, "sweep": {"model": ["resnet20", "simple_cnn"]}},
    TRAINING | {"train": {"images": [0, 100], "augment": ["mixup", "augmix"], "mixup_alpha": 0.2}},
    TRAINING | {"tune": {"train.lr": [0.01, 0.1]}, "tune_seeds": 1},
    TRAINING | {"evaluate": {"corruptions": "clean", "datasets": ["further-b", "further-a"]}},
    TRAINING
    | {
        "evaluate": {
            "corruptions": ["fog", "noise"],
            "adapt": ADAPTATIONS,
            "adapt_batch_size": 1,
            "stream": {"order": "dirichlet", "reset": "never", "concentration": 0.01, "chunks": 4},
        },
        "sweep": {"evaluate.adapt_batch_size": [8, 200]},
    },
    {"dataset": "digits", "checkpoints": ["c2", "c0"], "seeds": 3, "evaluate": {"adapt": "tent"}},
    {"dataset": "digits", "checkpoints": {"λ: b": {1: "c0", 0: "c1"}, "a": ["c3", "c2"]}},
    {"dataset": "synsets", "checkpoints": ["torchvision/resnet50", "timm/resnet18.a1_in1k"]},
    {"dataset": "toy-scenes", "model": "unet", "norms": "group", "train": {"crop_size": [16, 24]}},
    {"dataset": "solids", "model": "pointnet", "norms": ["instance", "batch"]},
]


@pytest.fixture
def stocked_api(api, database):
    """The API with checkpoints, further datasets and a plugin file."""
    for index in range(4):
        inputs = {"mean": (0, 0, 0), "std": (1, 1, 1), "batch_statistics": True}
        checkpoint = Checkpoint(
            name=f"c{index}", model="resnet20", classes=10, digest=str(index) * 64, **inputs
        )
        run_in_transaction(database, save_checkpoint, checkpoint)
    digits = tuple(map(str, range(10)))
    class_names = {"further-a": digits, "further-b": digits, "synsets": ("n01440764", "n01443537")}
    splits = {"test": {"size": 20, "digest": "0", "labels": "labels.npy", "images": "images.npy"}}
    for name, names in class_names.items():
        manifest = Manifest(name=name, class_names=names, height=32, width=32, splits=splits)
        DataStore().put_manifest(manifest)
    plugins = {kind: ["plugin/mine"] for kind in ("norm", "model", "adapter")}
    file = PluginFile(name="mine.py", plugins=plugins, source=b"", added_at=datetime.now(UTC))
    PluginStore().save_file(file)
    return api


def submit_spec(api, spec):
    response = api.post("/api/v1/jobs", json=spec)
    assert response.is_success, response.text
    return api.get(response.headers["Location"]).json()


@pytest.mark.slow
def test_unchanged_copy_has_same_spec(stocked_api):
    for spec in SPECS:
        original = submit_spec(stocked_api, spec)
        form = fill_form(stocked_api, f"job={original['id']}")
        copy = submit_spec(stocked_api, read_submitted_spec(form))
        assert (copy["spec"], copy["methods"]) == (original["spec"], original["methods"])


def test_form_offers_plugins_checkpoints_and_further_datasets(stocked_api):
    page = fetch_page(stocked_api, "/new")

    def list_values(selector):
        return [control["value"] for control in page.select(selector)]

    for selector in "[name=norms]", "[name=model] option", "[name='evaluate.adapt']":
        assert "plugin/mine" in list_values(selector)
    assert list_values("[name=checkpoints]") == ["c0", "c1", "c2", "c3"]
    assert list_values("[name='evaluate.datasets']") == ["further-a", "further-b"]
    data_page = fetch_page(stocked_api, "/data")
    assert "plugin/mine norm mine.py" in get_text(data_page.select_one("#plugins"))


def test_edited_line_keeps_its_position_and_new_item_is_last():
    options = ["a", "b", "c"]
    values = lists.format_list_controls("key", ["c", {"kind": "x"}, "a"], options)
    values |= {"key": ["b", "c"], "key.lines": ["{kind: y}\n\nz"]}
    assert lists.parse_list_controls("key", values, options) == ["c", {"kind": "y"}, "b", "z"]


TEXTS = st.text(st.sampled_from([*"a1e.,'\": #[{-λ\u2028"]), min_size=1).filter(
    lambda t: t == t.strip()
)


@given(st.lists(TEXTS))
def test_control_text_round_trips(items):
    assert syntax.parse_comma_list(syntax.format_comma_list(items)) == items
    assert syntax.parse_yaml("key", syntax.dump_flow_yaml(items)) == items


def test_pages_name_checkpoints_of_group_and_state_stream(stocked_api):
    evaluate = {"adapt": "tent", "adapt_batch_size": 8, "stream": {"order": "by_class"}}
    spec = {"dataset": "digits", "checkpoints": {"a": ["c0", "c1"]}, "evaluate": evaluate}
    page = fetch_page(stocked_api, f"/jobs/{submit_spec(stocked_api, spec)['id']}")
    assert "order by_class; batch size 8; reset for each cell" in get_text(
        page.select_one(".facts")
    )
    chips = page.select("#seeds a")
    assert sorted(chip.i.text for chip in chips) == ["c0", "c1"]
    assert chips[0].i.text in fetch_page(stocked_api, chips[0]["href"]).h1.text
