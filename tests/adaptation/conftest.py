import pytest
import torch
from torch import nn

import jsnorm


@pytest.fixture(scope="session")
def trained_network():
    """A small BatchNorm network, with enough confidence on digits for ETA and SAR to learn."""
    suite = jsnorm.Suite("digits")
    inputs = torch.tensor(suite.images("train", "clean", 0, 0, 200)).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(suite.labels("train", 0, 200))
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2)
    head = nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 10)
    network = nn.Sequential(*layers, *head)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    return network.eval()
