import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, jaccard_score

from jsnorm.core.errors import InvalidInputError
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import compute_metrics
from jsnorm.tasks.semantic_segmentation.task import SemanticSegmentation

TASK = SemanticSegmentation((24, 32, 3), 5)


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_evaluator_matches_scikit_learn(chunk_size):
    """Class 3 is predicted but absent, so it counts as 0. Class 4 is neither, so it is omitted."""
    rng = np.random.default_rng(0)
    masks = rng.choice(np.uint8([0, 1, 2, 255]), (6, 24, 32), p=[0.6, 0.2, 0.1, 0.1])
    logits = rng.normal(size=(6, 5, 24, 32)).astype(np.float32)
    logits[:, 4] = np.where(masks == 255, 9, -9)
    evaluator = TASK.create_evaluator()
    for start in range(0, 6, chunk_size):
        rows = slice(start, start + chunk_size)
        evaluator.update(torch.tensor(logits[rows]), masks[rows])
    pixels = masks[masks != 255], logits.argmax(1)[masks != 255]
    expected = {f"iou_{i}": iou for i, iou in enumerate(jaccard_score(*pixels, average=None))}
    expected["miou"] = jaccard_score(*pixels, average="macro")
    expected["pixel_accuracy"] = accuracy_score(*pixels)
    actual = compute_metrics("semantic_segmentation", evaluator.compute().statistics)
    assert actual == pytest.approx(expected, abs=1e-12)


def test_compute_loss_averages_labeled_pixels():
    logits = torch.randn(2, 5, 24, 32, generator=torch.Generator().manual_seed(0))
    masks = torch.full((2, 24, 32), 255, dtype=torch.uint8)
    assert TASK.compute_loss(logits, masks, TrainSpec()) == 0
    masks[0, 3] = 2
    expected = -logits.log_softmax(1)[0, 2, 3].mean()
    torch.testing.assert_close(TASK.compute_loss(logits, masks, TrainSpec()), expected)


def test_extract_logits_rejects_classifier_output():
    with pytest.raises(InvalidInputError, match=r"requires \(2, 5, height, width\)"):
        TASK.extract_logits(torch.zeros(2, 5), 2)


@pytest.mark.parametrize("names", [["flip"], ["crop"], ["scale"], ["crop", "flip", "scale"]])
def test_augment_batch_moves_mask_with_image(names):
    """Each pixel's label is its row or its column, and its color encodes that label."""
    coordinates = torch.tensor(np.indices((24, 32), np.uint8)).repeat(16, 1, 1)
    images = (coordinates * 6 + 30)[..., None].repeat(1, 1, 1, 3)
    random_values = torch.rand(32, 4, generator=torch.Generator().manual_seed(0))
    actual, masks = TASK.augment_batch(images, coordinates, random_values, TrainSpec(augment=names))
    is_padding = masks == 255
    assert not torch.equal(masks, coordinates)
    assert is_padding.any() == (names != ["flip"])
    assert (actual[is_padding] == 0).all()
    errors = ((actual[..., 0].float() - 30) / 6 - masks)[~is_padding]
    assert errors.abs().max() <= (0.5 if "scale" in names else 0)
