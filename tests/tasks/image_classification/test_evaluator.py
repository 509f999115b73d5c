import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss

from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.tasks.base import compute_metrics
from jsnorm.tasks.classification import ClassificationEvaluator


def evaluate_logits(logits, labels, update_size=1000):
    evaluator = ClassificationEvaluator()
    for start in range(0, len(labels), update_size):
        evaluator.update(logits[start : start + update_size], labels[start : start + update_size])
    result = evaluator.compute()
    return compute_metrics(DEFAULT_TASK, result.statistics), result


@pytest.mark.parametrize("update_size", [1, 50, 203])
def test_evaluator_matches_metric_definitions(update_size):
    logits = 3 * torch.randn(203, 100, generator=torch.Generator().manual_seed(0))
    labels = np.where(np.arange(203) % 3, logits.argmax(1), np.arange(203) % 100).astype(np.uint8)
    p = logits.double().softmax(1).numpy()
    correct, confidence = p.argmax(1) == labels, p.max(1)
    masks = [(confidence > b / 15) & (confidence <= (b + 1) / 15) for b in range(15)]
    expected = {
        "accuracy": accuracy_score(labels, p.argmax(1)),
        "nll": log_loss(labels, p, labels=range(100)),
        "brier": np.square(p - np.eye(100)[labels]).sum(1).mean(),
        "ece": sum(
            m.mean() * abs(correct[m].mean() - confidence[m].mean()) for m in masks if m.any()
        ),
    }

    actual, result = evaluate_logits(logits, labels, update_size)
    assert actual["accuracy"] == expected["accuracy"]
    assert actual == pytest.approx(expected, rel=0, abs=1e-12)
    assert result.bins.counts == [mask.sum() for mask in masks]
    assert np.array_equal(result.correct, correct)


def test_evaluator_scores_probabilities_as_their_logits():
    logits = torch.randn(50, 10, generator=torch.Generator().manual_seed(0))
    labels = np.arange(50) % 10
    expected, _ = evaluate_logits(logits, labels)
    assert evaluate_logits(logits.softmax(1), labels, 7)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_evaluator_detects_probabilities_over_entire_cell(order):
    logits, labels = torch.tensor([[0.9, 0.1], [-2.0, 3.0]])[order], np.array([0, 0])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()
    assert evaluate_logits(logits, labels, 1)[0]["nll"] == pytest.approx(expected)


def test_evaluator_is_finite_for_confident_error():
    actual, _ = evaluate_logits(torch.tensor([[1e4, -1e4]]), np.array([1]))
    assert actual == {"accuracy": 0, "nll": 2e4, "brier": 2, "ece": 1}
