import numpy as np
import pytest
import torch

from jsnorm.core.errors import InvalidInputError
from jsnorm.tasks.image_classification.task import ImageClassification

TASK = ImageClassification((32, 32, 3), 10)


def test_extract_logits_accepts_tuple_and_mapping():
    logits = torch.zeros(2, 10)
    assert TASK.extract_logits((logits, None), 2) is logits
    assert TASK.extract_logits({"logits": logits}, 2) is logits


def test_extract_logits_rejects_wrong_shape_or_type():
    with pytest.raises(InvalidInputError, match=r"\(2, 7\).*10 classes"):
        TASK.extract_logits(torch.zeros(2, 7), 2)
    with pytest.raises(InvalidInputError, match="returns a dict"):
        TASK.extract_logits({"scores": torch.zeros(2, 10)}, 2)


def test_compute_stream_order_shuffles_only_sorted_labels():
    labels = np.arange(100) // 10
    assert len(set(labels[TASK.compute_stream_order(labels)[:10]])) > 3
    shuffled = np.random.default_rng(0).permutation(labels)
    assert TASK.compute_stream_order(shuffled).tolist() == list(range(100))
