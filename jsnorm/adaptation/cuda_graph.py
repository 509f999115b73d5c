"""Replay an adapter's step as a CUDA graph. With small batches, kernel launches take its time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jsnorm.adaptation.base import Adapter
from jsnorm.adaptation.batch_stats import BatchStatsAdapter
from jsnorm.adaptation.tent import TentAdapter
from jsnorm.kernels.self_check import record_fallback, require_close
from jsnorm.layers.state import has_user_code
from jsnorm.training.cuda_graphs import GraphedStep, use_device, verify_replay

MAX_UPDATE_ERROR = 0.1
"""Relative to the update's norm. Adam amplifies the rounding errors of a gradient near zero."""


def use_cuda_graph(adapter: Adapter) -> Adapter:
    """Wrap `adapter` if all its state is in tensors. ETA and SAR branch on their predictions."""
    model = adapter.source.model
    is_replayable = (
        model.device.type == "cuda"
        and type(adapter) in (BatchStatsAdapter, TentAdapter)
        and not has_user_code(model)
    )
    return ReplayedAdapter(adapter) if is_replayable and verify_replay(model.device) else adapter


class ReplayedAdapter(Adapter):
    """Captures one graph for the first batch's shape, and checks it against an eager step."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter.name, adapter.source, adapter.spec)
        self._adapter, self.warnings = adapter, adapter.warnings
        self._state: list[Tensor] = []
        self._initial_values: list[Tensor] = []
        self._shape: torch.Size | None = None
        self._step: GraphedStep | None = None
        self._logits: Tensor | None = None

    def list_adapted_layers(self) -> list[str]:
        return self._adapter.list_adapted_layers()

    def reset_state(self) -> None:
        """Restore the tensors in place, since the graph has their addresses."""
        if self._state:
            self._load_state(self._initial_values)
            return
        self._adapter.reset_state()
        self._state = [*self._adapter.model.parameters(), *self._adapter.model.buffers()]
        if isinstance(self._adapter, TentAdapter):
            self._state += self._adapter.optimizer.state_dict().values()
        self._initial_values = self._copy_state()

    def predict_and_update(self, inputs: Tensor) -> Tensor:
        if self._shape is None:
            with use_device(inputs.device):
                self._shape, self._step = inputs.shape, self._capture_step(inputs)
        if self._step is None or inputs.shape != self._shape:
            return self._adapter.predict_and_update(inputs)
        self._step(inputs)
        return self._copy_logits()

    def _capture_step(self, inputs: Tensor) -> GraphedStep | None:
        step, before = GraphedStep(self._run_step), self._copy_state()
        step(inputs)  # The first call is eager.
        expected_logits, expected_update = self._copy_logits(), self._compute_update(before)
        self._load_state(before)
        try:
            self._logits = torch.zeros_like(expected_logits)
            step(inputs)
            require_close([self._logits], [expected_logits], torch.float32)
            difference = (self._compute_update(before) - expected_update).norm()
            if not difference <= MAX_UPDATE_ERROR * expected_update.norm():
                raise ArithmeticError("the replayed update differs from the eager one")
        except Exception as error:
            record_fallback("adaptation_graph", error)
            self._adapter.model.zero_grad()
            return None
        finally:
            self._load_state(before)
        return step

    def _run_step(self, inputs: Tensor) -> None:
        logits = self._adapter.predict_and_update(inputs)
        self._logits = logits if self._logits is None else self._logits.copy_(logits)

    def _compute_update(self, before: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._state, before, strict=True)
        changes = [(new.detach() - old).flatten() for new, old in pairs if new.requires_grad]
        return torch.cat(changes) if changes else torch.zeros(1)

    def _copy_logits(self) -> Tensor:
        assert self._logits is not None
        return self._logits.clone()

    def _copy_state(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self._state]

    @torch.no_grad()
    def _load_state(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)
