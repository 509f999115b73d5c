"""The interface of a test-time adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from jsnorm.adaptation.inspection import AdaptableLayer, create_probe_input, find_adaptable_layers
from jsnorm.adaptation.isolation import create_copy, forbid_access
from jsnorm.core.registries.adapters import NO_ADAPTATION, get_adapter
from jsnorm.layers.state import has_user_code, isolate_global_state
from jsnorm.models.base import TaskModel
from jsnorm.spec.adaptation import resolve_options
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.base import Task


@dataclass
class SourceModel:
    """The trained model, which adapters copy and never change."""

    model: TaskModel
    task: Task
    is_stateful: bool = False
    """Whether the model updates itself in `forward`."""

    @cached_property
    def layers(self) -> list[AdaptableLayer]:
        return find_adaptable_layers(self.model)


class Adapter:
    """Predicts a stream of batches with `model`, a working copy of the source model.

    The scorer calls `verify_model` and `build_fast_path` once, `reset_state` at the start of each
    episode, and then `predict_and_update` for each batch. This base class adapts nothing; it runs
    stateful models.
    """

    requires_gradients = False
    model: TaskModel
    reset_count = 0
    """How often the adapter has restored the source weights on its own, in all episodes."""

    def __init__(self, name: str, source: SourceModel, spec: EvaluateSpec) -> None:
        self.name, self.source, self.spec = name, source, spec
        self.options = resolve_options(name)
        self.warnings: list[str] = []

    def reset_state(self) -> None:
        """Discard all that was learned. Subclasses extend this to configure `model`."""
        self.model = create_copy(self.source.model).eval()
        if not self.source.is_stateful:  # A stateful model may use its own gradients.
            self.model.requires_grad_(False)

    def predict_and_update(self, inputs: Tensor) -> Tensor:
        """Return the detached logits of preprocessed `inputs`, and adapt to them."""
        with torch.no_grad():
            return self.source.task.extract_logits(self.model(inputs), len(inputs))

    def list_adapted_layers(self) -> list[str]:
        return []

    def verify_model(self) -> None:
        """Raise `InvalidInputError` if the source model cannot be adapted, and fill `warnings`."""
        if not has_user_code(self.source.model):
            return
        self.reset_state()
        inputs = create_probe_input(self.model)
        with isolate_global_state([inputs.device]), torch.set_grad_enabled(self.requires_gradients):
            with forbid_access(self.source.model):
                output = self.model(inputs)
            self.verify_trial(output, len(inputs))

    def verify_trial(self, output: Any, batch_size: int) -> None:
        """Check `model` after a trial forward pass of user code, which returned `output`."""

    def build_fast_path(self) -> None:
        """Prepare a faster equivalent of the model, if there is one."""


def create_adapter(
    name: str, source: SourceModel, spec: EvaluateSpec, *, uses_fast_path: bool = True
) -> Adapter:
    """Return the adapter for the adaptation `name`, verified on the source model."""
    factory: Callable[[str, SourceModel, EvaluateSpec], Adapter] = (
        Adapter if name == NO_ADAPTATION else resolve_name(get_adapter(name).implementation)
    )
    adapter = factory(name, source, spec)
    adapter.verify_model()
    if uses_fast_path:
        adapter.build_fast_path()
    return adapter
