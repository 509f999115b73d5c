"""ETA (Niu et al., 2022): minimize the entropy of reliable, non-redundant predictions."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jsnorm.adaptation.entropy import AVERAGE_DECAY, FilteringAdapter


def compute_similarity_limit(class_count: int) -> float:
    """Interpolate the published limits for 10, 100 and 1,000 classes, in logarithms."""
    if class_count < 10:
        # A one-hot prediction has the cosine 1 / sqrt(class_count) with a uniform mean, so 0.4
        # would reject every prediction of six classes or fewer.
        return 0.4 * math.sqrt(10 / class_count)
    return math.exp(np.interp(math.log10(class_count), [1, 2, 3], np.log([0.4, 0.1, 0.05])))


class EtaAdapter(FilteringAdapter):
    def reset_state(self) -> None:
        super().reset_state()
        self._mean_probabilities: Tensor | None = None
        default_limit = compute_similarity_limit(self.output_count)
        self._similarity_limit = self.options["similarity_limit"] or default_limit

    @torch.enable_grad()
    def predict_and_update(self, inputs: Tensor) -> Tensor:
        logits = self.compute_logits(inputs)
        entropies, probabilities = self.compute_entropies(logits)
        is_kept, previous = entropies < self.entropy_limit, self._mean_probabilities
        if previous is not None:
            similarities = functional.cosine_similarity(previous[None], probabilities)
            is_kept &= similarities < self._similarity_limit
        if len(kept := entropies[is_kept]):
            weights = (self.entropy_limit - kept.detach()).exp()
            self.backpropagate_loss((weights * kept).mean())
            self.optimizer.step(self.options["lr"])
            mean = probabilities[is_kept].mean(0)
            self._mean_probabilities = (
                mean if previous is None else mean.lerp(previous, AVERAGE_DECAY)
            )
        return logits.detach()
