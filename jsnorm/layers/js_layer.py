"""Per-sample normalization with James-Stein shrinkage of its statistics."""

import torch
from torch import Tensor, nn

from jsnorm.kernels import functional
from jsnorm.layers.base import ChannelNorm, Layout, NormContext, mark_fx_leaf
from jsnorm.layers.wrappers import set_input_layout


class JSLayerNorm(ChannelNorm):
    """Normalizes each sample with its per-channel means and variances, shrunk towards zero.

    Args:
        channels: The number of channels, C.
        eps: The constant added to the variance.
        affine: Whether to learn a per-channel `weight` and `bias`.
        bias: Whether to learn `bias`, if `affine` is true.
        channels_last: Whether the input is (N, ..., C) instead of (N, C, ...).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        InvalidInputError: In `forward`, unless the input has C channels and several positions.
    """

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        *,
        affine: bool = True,
        bias: bool = True,
        channels_last: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, affine, bias, channels_last, device, dtype)
        self.eps = eps
        self.reset_parameters()

    @mark_fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        maps = self.to_feature_maps(x)
        return self.restore_layout(
            functional.apply_james_stein(maps, self.weight, self.bias, self.eps, True)
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, eps={self.eps}"


def build_js_layer_norm(context: NormContext) -> nn.Module:
    if context.layout is Layout.CHANNELS_LAST:
        return JSLayerNorm(context.channel_count, context.eps, channels_last=True)
    return set_input_layout(JSLayerNorm(context.channel_count, context.eps), context.layout)
