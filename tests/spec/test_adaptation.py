"""Adaptations, streams and their sweeps in a spec."""

import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides
from jsnorm.spec.plan import plan_job
from tests.support.runner import TINY_SPEC

STATISTICS = {"mean": (0, 0, 0), "std": (1, 1, 1), "batch_statistics": True}
CHECKPOINTS = {
    name: Checkpoint(name=name, model="simple_cnn", classes=10, digest=name, **STATISTICS)
    for name in "ab"
}
CHECKPOINT_SPEC = {"dataset": "digits", "checkpoints": "a", "seeds": 3}


def plan_changes(changes, base=TINY_SPEC):
    spec = parse_spec(apply_overrides(base, changes))
    return plan_job(spec, get_dataset_info(spec.dataset), CHECKPOINTS)


def test_equal_adaptations_have_one_label_that_survives_storage():
    adapt = [
        *("batch_stats", {"kind": "batch_stats", "prior": 0}),
        *({"kind": "batch_stats", "prior": "16"}, "batch_stats(prior=16.0)"),
        {"lr": 2.5e-5, "optimizer": "sgd", "kind": "tent", "steps": None},
        {"kind": "plugin/mine", "mode": "fast", "count": 1, "scale": 1.0, "big": 1e20, "on": True},
    ]
    spec = plan_changes({"evaluate.adapt": adapt}).spec
    assert spec.evaluate.adapt == [
        "batch_stats",
        "batch_stats(prior=16)",
        "tent(optimizer=sgd, lr=2.5e-05)",
        "plugin/mine(big=1e20, count=1, mode=fast, on=true, scale=1.0)",
    ]
    stored = spec.model_dump(mode="json")
    assert stored["evaluate"]["adapt"][-1] == adapt[-1]
    assert parse_spec(stored).evaluate == spec.evaluate


def test_each_method_appears_only_at_the_points_that_affect_it():
    sweep = {"evaluate.adapt_batch_size": [1, 8], "evaluate.tent_lr": [0.1, 0.2]}
    adapt = ["none", "batch_stats", "tent"]
    job = plan_changes({"norms": ["batch", "group"], "evaluate.adapt": adapt, "sweep": sweep})
    assert sorted(job.method_labels) == sorted(
        ["batch", "group"]
        + [f"batch(adapt_batch_size={size})+batch_stats" for size in (1, 8)]
        + [
            f"{norm}(adapt_batch_size={size}, tent_lr={lr})+tent"
            for norm in ("batch", "group")
            for size in (1, 8)
            for lr in (0.1, 0.2)
        ]
    )
    for variant in job.variants:
        for key, value in variant.sweep.items():
            assert getattr(variant.plan.evaluate, key.removeprefix("evaluate.")) == value


def test_sweep_over_options_and_streams():
    sweep = {
        "evaluate.adapt.prior": [0, 4],
        "evaluate.stream.order": ["shuffled", "dirichlet"],
        "evaluate.stream.concentration": [0.1, 1],
        "evaluate.stream.reset": ["cell", "never"],
    }
    job = plan_changes({"evaluate.adapt": "batch_stats", "sweep": sweep})
    points = "shuffled", "dirichlet, concentration=0.1", "dirichlet, concentration=1"
    assert job.method_labels == [
        f"batch(order={point})+batch_stats{options}"
        for point in points
        for options in ("", "(prior=4)")
    ]


def test_plugin_model_is_scored_without_adaptation_at_each_point():
    job = plan_changes({"model": "plugin/mine", "sweep": {"evaluate.adapt_batch_size": [1, 8]}})
    assert len(job.method_labels) == 2


def test_checkpoint_seeds_shuffle_the_stream():
    job = plan_changes({"evaluate.adapt": "tent"}, CHECKPOINT_SPEC)
    assert (job.seeds, job.variants[0].plan.evaluate.stream.order) == ([0, 1, 2], "shuffled")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "seeds: .* need an adapter"),
        ({"evaluate.adapt": "tent", "evaluate.stream": "by_class"}, "seeds: .* need an adapter"),
        ({"evaluate.adapt": "tent", "checkpoints": {"g": ["a", "b"]}}, "seeds: .* group"),
    ],
)
def test_checkpoint_seeds_that_vary_nothing_are_rejected(changes, message):
    with pytest.raises(InvalidInputError, match=message):
        plan_changes(changes, CHECKPOINT_SPEC)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate.adapt": "tnet"}, r"adapt\.0: .*nearest valid value is 'tent'"),
        ({"evaluate.adapt": {"kind": "tnet"}}, r"adapt\.0\.kind: .*'tent'"),
        ({"evaluate.adapt": {"prior": 1}}, r"adapt\.0\.kind: name the adapter"),
        ({"evaluate.adapt": {"kind": ["tent"]}}, r"adapt\.0\.kind: unknown"),
        ({"evaluate.adapt": {"kind": "tent", "prior": 1}}, r"adapt\.0\.prior: tent has no such"),
        ({"evaluate.adapt": {"kind": "none", "lr": 1}}, "none has no such option"),
        ({"evaluate.adapt": {"kind": "batch_stats", "prior": -1}}, r"adapt\.0\.prior: .* 0"),
        ({"evaluate.adapt": {"kind": "tent", "steps": True}}, r"steps: expected a number"),
        ({"evaluate.adapt": {"kind": "plugin/x", "path": "/etc"}}, r"adapt\.0\.path"),
        ({"evaluate.adapt": "plugin/a b"}, "unknown adaptation"),
        ({"evaluate.adapt": "tent(steps"}, "expected a name"),
        ({"evaluate.adapt": [3]}, "expected a name"),
        ({"evaluate.stream": "by-class"}, r"stream\.order: .*'by_class'"),
        ({"evaluate.stream": {"ordr": "dataset"}}, r"stream\.ordr: .*'order'"),
        ({"evaluate.stream.chunks": 3}, "apply to the order dirichlet"),
        ({"sweep": {"evaluate.adapt.prior": [1]}}, "cannot be swept"),
        (
            {"evaluate.adapt": "tent", "sweep": {"evaluate.adapt.steps": [1, 0]}},
            r"sweep\.evaluate\.adapt\.steps: ",
        ),
        (
            {"dataset": "toy-scenes", "model": "unet", "evaluate.stream": "dirichlet"},
            r"evaluate\.stream\.order: dirichlet needs one class",
        ),
    ],
)
def test_invalid_adaptation_names_its_field(changes, message):
    with pytest.raises(InvalidInputError, match=message):
        plan_changes(changes)


@pytest.mark.parametrize(
    "reset", [{"evaluate.stream.reset": "never"}, {"sweep": {"evaluate.stream.reset": ["never"]}}]
)
@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("evaluate.severities", [5, 3, 1], r"cannot follow \[5, 3, 1\]"),
        ("evaluate.severities", [1, 2, 1], r"cannot follow \[1, 2, 1\]"),
        ("evaluate.corruptions", ["fog", "snow", "fog"], "fog is listed 2 times"),
    ],
)
def test_continual_stream_rejects_sequence_that_it_would_change(reset, key, values, message):
    changes = {"evaluate.adapt": "tent", key: values}
    assert plan_changes(changes).method_labels == ["batch+tent"]
    with pytest.raises(InvalidInputError, match=message) as error:
        plan_changes(changes | reset)
    assert error.value.problems[0]["field"] == key
