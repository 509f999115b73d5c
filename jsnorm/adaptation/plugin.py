"""Run and check a user's adapter, which `jsnorm.register_adapter` names `plugin/NAME`."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from jsnorm.adaptation.base import Adapter, SourceModel
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.plugin_names import ADAPTER_GROUP, load_plugin
from jsnorm.core.registries.adapters import get_adapter_name
from jsnorm.layers.state import isolate_global_state
from jsnorm.models.options import ModelOptions
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.image_classification.task import ImageClassification
from jsnorm.training.device import seed_generators

CHECK_BATCH_SIZES = (8, 8, 5)


class PluginAdapter(Adapter):
    """Calls `builder(model, **options)` on a new copy of the model at each reset."""

    requires_gradients = True

    def __init__(
        self, builder: Callable[..., Any], name: str, source: SourceModel, spec: EvaluateSpec
    ) -> None:
        super().__init__(name, source, spec)
        try:
            signature(builder).bind(source.model, **self.options)
        except TypeError as error:
            message = f"{name} must accept the model and its options, each with a default: {error}"
            raise InvalidInputError(message) from None
        self._builder = builder

    @torch.enable_grad()
    def reset_state(self) -> None:
        super().reset_state()
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        instance = self._builder(self.model, **self.options)
        self._predict = getattr(instance, "predict_and_update", instance)
        if not callable(self._predict):
            raise InvalidInputError(
                f"{self.name} must return a callable or an object with predict_and_update, not "
                f"{type(instance).__name__}"
            )
        if hasattr(instance, "reset_state"):
            instance.reset_state()

    @torch.enable_grad()
    def predict_and_update(self, inputs: Tensor) -> Tensor:
        # A copy, since the adapter may return a buffer that it overwrites later.
        return self.source.task.extract_logits(self._predict(inputs), len(inputs)).detach().clone()


def create_plugin_adapter(name: str, source: SourceModel, spec: EvaluateSpec) -> Adapter:
    return _get_factory(load_plugin(ADAPTER_GROUP, get_adapter_name(name)))(name, source, spec)


def _get_factory(builder: Any) -> Callable[[str, SourceModel, EvaluateSpec], Adapter]:
    if isinstance(builder, type) and issubclass(builder, Adapter):
        return builder
    return partial(PluginAdapter, builder)


def check_adapter(name: str, builder: Callable[..., Any]) -> None:
    """Raise `InvalidInputError` unless two episodes on a small BatchNorm network agree.

    An exception of the adapter's own code propagates.
    """
    device = torch.device("cpu")
    with isolate_global_state([device]):
        seed_generators(0, device)
        task = ImageClassification((32, 32, 3), 10)
        source = SourceModel(task.build_model("resnet20", ModelOptions(10)).eval(), task)
        batches = [torch.rand(size, 3, 32, 32) for size in CHECK_BATCH_SIZES]
        adapter = _get_factory(builder)(name, source, EvaluateSpec())
        adapter.verify_model()
        first, second = (_run_episode(adapter, batches) for _ in range(2))
    if not first[: CHECK_BATCH_SIZES[0]].isfinite().all():
        raise InvalidInputError(f"{name} returns values that are not finite for its first batch")
    if not torch.allclose(first, second, 1e-4, 1e-6, equal_nan=True):
        raise InvalidInputError(
            f"{name} predicts differently after a reset. Keep its state in the instance, not in a "
            "global variable or a class attribute, and take random numbers from PyTorch"
        )


def _run_episode(adapter: Adapter, batches: list[Tensor]) -> Tensor:
    seed_generators(0, batches[0].device)
    adapter.reset_state()
    return torch.cat([adapter.predict_and_update(batch.clone()) for batch in batches])
