"""The model that training and evaluation operate on, for any task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jsnorm.layers.replacement import NothingSwapped, SwapReport, replace_norms
from jsnorm.layers.state import probe_model


class TaskModel(nn.Module):
    """A network together with the preprocessing of its input, of shape (N, *sample_shape)."""

    example_value: Tensor
    class_count: int | None = None
    """The number of classes that the network was built for, if known."""

    def __init__(self, network: nn.Module, sample_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.network, self.sample_shape = network, sample_shape
        self.memory_format = torch.contiguous_format
        weights = (p for p in network.parameters() if p.is_floating_point())
        self.dtype = next(weights, torch.empty(0)).dtype
        # A buffer, so that it tracks the device even if the network has no parameters.
        value = torch.tensor(0.5, dtype=torch.float32)
        self.register_buffer("example_value", value, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.example_value.device

    def preprocess_inputs(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def forward(self, x: Tensor) -> Any:
        return self.network(self.preprocess_inputs(x))

    def create_example_input(self) -> Tensor:
        return self.example_value.repeat(2, *self.sample_shape)

    def find_forward_error(self, x: Tensor) -> Exception | None:
        """Return the exception that a forward pass on `x` raises, if any."""
        with probe_model(self, [], lambda *_: None):
            try:
                self.eval()(x)
            except (RuntimeError, AssertionError, ValueError) as error:
                return error
        return None

    def select_memory_format(self, preferred: torch.memory_format) -> torch.memory_format:
        """Channels-last needs 4-D input, and fails in a model that calls `view` on feature maps."""
        if preferred == torch.channels_last and (
            len(self.sample_shape) != 3
            or self.find_forward_error(self.create_example_input().to(memory_format=preferred))
        ):
            return torch.contiguous_format
        return preferred

    def move_to_device(self, device: torch.device, memory_format: torch.memory_format) -> None:
        """Move to `device`, with the convolution weights in `memory_format` if that is usable."""
        self.memory_format = self.to(device).select_memory_format(memory_format)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.contiguous(memory_format=self.memory_format)

    def swap_norms(self, kind: str, options: Mapping[str, Any]) -> SwapReport:
        """As `replace_norms`, except that a network that already has this norm is no error."""
        example = self.preprocess_inputs(self.create_example_input()).contiguous()
        try:
            return replace_norms(self.network, kind, example, **options)
        except NothingSwapped as error:
            if not error.report.already:
                raise
            return error.report
