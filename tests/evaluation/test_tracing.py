"""Tracing through control flow, and that other branches never give the traced result."""

import pytest
import torch
from torch import nn

from jsnorm.evaluation.folding import fold_model
from jsnorm.evaluation.predictor import Predictor
from jsnorm.evaluation.tracing import trace_for_inference
from jsnorm.kernels.self_check import collect_fallbacks
from jsnorm.models.classifier import Classifier
from jsnorm.tasks.image_classification.task import ImageClassification


class BranchingNetwork(nn.Module):
    def __init__(self, get_factor):
        super().__init__()
        self.conv, self.get_factor = nn.Conv2d(3, 10, 3), get_factor
        self.offset = nn.Parameter(torch.ones(()))

    def forward(self, x):
        y = self.conv(x) + self.offset
        assert y.ndim == 4
        return y.mean((2, 3)) * self.get_factor(y)


@pytest.fixture(autouse=True)
def _disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "get_factor",
    [
        lambda y: 2 if y.shape[-1] > 4 else 3,
        lambda y: int(y.size(2) / 4) + 1,
        lambda y: float(y.size(2) // 4 / 8),
        lambda y: sum(row.mean() for row in y[0, 0, :5]),
    ],
    ids=["bool", "int", "float", "iteration"],
)
def test_traced_model_accepts_only_shapes_that_take_its_branch(get_factor):
    network = BranchingNetwork(get_factor)
    traced = trace_for_inference(network, torch.zeros(2, 3, 8, 8))
    x = torch.randn(5, 3, 9, 9)
    assert torch.equal(traced(x), network(x))
    with pytest.raises(ValueError, match="traced with the value"):
        traced(x[..., :4, :4])


def test_len_does_not_fix_batch_size():
    network = BranchingNetwork(lambda y: len(y) + len(y.shape) + len([*y.shape[:-1]]))
    traced = trace_for_inference(nn.Sequential(network), torch.zeros(2, 3, 8, 8))
    x = torch.randn(5, 3, 8, 8)
    assert torch.equal(traced(x), network(x))
    assert "len" not in globals()


def test_folding_rejects_graph_for_one_batch_size():
    network = BranchingNetwork(lambda y: sum(sample.mean() for sample in y))
    with pytest.raises(ValueError, match="traced with the value 1, but now has 2"):
        fold_model(network, torch.zeros(2, 3, 8, 8), torch.float32)
    assert "len" not in globals()


class BufferNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.is_enabled = nn.Buffer(torch.randn(1, 4)), nn.Buffer(torch.tensor(True))

    def forward(self, x):
        y = torch.cat([self.token.expand(x.shape[0], -1), x], 1)
        if self.is_enabled:
            y[:, :2] += x[:, 2:]
        return y


def test_tracing_follows_buffers_and_item_assignment():
    network, x = BufferNetwork(), torch.randn(5, 4)
    traced = trace_for_inference(network, x[:1])
    assert torch.equal(traced(x), network(x))
    network.is_enabled.fill_(False)
    with pytest.raises(ValueError, match="traced with the value True"):
        traced(x)


@pytest.mark.parametrize(
    ("get_factor", "is_folded"),
    [
        (lambda y: -1 if y.shape[1] == 10 else 1, True),
        (lambda y: -1 if y.shape[0] > 2 else 1, False),
        (lambda y: -1 if y.std((2, 3)).sum().item() > 1e-3 else 1, False),
    ],
    ids=["channels", "batch size", "values"],
)
def test_predictor_matches_branching_model(get_factor, is_folded):
    network, images = BranchingNetwork(get_factor), torch.randint(256, (32, 32, 32, 3)).byte()
    task = ImageClassification((32, 32, 3), 10)
    predictor = Predictor(Classifier(network, (32, 32)).eval(), task, 16)
    with collect_fallbacks() as fallbacks:
        logits = predictor.predict_logits(images.numpy())
    assert ("folded_inference" not in fallbacks) == is_folded
    torch.testing.assert_close(logits, network(images.permute(0, 3, 1, 2) / 255))
