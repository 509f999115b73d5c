import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from jsnorm.spec import parse_spec
from jsnorm.spec.plan import plan_job


def build_plan(**changes):
    spec = parse_spec({"dataset": "cifar10", "model": "simple_cnn", "norms": ["batch"]} | changes)
    return plan_job(spec, get_dataset_info("cifar10"), {})


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({"norms": ["batch", {"kind": "r_layer", "lambda_init": 0.3}]}, ["batch", "r_layer"]),
        (
            {"norms": ["r_layer", {"kind": "r_layer", "lambda_init": 0}]},
            ["r_layer(lambda_init=0.01)", "r_layer(lambda_init=0)"],
        ),
        (
            {"norms": ["batch", {"kind": "batch", "penalty": "ridge"}]},
            ["batch", "batch(penalty=ridge)"],
        ),
        (
            {"sweep": {"train.batch_size": [32, "128"]}},
            ["batch(batch_size=32)", "batch(batch_size=128)"],
        ),
        ({"sweep": {"train.batch_size": [32]}}, ["batch"]),
        (
            {"norms": ["batch", "instance"], "evaluate": {"adapt": ["none", "batch_stats"]}},
            ["batch", "batch+batch_stats", "instance"],
        ),
    ],
)
def test_method_labels_show_only_varying_settings(changes, labels):
    assert build_plan(**changes).method_labels == labels


def test_plan_job_resolves_defaults_for_each_sweep_point():
    variants = build_plan(sweep={"train.optimizer": ["sgd", "adam"]}).variants
    assert [variant.plan.train.lr for variant in variants] == [0.1, 0.001]
    variants = build_plan(sweep={"train.epochs": [1, 2]}).variants
    assert [variant.plan.train.images for variant in variants] == [(0, 50_000)] * 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": "resnet20", "train": {"lr": 0.1}}, [("sgd", 0.1)]),
        ({"model": "resnet20", "train": {"lr": 0.001}}, [("adamw", 0.001)]),
        ({"model": "resnet20", "train": {"lr": 0.1, "optimizer": "adam"}}, [("adam", 0.1)]),
        (
            {"sweep": {"train.lr": [0.01, "0.1"]}},
            [("sgd", 0.01), ("sgd", 0.1)],
        ),
        ({"model": "timm/resnet18", "pretrained": True}, [("adamw", 0.0001)]),
        (
            {"train": {"optimizer": "adam"}, "sweep": {"model": ["simple_cnn", "wrn16_4"]}},
            [("adam", 0.001), ("adam", 0.003)],
        ),
    ],
)
def test_plan_job_resolves_optimizer_and_lr(changes, expected):
    variants = build_plan(**changes).variants
    assert [(v.plan.train.optimizer, v.plan.train.lr) for v in variants] == expected


ON_TEST_IMAGES = {"split": "test", "images": [0, 1000], "corruptions": ["fog"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"train": ON_TEST_IMAGES, "evaluate": {"images": [500, 1500], "corruptions": ["snow"]}},
            "train.images: test images 500 to 999 are also in evaluate.images",
        ),
        (
            {
                "train": ON_TEST_IMAGES,
                "evaluate": {"images": [1000, 1500]},
                "sweep": {"train.images": [[0, 1000], [0, 1001]]},
            },
            "sweep.train.images: test images 1000 to 1000",
        ),
        ({"evaluate": {"images": [0, 10_001]}}, "nearest valid value is 10000"),
        ({"sweep": {"train.epochs": [1, 0]}}, "sweep.train.epochs: .* nearest valid value is 1"),
        ({"norms": ["batch", "batch"]}, "norms: the method batch is listed twice"),
        ({"seeds": 1000, "sweep": {"train.epochs": list(range(1, 12))}}, "11,000 runs"),
        (
            {
                "sweep": {
                    f"train.{key}": [0.1] * 100 for key in ("lr", "dropout", "warmup", "momentum")
                }
            },
            "100,000,000 configurations",
        ),
    ],
)
def test_plan_job_rejects_invalid_spec(changes, message):
    with pytest.raises(InvalidInputError, match=message):
        build_plan(**changes)


def test_plan_job_accepts_adjacent_ranges():
    assert build_plan(train=ON_TEST_IMAGES, evaluate={"images": [1000, 1500]}).run_count == 5


def test_plan_job_expands_corruption_groups_without_duplicates():
    assert len(build_plan().spec.evaluate.cells) == 76
    spec = build_plan(evaluate={"corruptions": ["shot_noise", "noise"]}).spec
    assert spec.evaluate.corruptions == ["shot_noise", "gaussian_noise", "impulse_noise"]
