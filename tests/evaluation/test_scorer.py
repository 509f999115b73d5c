import numpy as np
import pytest
import torch
from torch import nn

from jsnorm.core.progress import ignore_progress
from jsnorm.data.suite import Suite
from jsnorm.evaluation import scorer, streams
from jsnorm.evaluation.episodes import EpisodeCell
from jsnorm.models.classifier import Classifier
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.classification import ClassificationEvaluator
from jsnorm.tasks.image_classification.task import ImageClassification


def score_episode(*cells):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(256, 10)
    )
    spec = EvaluateSpec(images=(0, 50), adapt_batch_size=10, tent_lr=0.05)
    task = ImageClassification((32, 32, 3), 10)
    instance = scorer.Scorer(Classifier(network, (32, 32)), task, Suite("digits"), spec)
    return list(instance.score_episodes([cells], ignore_progress))


@pytest.mark.parametrize("adapt", ["none", "tent"])
def test_scorer_streams_bounded_chunks(adapt, monkeypatch):
    [expected] = score_episode(EpisodeCell("clean", 0, adapt))
    update, sizes = ClassificationEvaluator.update, []

    def record_update(self, logits, targets):
        sizes.append(len(logits))
        update(self, logits, targets)

    monkeypatch.setattr(ClassificationEvaluator, "update", record_update)
    monkeypatch.setattr(scorer, "MAX_CHUNK_ELEMENTS", 200)
    [actual] = score_episode(EpisodeCell("clean", 0, adapt))
    assert sizes == [20, 20, 10]
    assert actual.correct == expected.correct
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-5)


def test_scorer_returns_correctness_in_dataset_order(monkeypatch):
    [expected] = score_episode(EpisodeCell("clean", 0, "batch_stats"))
    # Permuting entire batches changes the order, but no batch's statistics.
    order = np.roll(np.arange(50), 10)
    monkeypatch.setattr(ImageClassification, "compute_stream_order", lambda *_: order)
    [actual] = score_episode(EpisodeCell("clean", 0, "batch_stats"))
    assert 0 < expected.metrics["accuracy"] < 1
    assert actual.correct == expected.correct


def test_split_into_batches_merges_single_trailing_sample():
    assert [len(batch) for batch in streams.split_into_batches(np.arange(100), 33)] == [33, 33, 34]
