"""Normalize each test batch with its own statistics, or with their mix with the stored ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jsnorm.adaptation.base import Adapter
from jsnorm.adaptation.cpu_graph import build_cpu_graph, has_winograd_layers, verify_cpu_graph
from jsnorm.adaptation.inspection import AdaptableLayer, create_probe_input
from jsnorm.adaptation.prior import StatisticsMixer
from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels._compat import has_forward_hooks
from jsnorm.kernels.self_check import record_fallback
from jsnorm.layers.behavior import set_training_without_dropout
from jsnorm.layers.inspection import get_norm_info
from jsnorm.layers.state import StateSnapshot, has_user_code, isolate_global_state


class BatchStatsAdapter(Adapter):
    """Without a prior, puts the norm layers, and only those, in training mode."""

    _mixer: StatisticsMixer | None = None
    _graph: nn.Module | None = None
    """A faster equivalent of `model`, with the same layers."""
    _initial_state: StateSnapshot

    @property
    def prior(self) -> float:
        return float(self.options.get("prior", 0))

    def reset_state(self) -> None:
        if self._graph:  # Tracing a new copy would take longer.
            self._initial_state.restore()
            return
        super().reset_state()
        if self.prior:
            self._mixer = StatisticsMixer(self.model, self.source.layers)
        else:
            self._enable_batch_statistics()

    def predict_and_update(self, inputs: Tensor) -> Tensor:
        if self._mixer:
            self._mixer.batch_weight = len(inputs) / (len(inputs) + self.prior)
        with torch.no_grad():
            return self.compute_logits(inputs)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        if len(inputs) == 1 and not self.prior and (layers := self._list_single_value_layers()):
            with self._use_source_statistics(layers):
                return self.source.task.extract_logits(self.model(inputs), 1)
        return self.source.task.extract_logits((self._graph or self.model)(inputs), len(inputs))

    def list_adapted_layers(self) -> list[str]:
        layers = [layer for layer in self.source.layers if layer.is_called] or self.source.layers
        return [layer.name for layer in layers if self.is_adapted(layer)]

    def is_adapted(self, layer: AdaptableLayer) -> bool:
        return layer.uses_batch_statistics

    def verify_model(self) -> None:
        start, stop = self.spec.images or (0, self.spec.adapt_batch_size)
        if min(self.spec.adapt_batch_size, stop - start) == 1 and not self.prior:
            self._reject_single_values()
        super().verify_model()
        if self.prior:
            self._verify_mixer()

    def verify_trial(self, output: Any, batch_size: int) -> None:
        for layer in [] if self.prior else self.source.layers:
            if layer.uses_batch_statistics and not layer.get_module(self.model).training:
                raise InvalidInputError(
                    f"{self.name} needs {layer.name!r} in training mode, but the model's "
                    "forward calls eval() on it; remove that call"
                )

    def build_fast_path(self) -> None:
        if not has_winograd_layers(self.source.model) or self.source.is_stateful:
            return
        self.reset_state()
        self._initial_state, inputs = StateSnapshot(self.model), create_probe_input(self.model)
        norms = {layer.get_module(self.model) for layer in self.source.layers}
        try:
            with isolate_global_state([inputs.device]):
                graph = build_cpu_graph(self.model, norms)
                verify_cpu_graph(graph, self.model, inputs, self.source.task)
        except Exception as error:  # Not every model can be traced.
            record_fallback("adaptation_graph", error)
        else:
            self._graph = graph

    def runs_only_library_code(self) -> bool:
        """Return whether the fast path is in use and calls no user code, which may share state."""
        model = self.source.model
        return (
            self._graph is not None
            and not any(map(has_forward_hooks, model.modules()))
            and not any(has_user_code(layer.get_module(model)) for layer in self.source.layers)
        )

    def _enable_batch_statistics(self) -> None:
        for layer in self.source.layers:
            module = layer.get_module(self.model)
            set_training_without_dropout(module.modules() if layer.includes_children else [module])

    def _list_single_value_layers(self) -> list[AdaptableLayer]:
        layers = self.source.layers
        return [layer for layer in layers if layer.uses_batch_statistics and layer.has_one_position]

    def _reject_single_values(self) -> None:
        if layers := self._list_single_value_layers():
            raise InvalidInputError(
                f"{self.name} has no meaning at batch size 1 for this model: {layers[0].name!r} "
                "receives one value for each channel, which has no variance. Use a larger "
                "adapt_batch_size, or batch_stats with a prior"
            )

    @contextmanager
    def _use_source_statistics(self, layers: list[AdaptableLayer]) -> Iterator[None]:
        """For an image that is alone in its batch, because no other one has its size."""
        for layer in layers:
            module, source = layer.get_module(self.model), layer.get_module(self.source.model)
            for buffer, stored in zip(module.eval().buffers(), source.buffers(), strict=True):
                buffer.copy_(stored)
        try:
            yield
        finally:
            self._enable_batch_statistics()

    def _verify_mixer(self) -> None:
        """Check that unknown layers give their training output with the batch's moments."""
        unknown_names = [
            layer.name
            for layer in self.source.layers
            if layer.uses_batch_statistics
            and not (
                (info := get_norm_info(layer.get_module(self.source.model)))
                and info.kind in ("batch", "js_batch")
            )
        ]
        if not unknown_names:
            return
        inputs = create_probe_input(self.source.model)
        with isolate_global_state([inputs.device]):
            self.reset_state()
            actual = Adapter.predict_and_update(self, inputs)
            Adapter.reset_state(self)
            self._enable_batch_statistics()
            expected = Adapter.predict_and_update(self, inputs)
        if torch.linalg.vector_norm(actual - expected) > 1e-2 * torch.linalg.vector_norm(expected):
            raise InvalidInputError(
                f"{self.name} mixes each batch's mean and variance into the stored ones, but the "
                f"training mode of {unknown_names[0]!r} or a similar layer uses other statistics; "
                "omit the prior"
            )
