from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from jsnorm.spec.train import TrainSpec
from jsnorm.training.optimizer import Optimizer, compute_learning_rates


@pytest.mark.parametrize(
    ("kind", "reference", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("sgd", torch.optim.SGD, {}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
    ],
)
def test_optimizer_matches_torch_and_decays_only_weights(kind, reference, options, device):
    torch.manual_seed(0)
    expected_model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1)
    )
    expected_model.to(device)
    actual_model = deepcopy(expected_model).to(memory_format=torch.channels_last)
    groups = [
        {"params": [p for p in expected_model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in expected_model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    oracle = reference(groups, lr=0.01, **options)
    optimizer = Optimizer(actual_model.parameters(), kind, 0.1, **options)
    for _ in range(4):
        for actual, expected in zip(
            actual_model.parameters(), expected_model.parameters(), strict=True
        ):
            expected.grad = torch.randn_like(expected)
            actual.grad = torch.empty_like(actual).copy_(expected.grad)
        oracle.step()
        optimizer.step(0.01)
    torch.testing.assert_close(actual_model.state_dict(), expected_model.state_dict())


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("step", [0.5, 1, 1, 1, 0.1, 0.01]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_compute_learning_rates_applies_schedule_after_warmup(schedule, expected):
    learning_rates = compute_learning_rates(
        TrainSpec(lr=1, schedule=schedule, warmup=1 / 3), 128, 6
    )
    np.testing.assert_allclose(learning_rates, expected, rtol=1e-5)


@pytest.mark.parametrize("warmup", [0, 1])
def test_compute_learning_rates_scales_with_batch_size(warmup):
    spec = TrainSpec(lr=0.1, lr_batch_size=128, warmup=warmup)
    np.testing.assert_allclose(compute_learning_rates(spec, 512, 1), [0.4])
