import pytest
import torch
from torch import nn

from jsnorm.core.registries.norms import list_norms
from jsnorm.layers.inspection import get_norm_info
from jsnorm.models.base import TaskModel


@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
def test_task_model_replaces_norms_of_signal_network(kind):
    network = nn.Sequential(nn.Conv1d(2, 16, 3), nn.BatchNorm1d(16), nn.Flatten(), nn.Linear(96, 1))
    model = TaskModel(network, (2, 8))
    model.swap_norms(kind, {})
    info = get_norm_info(network[1])
    assert kind in (info.kind, info.equivalent_kind)
    model.move_to_device(torch.device("cpu"), torch.channels_last)
    assert model.memory_format == torch.contiguous_format
    assert model(torch.randn(3, 2, 8)).shape == (3, 1)
    assert all(key.startswith("network.") for key in model.state_dict())
