"""Detect a model's discrete decisions, such as token pruning, which rule out 16 bits.

After one, a rounding error can change a class that is not near a tie, and so escape verification.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

DISCONTINUOUS_FUNCTIONS = {
    *("topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "bucketize", "searchsorted"),
    *("sign", "sgn", "signbit", "heaviside", "threshold", "hardshrink", "gumbel_softmax"),
    *("round", "floor", "ceil", "trunc", "frac", "max_unpool2d", "nonzero"),
    *("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
    *("fused_moving_avg_obs_fake_quant", "quantize_per_tensor", "bool", "item", "tolist"),
}


class DiscontinuityDetector(TorchFunctionMode):
    """Sees the calls inside layers too, which a traced graph does not show."""

    def __init__(self) -> None:
        super().__init__()
        self.has_discontinuity = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        self.has_discontinuity |= name in DISCONTINUOUS_FUNCTIONS
        return func(*args, **(kwargs or {}))


def has_discontinuity(model: nn.Module, example: Tensor) -> bool:
    """Return whether `model` calls one of `DISCONTINUOUS_FUNCTIONS`, or fails on `example`."""
    detector = DiscontinuityDetector()
    with suppress(Exception), detector:
        model(example)
        return detector.has_discontinuity
    return True
