"""The task, the model and the adapter, which only workers import."""

import numpy as np
from torch import nn

from jsnorm.adaptation.base import Adapter
from jsnorm.tasks.base import Evaluator, EvaluatorResult, Task


class SignalRegression(Task):
    logits_shape = (1,)

    def compute_loss(self, logits, targets, spec):
        return nn.functional.mse_loss(logits[:, 0], targets)

    def create_evaluator(self):
        return AbsoluteErrorEvaluator()


class AbsoluteErrorEvaluator(Evaluator):
    def __init__(self):
        self.sums = {"sample_count": 0, "absolute_error": 0.0}

    def update(self, logits, targets):
        self.sums["sample_count"] += len(targets)
        self.sums["absolute_error"] += np.abs(logits[:, 0].double().numpy() - targets).sum()

    def compute(self):
        return EvaluatorResult(self.sums)


def build_network(options):
    return nn.Sequential(
        nn.Conv1d(options.sample_shape[0], 8, 5),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(8, 1),
    )


class CenteringAdapter(Adapter):
    """Subtracts the mean of all signals since the last reset."""

    def reset_state(self):
        super().reset_state()
        self.signal_sum, self.sample_count = 0, 0

    def predict_and_update(self, inputs):
        self.signal_sum += inputs.sum(0)
        self.sample_count += len(inputs)
        return super().predict_and_update(inputs - self.signal_sum / self.sample_count)
