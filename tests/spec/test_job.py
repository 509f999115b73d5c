import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.spec import parse_spec

MINIMAL_SPEC = {"dataset": "digits", "model": "simple_cnn", "norms": ["batch"]}


@pytest.mark.parametrize(
    ("changes", "field", "nearest"),
    [
        ({"evaluate": {"severities": [0]}}, "evaluate.severities.0", 1),
        ({"evaluate": {"severities": [3, 6]}}, "evaluate.severities.1", 5),
        ({"evaluate": {"corruptions": []}}, "evaluate.corruptions", "benchmark"),
        (
            {"evaluate": {"corruptions": ["fog", "gausian_noise"]}},
            "evaluate.corruptions",
            "gaussian_noise",
        ),
        ({"evaluate": {"adapt": ["tnet"]}}, "evaluate.adapt.0", "tent"),
        ({"seed": 3}, "seed", "seeds"),
        ({"seeds": 0}, "seeds", 1),
        ({"seeds": 10**9}, "seeds", 1000),
        ({"train": {"epoch": 3}}, "train.epoch", "epochs"),
        ({"train": {"epochs": 0}}, "train.epochs", 1),
        ({"train": {"optimizer": "adm"}}, "train.optimizer", "adam"),
        ({"model": "resnet21"}, "model", "resnet20"),
        ({"norms": ["batch", "jsbatch"]}, "norms.1", "js_batch"),
        ({"norms": [{"kind": "rlayer"}]}, "norms.0.kind", "r_layer"),
        ({"norms": [{"kind": "r_layer", "lamda_init": 1}]}, "norms.0.lamda_init", "lambda_init"),
        ({"sweep": {"train.batchsize": [1]}}, "sweep", "train.batch_size"),
    ],
)
def test_parse_spec_names_field_and_nearest_value(changes, field, nearest):
    with pytest.raises(InvalidInputError) as raised:
        parse_spec(MINIMAL_SPEC | changes)
    [problem] = raised.value.problems
    assert (problem["field"], problem["nearest"]) == (field, nearest)
    assert str(raised.value).startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"seeds": [1, 1]}, "seeds"),
        ({"seeds": True}, "seeds"),
        ({"norms": []}, "norms"),
        ({"norms": None}, "norms"),
        ({"model": None}, "model"),
        ({"model": "timm/../../etc"}, "model"),
        ({"train": {"lr": float("nan")}}, "train.lr"),
        ({"train": {"images": [5, 5]}}, "train.images"),
        ({"checkpoints": ["mine"]}, "model"),
        ({"name": "a\0b"}, "name"),
    ],
)
def test_parse_spec_rejects_invalid_values(changes, field):
    with pytest.raises(InvalidInputError) as raised:
        parse_spec(MINIMAL_SPEC | changes)
    assert [problem["field"] for problem in raised.value.problems] == [field]


def test_parse_spec_fills_defaults_idempotently():
    spec = parse_spec(MINIMAL_SPEC | {"model": "resnet20", "norms": ["r_layer"]})
    assert spec.seeds == [0, 1, 2, 3, 4]
    assert (spec.train.optimizer, spec.train.lr, spec.train.augment) == ("adamw", None, [])
    assert spec.tune is True
    assert parse_spec(MINIMAL_SPEC | {"model": "resnet20", "tune": False}).train.lr == 0.003
    assert spec.norms[0].options["lambda_init"] == 0.01
    assert parse_spec(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize("count", [3, 3.0, "3"])
def test_parse_spec_accepts_seed_count_of_any_type(count):
    assert parse_spec(MINIMAL_SPEC | {"seeds": count}).seeds == [0, 1, 2]
