import pytest

from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.spec.documents import load_spec

MINIMAL_SPEC = {"dataset": "digits", "model": "simple_cnn", "norms": ["batch"]}


@pytest.mark.parametrize(
    ("changes", "expected_values"),
    [
        ({"train": {"augment": ["cutout"]}}, ["crop", "flip", "randaugment"]),
        ({"train": {"augment": ["autoaugment"]}}, ["crop", "flip", "randaugment"]),
        ({"train": {"optimizer": "rmsprop"}}, ["sgd", "adam", "adamw"]),
        ({"train": {"patience": 3}}, ["epochs", "recalibrate"]),
        ({"evaluate": {"corruptions": ["rain"]}}, ["fog", "saturate", "benchmark"]),
        ({"dataset": "svhn"}, ["cifar10", "cifar100", "digits"]),
        ({"model": "lenet"}, ["simple_cnn", "resnet20"]),
        ({"norms": ["spectral"]}, ["batch", "js_batch", "r_layer"]),
        ({"norms": [{"kind": "r_layer", "color": 1}]}, ["lambda_init"]),
        ({"sweep": {"train.foo": [1]}}, ["model", "train.lr"]),
    ],
)
def test_preview_lists_valid_values_for_unrelated_value(api, changes, expected_values):
    response = api.post("/api/v1/jobs/preview", json=MINIMAL_SPEC | changes)
    [problem] = response.json()["problems"]
    assert response.status_code == 422
    assert "nearest" not in problem
    assert all(repr(value) in problem["message"] for value in expected_values)


def test_load_spec_lists_presets_for_unrelated_name():
    with pytest.raises(InvalidInputError, match=r"the presets are .*demo.*rlayernorm-paper"):
        load_spec("missing.yaml")


def test_unknown_ignores_shared_namespace_and_truncates_long_list():
    error = create_unknown_name_error(
        "model", "torchvision/foo", [f"torchvision/vgg{i}" for i in range(100)]
    )
    assert "nearest" not in error.problems[0]
    assert "the 100 valid values include" in str(error)
    assert str(error).count("vgg") == 10
