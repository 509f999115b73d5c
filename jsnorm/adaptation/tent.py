"""Tent (Wang et al., 2021): minimize the prediction entropy over the norms' affine parameters."""

import torch
from torch import Tensor

from jsnorm.adaptation.entropy import EntropyAdapter


class TentAdapter(EntropyAdapter):
    """Predicts each batch and then takes a step, `steps` times. The last prediction is scored."""

    @torch.enable_grad()
    def predict_and_update(self, inputs: Tensor) -> Tensor:
        lr = self.spec.tent_lr if self.options["lr"] is None else self.options["lr"]
        for _ in range(self.options["steps"]):
            logits = self.compute_logits(inputs)
            self.backpropagate_loss(self.source.task.compute_entropy(logits))
            self.optimizer.step(lr)
        return logits.detach()
