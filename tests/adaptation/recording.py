"""Observe the batches that an adapter receives, through a plugin adapter."""

import torch
from torch import nn

import jsnorm

EPISODES = []


def create_recorder(model, class_count=10):
    EPISODES.append(batches := [])

    def record_batch(inputs):
        batches.append(inputs.contiguous().clone())
        return torch.zeros(len(inputs), class_count)

    return record_batch


def record_episodes(dataset, *cells, class_count=10, **options):
    """Return the batches of each episode."""
    EPISODES.clear()
    jsnorm.register_adapter("recorder")(create_recorder)
    adapt = {"kind": "plugin/recorder", "class_count": class_count}
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, class_count))
    jsnorm.evaluate(model, dataset, *cells, adapt=adapt, **options)
    return [batches for batches in EPISODES if batches]


def find_indices(batches, images):
    """Return the index in `images` of each sample in `batches`."""
    indices = {image.tobytes(): index for index, image in enumerate(images)}
    samples = (torch.cat(batches) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    return [indices[sample.tobytes()] for sample in samples]
