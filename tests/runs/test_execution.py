import shutil
from importlib.metadata import version

import pytest

import jsnorm
from jsnorm.core.errors import DataMissingError, InvalidInputError
from jsnorm.evaluation.episodes import EpisodeCell
from jsnorm.models.simple_cnn import SimpleCNN
from jsnorm.runs import identity, scoring
from jsnorm.runs.warm_up import warm_up
from tests.support.runner import build_tiny_plan

POINTNET = {"dataset": "solids", "model": "pointnet", "evaluate.corruptions": "clean"}


def get_computed_count(outcome):
    return outcome.record.details["cells_computed"]


def test_execute_run_reuses_identical_run_and_copies_weights(run):
    phases = []
    first, second = (
        run(build_tiny_plan()),
        run(build_tiny_plan(), lambda _, phase: phases.append(phase)),
    )
    assert (second.reused_from, get_computed_count(second), phases) == (1, 0, [])
    assert (second.cells, second.record.curves) == (first.cells, first.record.curves)
    weights = run.read_weights(first)
    shutil.rmtree(run.directory / "runs/1")
    assert run.read_weights(second) == weights


def test_execute_run_computes_only_missing_cells(run):
    overrides = {"evaluate.severities": [3, 4], "evaluate.adapt": ["none", "batch_stats"]}
    run(build_tiny_plan())
    extended, fresh = (
        run(build_tiny_plan(overrides)),
        run(build_tiny_plan(overrides | {"reuse": False})),
    )
    assert (extended.reused_from, get_computed_count(extended)) == (1, 4)
    assert (fresh.reused_from, get_computed_count(fresh)) == (None, 6)
    assert extended.cells == fresh.cells
    assert extended.record.details["adapt_batch_size"] == 24


def test_execute_run_retrains_if_weights_are_missing(run):
    first = run(build_tiny_plan())
    shutil.rmtree(run.directory / "runs/1")
    second = run(build_tiny_plan())
    assert second.reused_from is None
    assert second.cells == first.cells


@pytest.mark.parametrize(
    "change",
    [
        {"seeds": [1]},
        {"norms": {"kind": "batch", "momentum": 0.5}},
        {"norms": {"kind": "batch", "penalty": "ridge"}},
        {"train.images": [1, 33]},
        {"train.corruptions": ["contrast"]},
        {"train.lr": 0.002},
    ],
    ids=str,
)
def test_execute_run_reuses_nothing_of_other_training(change, run):
    run(build_tiny_plan())
    other = run(build_tiny_plan(change))
    assert (other.reused_from, get_computed_count(other)) == (None, 2)


@pytest.mark.parametrize(
    ("change", "cell_count"),
    [
        ({"evaluate.images": [1, 25]}, 6),
        ({"data.seed": 1}, 3),
        ({"evaluate.adapt_batch_size": 8}, 4),
        ({"evaluate.tent_lr": 0.01}, 2),
    ],
    ids=str,
)
def test_execute_run_reuses_weights_and_unaffected_cells(change, cell_count, run):
    overrides = {"evaluate.adapt": ["none", "batch_stats", "tent"]}
    run(build_tiny_plan(overrides))
    other = run(build_tiny_plan(overrides | change))
    assert (other.reused_from, get_computed_count(other)) == (1, cell_count)


def test_numerics_version_ends_reuse_of_affected_plans_only(run, monkeypatch):
    affected, unaffected = build_tiny_plan({"norms": "group"}), build_tiny_plan()
    run(affected), run(unaffected)
    monkeypatch.setitem(identity.NUMERICS_CHANGES, 99, lambda plan: plan["norm"]["kind"] == "group")
    outcome = run(affected)
    assert (outcome.reused_from, get_computed_count(outcome)) == (None, 2)
    assert outcome.record.provenance["numerics"] == "99"
    assert run(unaffected).reused_from == 2


def test_execute_run_rejects_missing_data_before_training(run):
    phases = []
    with pytest.raises(DataMissingError, match="jsnorm data"):
        run(
            build_tiny_plan({"evaluate.corruptions": ["frost"]}),
            lambda _, phase: phases.append(phase),
        )
    assert not any(phase.startswith("Epoch") for phase in phases)


def test_execute_run_reports_increasing_progress(run):
    reports = []
    run(build_tiny_plan(), lambda *report: reports.append(report))
    fractions, phases = zip(*reports, strict=True)
    assert list(fractions) == sorted(fractions)
    assert fractions[0] == 0 < 0.8 < fractions[-1] <= 1
    assert {"Epoch 2 of 2", "Evaluating clean", "Evaluating gaussian_noise 3"} <= set(phases)


def test_execute_run_records_unswapped_layers(run):
    changes = {"model": "torchvision/resnet18", "norms": "r_layer", "train.epochs": 1}
    record = run(
        build_tiny_plan(changes | {"train.images": [0, 4], "evaluate.images": [0, 2]})
    ).record
    assert (len(record.swapped), len(record.kept)) == (15, 5)
    assert all(name.startswith("layer4.") for name in record.kept)
    assert record.versions.keys() >= {"torch", "jsnorm"}
    assert record.provenance["library:torchvision"] == version("torchvision")


def test_warm_up_changes_no_result(run, device):
    before = run(build_tiny_plan({"reuse": False}))
    warm_up(str(device))
    assert run(build_tiny_plan({"reuse": False})).cells == before.cells


def test_execute_run_recomputes_partly_cached_episode_entirely(run, monkeypatch):
    plan = build_tiny_plan({"evaluate.adapt": "tent", "evaluate.tent_lr": 0.05})
    separate = run(plan).cells
    episode = EpisodeCell("clean", 0, "tent"), EpisodeCell("gaussian_noise", 3, "tent")
    monkeypatch.setattr(scoring, "list_episodes", lambda *_: [episode])
    continual = run(plan)
    assert get_computed_count(continual) == 2
    assert continual.cells[0] == separate[0]
    assert continual.cells[1].metrics["nll"] != separate[1].metrics["nll"]
    assert get_computed_count(run(plan)) == 0


def test_execute_run_records_fallback_in_affected_run_only(run, monkeypatch):
    forward = SimpleCNN.forward
    with monkeypatch.context() as patch:
        patch.setattr(SimpleCNN, "forward", lambda self, x: forward(self, x if x.sum() else -x))
        details = run(build_tiny_plan()).record.details
    assert "TraceError" in details["disabled_fast_paths"]["folded_inference"]
    assert "disabled_fast_paths" not in run(build_tiny_plan(seed=1)).record.details


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (POINTNET | {"evaluate.adapt_batch_size": 1}, "no meaning at batch size 1"),
        ({"evaluate.adapt": "plugin/needs_layer_norm"}, "the model has no LayerNorm"),
    ],
)
def test_unusable_adapter_is_rejected_before_training(run, changes, message):
    @jsnorm.register_adapter("needs_layer_norm")
    def create_adapter(model):
        raise InvalidInputError("the model has no LayerNorm")

    phases = []
    with pytest.raises(InvalidInputError, match=message):
        run(build_tiny_plan({"evaluate.adapt": "tent"} | changes), lambda _, p: phases.append(p))
    assert phases == []


def test_adapter_check_does_not_change_the_trained_weights(run):
    changes = {"reuse": False, "train.dropout": 0.3}
    expected = run(build_tiny_plan(changes))
    actual = run(build_tiny_plan(changes | {"evaluate.adapt": ["batch_stats", "tent"]}))
    assert run.read_weights(actual) == run.read_weights(expected)
