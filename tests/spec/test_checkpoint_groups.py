import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import read_document
from jsnorm.spec.plan import plan_job


def create_checkpoint(name, **changes):
    fields = {"model": "simple_cnn", "classes": 10, "batch_statistics": True, "digest": name}
    return Checkpoint(name=name, mean=(0, 0, 0), std=(1, 1, 1), **fields | changes)


CHECKPOINTS = {name: create_checkpoint(name) for name in ["a", "b", "c", "d", "007", "1.10"]} | {
    "copy": create_checkpoint("copy", digest="a"),
    "deep": create_checkpoint("deep", model="resnet20"),
    "g2": create_checkpoint("g2", norm="group", norm_options={"groups": 2}),
    "g4": create_checkpoint("g4", norm="group", norm_options={"groups": 4}),
}


def plan_yaml(text):
    spec = parse_spec(read_document(f"dataset: digits\n{text}"))
    return plan_job(spec, get_dataset_info("digits"), CHECKPOINTS)


def test_unstated_seeds_follow_the_weights_and_not_the_order():
    job = plan_yaml("checkpoints: {x: [a, b], y: [c, d], z: [b, a]}")
    x, y, z = (variant.plan.group for variant in job.variants)
    assert x == z
    assert x.keys().isdisjoint(y)
    assert (job.run_count, job.method_labels) == (6, ["x", "y", "z"])


def test_stated_seeds_and_names_are_read_as_typed():
    job = plan_yaml("checkpoints: {1.0: {3: 007, 5: 1.10}, no: a}")
    assert {seed: c.name for seed, c in job.variants[0].plan.group.items()} == {3: "007", 5: "1.10"}
    assert (job.method_labels, job.variants[1].plan.group) == (["1.0", "no"], None)
    assert parse_spec(job.spec.model_dump(mode="json")) == job.spec


def test_label_replaces_kind_and_options_but_not_the_sweep_point():
    job = plan_yaml(
        "model: simple_cnn\nsweep: {train.batch_size: [8, 16]}\n"
        "norms: [{kind: r_layer, lambda_init: 0.5, label: 1.10}, r_layer]"
    )
    assert job.method_labels[:2] == [
        "1.10(batch_size=8)",
        "r_layer(lambda_init=0.01, batch_size=8)",
    ]
    assert "1.10" not in job.variants[0].plan.model_dump_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("checkpoints: {x: [a, a]}", "a is listed twice"),
        ("checkpoints: {x: [a, copy]}", "copy equals a"),
        ("checkpoints: {x: [a, deep]}", "deep has model resnet20 and a has simple_cnn"),
        ("checkpoints: {x: [g2, g4]}", "g4 has norm_options .*4.* and g2 has .*2"),
        ("checkpoints: {x: {1: a, 01: b}}", "a seed is listed twice"),
        ("checkpoints: {x: {-1: a}}", "greater than or equal to 0"),
        ("checkpoints: {x: []}", "at least 1"),
        ("checkpoints: {x: [a, e]}", "no checkpoint is named 'e'"),
        ("checkpoints: {x: [a, b]}\nseeds: 2", "seeds"),
        ("checkpoints: {x: a, x+tent: b}\nevaluate: {adapt: [none, tent]}", "label 'x\\+tent'"),
        ("model: simple_cnn\nnorms: [batch, {kind: group, label: batch}]", "label 'batch'"),
        ("model: simple_cnn\nnorms: [batch, {kind: batch, label: x}]", "batch is listed twice"),
    ],
)
def test_invalid_group_or_label_is_rejected(text, message):
    with pytest.raises(InvalidInputError, match=message):
        plan_yaml(text)
