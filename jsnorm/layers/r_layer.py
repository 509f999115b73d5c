"""R-LayerNorm: normalization that damps noisy positions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels import functional
from jsnorm.layers.base import (
    ChannelNorm,
    NormContext,
    check_channels,
    create_shape_error,
    mark_fx_leaf,
)


class RLayerNorm(ChannelNorm):
    """`weight * (x - mean) / (sqrt(var + eps) * (1 + noise_lambda * E)) + bias`.

    On feature maps, (N, C, H, W) or (N, C, D, H, W), the statistics are per sample and channel,
    and E is the log of one plus the local variance; `channels_last=True` puts C last. Input of
    two or three axes is normalized over its last axis, with E = log(1 + var), unless
    `spatial_dims=1` declares it to be (N, C, L).

    Args:
        normalized_shape: The number of channels, C, as an integer or a sequence of one.
        eps: The constant added to the variance.
        lambda_init: The initial value of the learned scalar `noise_lambda`.
        affine: Whether to learn a per-channel `weight` and `bias`.
        bias: Whether to learn `bias`, if `affine` is true.
        channels_last: Whether the input is (N, ..., C) instead of (N, C, ...).
        spatial_dims: The number of spatial axes, 1, 2 or 3; by default as described above.
        unordered_positions: Whether the positions are a set, such as the points of a cloud. Then
            E = log(1 + var), with each channel's variance over all positions.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        InvalidInputError: If `normalized_shape`, `spatial_dims` or the input shape is invalid.
    """

    unordered_positions = False  # For layers that were pickled without it.

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        lambda_init: float = 0.01,
        *,
        affine: bool = True,
        bias: bool = True,
        channels_last: bool = False,
        spatial_dims: int | None = None,
        unordered_positions: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(shape) != 1:
            raise InvalidInputError(
                f"normalized_shape must be the number of channels, not {tuple(shape)}"
            )
        if spatial_dims not in (None, 1, 2, 3):
            raise InvalidInputError(f"spatial_dims must be 1, 2, 3 or None, not {spatial_dims!r}")
        super().__init__(shape[0], affine, bias, channels_last, device, dtype)
        self.normalized_shape = tuple(shape)
        self.eps = eps
        self.lambda_init = lambda_init
        self.spatial_dims = spatial_dims
        self.unordered_positions = unordered_positions
        self.noise_lambda = nn.Parameter(torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.noise_lambda, self.lambda_init)

    def normalizes_last_axis(self, x: Tensor) -> bool:
        return self.spatial_dims is None and x.ndim <= 3

    @mark_fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        parameters, eps = (self.weight, self.bias, self.noise_lambda), float(self.eps)
        if self.normalizes_last_axis(x):
            check_channels(self, x, self.num_features, axis=-1)
            vectors = x.reshape(-1, self.num_features)
            return functional.apply_scalar_operation(
                "r_layer_vectors", (vectors, *parameters), eps
            ).view(x.shape)
        if self.spatial_dims is None:
            if x.ndim > 5:
                raise create_shape_error(self, x, "at most 5 axes")
        elif x.ndim != self.spatial_dims + 2:
            raise create_shape_error(self, x, f"{self.spatial_dims + 2} axes")
        name = "r_layer_sets" if self.unordered_positions else "r_layer_maps"
        return self.restore_layout(
            functional.apply_scalar_operation(name, (self.to_feature_maps(x), *parameters), eps)
        )

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, eps={self.eps}, spatial_dims={self.spatial_dims}"
        return f"{text}, unordered_positions=True" if self.unordered_positions else text


def build_r_layer_norm(context: NormContext, lambda_init: float) -> nn.Module:
    return RLayerNorm(
        context.channel_count,
        context.eps,
        lambda_init,
        channels_last=context.channels_last,
        spatial_dims=None if context.channels_last else context.get_spatial_dims(),
        unordered_positions=context.is_unordered,
    )
