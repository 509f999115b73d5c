"""Dynamic Tanh (Zhu et al., 2025), a replacement for normalization that computes no statistics."""

import torch
from torch import Tensor, nn

from jsnorm.kernels import functional
from jsnorm.layers.base import ChannelNorm, NormContext, mark_fx_leaf


class DynamicTanh(ChannelNorm):
    """Computes `weight * tanh(alpha * x) + bias`, with a learned scalar `alpha`.

    Args:
        channels: The number of channels, C.
        alpha_init: The initial value of `alpha`.
        affine: Whether to learn a per-channel `weight` and `bias`.
        bias: Whether to learn `bias`, if `affine` is true.
        channels_last: Whether the input is (N, ..., C) instead of (N, C, ...).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        InvalidInputError: In `forward`, if the input does not have C channels.
    """

    def __init__(
        self,
        channels: int,
        alpha_init: float = 0.5,
        *,
        affine: bool = True,
        bias: bool = True,
        channels_last: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, affine, bias, channels_last, device, dtype)
        self.alpha_init = alpha_init
        self.alpha = nn.Parameter(torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.alpha, self.alpha_init)

    @mark_fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        inputs = self.to_channels_first(x), self.weight, self.bias, self.alpha
        return self.restore_layout(functional.apply_scalar_operation("dynamic_tanh", inputs))


def build_dynamic_tanh(context: NormContext, alpha_init: float) -> nn.Module:
    return DynamicTanh(context.channel_count, alpha_init, channels_last=context.channels_last)
