"""Image classification, with its augmentation."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import ImageTask
from jsnorm.tasks.classification import ClassificationTask
from jsnorm.tasks.image_classification import mixing
from jsnorm.tasks.image_classification.augmentation import RANDOM_VALUE_COUNT, augment_images


class ImageClassification(ImageTask, ClassificationTask):
    """Targets are class indices, or after mixup, class probabilities."""

    random_value_count = RANDOM_VALUE_COUNT
    allows_reduced_precision = True

    def draw_parameters(
        self, rng: Generator, sample_count: int, spec: TrainSpec
    ) -> list[NDArray[np.float64]]:
        # Each has its own generator, so that adding one augmentation does not change the others.
        crop_rng, augmix_rng, mixup_rng = rng.spawn(3)
        parameters = []
        if "random_resized_crop" in spec.augment:
            parameters.append(
                mixing.draw_crop_boxes(crop_rng, sample_count, *self.image_size, spec.crop_min_area)
            )
        if "augmix" in spec.augment:
            parameters.append(mixing.draw_augmix_parameters(augmix_rng, sample_count))
        if "mixup" in spec.augment:
            parameters.append(mixup_rng.beta(spec.mixup_alpha, spec.mixup_alpha, (sample_count, 1)))
        return parameters

    def augment_batch(
        self, samples: Tensor, targets: Tensor, random_values: Tensor, spec: TrainSpec
    ) -> tuple[Tensor, Tensor]:
        counts = {name: n for name, n in mixing.PARAMETER_COUNTS.items() if name in spec.augment}
        random_values, *columns = random_values.split([RANDOM_VALUE_COUNT, *counts.values()], 1)
        parameters = dict(zip(counts, columns, strict=True))
        if "random_resized_crop" in parameters:
            samples = mixing.resize_crops(samples, parameters["random_resized_crop"])
        samples = augment_images(samples, random_values, spec)
        if "augmix" in parameters:
            samples = mixing.apply_augmix(samples, parameters["augmix"])
        if "mixup" in parameters:  # One weight for the batch.
            return mixing.apply_mixup(samples, targets, parameters["mixup"][0, 0], self.class_count)
        return samples, targets

    def count_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        """A mixed image counts with the weight that the predicted class has in it."""
        if targets.ndim == 1:
            return super().count_correct(logits, targets)
        return targets.gather(1, logits.argmax(1, keepdim=True)).sum()
