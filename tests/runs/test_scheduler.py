import pytest
import torch

from jsnorm.core.errors import DivergenceError
from jsnorm.models.simple_cnn import SimpleCNN
from jsnorm.runs import execution
from jsnorm.runs.group_size import GroupSizer
from jsnorm.runs.scheduler import GroupTooLargeError
from tests.support.runner import Runner, build_tiny_plan, execute_group

RANDOMIZED = {
    "reuse": False,
    "train.dropout": 0.3,
    "train.augment": ["crop", "flip", "mixup"],
    "train.batch_size": 8,
}


@pytest.fixture
def runner(tmp_path, device, monkeypatch):
    monkeypatch.setattr(execution, "STEPS_PER_TURN", 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return Runner(tmp_path, str(device))


def test_grouped_runs_equal_solo_runs_beside_a_diverging_one(runner):
    changes = [
        {"evaluate.adapt": ["none", "tent"]},
        {"norms": "js_batch", "train.epochs": 1},
        {"train.optimizer": "sgd", "train.lr": 1e6},
        {"norms": "instance", "train.epochs": 3},
    ]
    plans = [build_tiny_plan(RANDOMIZED | change, seed) for seed, change in enumerate(changes)]
    results = execute_group([(plan, runner.create_context()) for plan in plans], GroupSizer(4, 4))
    assert isinstance(results.pop(2), DivergenceError)
    for plan, actual in zip(plans[:2] + plans[3:], results, strict=True):
        expected = runner(plan)
        assert runner.read_weights(actual) == runner.read_weights(expected)
        assert (actual.cells, actual.record.curves) == (expected.cells, expected.record.curves)
        assert actual.record.details["max_group_size"] == 4
        assert "max_group_size" not in expected.record.details


def test_out_of_memory_requeues_one_run_and_shrinks_the_group(runner, monkeypatch):
    forward = SimpleCNN.forward

    def allocate_too_much(self, x):
        if isinstance(x, torch.Tensor) and self.training and len(x) == 16:
            torch.empty(2**60, dtype=torch.uint8, device=x.device)
        return forward(self, x)

    monkeypatch.setattr(execution.Trainer, "_prepare_model", lambda *_: None)
    monkeypatch.setattr(SimpleCNN, "forward", allocate_too_much)
    plans = [build_tiny_plan({"train.batch_size": size}) for size in (8, 16, 4)]
    sizer = GroupSizer(3, 3)
    results = execute_group([(plan, runner.create_context()) for plan in plans], sizer)
    assert isinstance(results[1], GroupTooLargeError)
    assert [len(results[0].cells), len(results[2].cells), sizer.size] == [2, 2, 2]


def simulate_sizes(sizer, capacity, costs=(1,) * 8):
    """Drive `sizer` with a device that `capacity` runs saturate, and return the sizes it tried."""
    sizes = []
    for _ in range(100):
        share = min(1, capacity / sizer.size)
        sizer.record_round({i: round(100 * share / costs[i]) for i in range(sizer.size)}, 0.1)
        sizes.append(sizer.size)
    return [size for size, previous in zip(sizes, [0, *sizes], strict=False) if size != previous]


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [(1, [1, 2, 1]), (2, [1, 2, 4, 2]), (3, [1, 2, 4, 8, 4]), (20, [1, 2, 4, 8])],
)
def test_group_grows_while_throughput_rises(capacity, expected):
    assert simulate_sizes(GroupSizer(1, 8), capacity) == expected
    assert simulate_sizes(GroupSizer(1, 8), capacity, [1, 5, 5, 5, 1, 2, 1, 1]) == expected


def test_group_stays_within_memory_and_a_fixed_size():
    sizer = GroupSizer(1, 8, lambda: sizer.size < 2)
    assert simulate_sizes(sizer, 20) == [1, 2]
    assert simulate_sizes(GroupSizer(3, 3), 1) == [3]
