import numpy as np
import pytest
import torch

from jsnorm.spec.train import TrainSpec
from jsnorm.training import sampler
from jsnorm.training.sampler import BatchSampler

IMAGE_COUNT = 50


def create_marked_images(corruption, severity):
    """Return images whose three channels encode their row, corruption and severity."""
    images = np.empty((IMAGE_COUNT, 2, 2, 3), np.uint8)
    images[..., 0], images[..., 1:] = np.arange(IMAGE_COUNT)[:, None, None], (corruption, severity)
    return images


def sample_epoch(epoch=1, seed=0, corruption_count=1, severity_count=1, **spec):
    versions = [
        [create_marked_images(c, s) for s in range(severity_count)] for c in range(corruption_count)
    ]
    source = BatchSampler(
        versions, np.arange(IMAGE_COUNT), TrainSpec(**{"batch_size": 8} | spec), seed, 7
    )
    batches = list(source.iterate_epoch(epoch, torch.device("cpu")))
    assert len(batches) == source.steps_per_epoch
    assert all(torch.equal(b.samples[:, 0, 0, 0].long(), b.targets) for b in batches)
    return np.stack([batch.samples[:, 0, 0] for batch in batches])


def test_iterate_epoch_yields_full_batches_of_distinct_samples():
    rows = sample_epoch()[..., 0]
    assert rows.shape == (6, 8)
    assert len(np.unique(rows)) == 48


def test_iterate_epoch_depends_only_on_seed_and_epoch(monkeypatch):
    first = sample_epoch()
    assert not np.array_equal(first, sample_epoch(epoch=2))
    assert not np.array_equal(first, sample_epoch(seed=1))
    monkeypatch.setattr(sampler, "UPLOAD_BYTES", 200)
    assert np.array_equal(first, sample_epoch(augment=True))


def test_iterate_epoch_yields_one_batch_for_small_dataset():
    assert sorted(sample_epoch(batch_size=1024)[0, :, 0]) == list(range(IMAGE_COUNT))


def test_iterate_epoch_mixes_all_corruptions_and_severities():
    markers = sample_epoch(corruption_count=2, severity_count=3)
    assert len(np.unique(markers[..., 1:].reshape(-1, 2), axis=0)) == 6
    assert len(np.unique(markers[..., 0])) == 48


@pytest.mark.parametrize("batch_count", [3, 20])
def test_iterate_epoch_permutes_corruption_blocks(batch_count):
    orders = set()
    for epoch in 1, 2, 3:
        markers = sample_epoch(epoch, corruption_count=6, batches_per_corruption=batch_count)
        blocks = markers[..., 1].reshape(6, -1)
        assert (blocks == blocks[:, :1]).all()
        assert sorted(blocks[:, 0]) == list(range(6))
        assert all(len(set(batch)) == 8 for batch in markers[..., 0])
        orders.add(tuple(blocks[:, 0]))
    assert len(orders) == 3
