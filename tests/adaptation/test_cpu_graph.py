"""The CPU graph of an adapter equals the model, or is not used."""

import pytest
import torch
from torch import nn

from jsnorm.adaptation.base import SourceModel, create_adapter
from jsnorm.adaptation.cpu_graph import has_winograd_layers
from jsnorm.kernels.self_check import collect_fallbacks
from jsnorm.models.classifier import Classifier
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.image_classification.task import ImageClassification
from tests.adaptation.plain_loops import run_plain_loop

pytestmark = pytest.mark.slow


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.conv, self.bn = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.fc = nn.Linear(16 * 32 * 32, 10)

    def extract_features(self, x):
        return self.stem(x)

    def forward(self, x):
        x = self.extract_features(x)
        x = (self.bn(self.conv(x)) + x).relu()
        return self.fc(x.view(x.size(0), -1))


class FrozenStemNetwork(ResidualNetwork):
    def extract_features(self, x):
        with torch.no_grad():  # Tracing misses this.
            return self.stem(x)


class DownsamplingNetwork(ResidualNetwork):
    """Has two segments, and values with several users inside and outside them."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1, groups=2), nn.BatchNorm2d(16))
        self.shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, 2), nn.BatchNorm2d(16), nn.ReLU())
        self.unused = nn.Conv2d(16, 4, 1)

    def extract_features(self, x):
        x = self.stem(x)
        self.unused(x)
        shortcut = self.shortcut(x)
        y = (self.branch(x) + shortcut).relu()
        return nn.functional.interpolate(y * shortcut, scale_factor=2) + x


class BranchingNetwork(ResidualNetwork):
    def extract_features(self, x):
        return self.stem(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("network_type", "method", "fallback"),
    [
        (ResidualNetwork, {"kind": "batch_stats"}, ""),
        (ResidualNetwork, {"kind": "batch_stats", "prior": 64}, ""),
        (ResidualNetwork, {"kind": "tent", "optimizer": "sgd", "lr": 0.5}, ""),
        (DownsamplingNetwork, {"kind": "batch_stats"}, ""),
        (DownsamplingNetwork, {"kind": "tent", "optimizer": "sgd", "lr": 0.5}, ""),
        (FrozenStemNetwork, {"kind": "tent", "optimizer": "sgd", "lr": 0.5}, "gradients"),
        (BranchingNetwork, {"kind": "batch_stats"}, "TraceError"),
    ],
)
def test_each_episode_equals_the_plain_loop(network_type, method, fallback):
    torch.manual_seed(0)
    model, spec = Classifier(network_type(), (32, 32)).eval(), EvaluateSpec(adapt=method)
    if not has_winograd_layers(model):
        pytest.skip("needs an x86 CPU with AVX2")
    batches = torch.rand(2 * 64 + 3, 3, 32, 32).split(64)  # The last batch has another shape.
    with collect_fallbacks() as fallbacks:
        source = SourceModel(model, ImageClassification((32, 32, 3), 10))
        adapter = create_adapter(spec.adapt[0], source, spec)
    assert fallback in fallbacks["adaptation_graph"] if fallback else not fallbacks
    expected = run_plain_loop(model, batches, **method)
    for _ in range(2):
        adapter.reset_state()
        memory_format = torch.contiguous_format if fallback else torch.channels_last
        actual = [adapter.predict_and_update(x.to(memory_format=memory_format)) for x in batches]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
