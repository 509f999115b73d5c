"""Use the 16-bit kernel for the linear layers that tracing does not reach, as the model calls them.

These are in `nn.MultiheadAttention`, in functions that are opaque to tracing, and in models that
cannot be traced.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jsnorm.evaluation.fusion import FastActivation
lazy from jsnorm.kernels.cpu import int16_linear


class LinearParameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    """None also if the model computes its bias in each call."""


class _InterceptingMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:  # It calls `linear`.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is functional.linear:
            return self.apply_linear(*args, **(kwargs or {}))
        return self.apply_function(func, args, kwargs or {})

    def apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class CostCounter(_InterceptingMode):
    """Counts multiplications by supported layer, or else under None."""

    def __init__(self, min_row_count: int, ignored_weights: set[Tensor]) -> None:
        super().__init__()
        self._min_row_count, self._ignored_weights = min_row_count, ignored_weights
        self.costs = Counter[LinearParameters | None]()

    def apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        row_count = input.shape[:-1].numel()
        is_supported = (
            type(weight) is nn.Parameter
            and (weight.ndim, weight.dtype) == (2, torch.float32)
            and row_count >= self._min_row_count
        )
        layer = _get_parameters(weight, bias) if is_supported else None
        if weight not in self._ignored_weights:
            self.costs[layer] += row_count * weight.numel()
        return functional.linear(input, weight, bias)

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if function is functional.conv2d and len(args) > 1:
            self.costs[None] += result.numel() * args[1][0].numel()
        return result


class _Int16Mode(_InterceptingMode):
    def __init__(self, weights: Mapping[LinearParameters, int16_linear.QuantizedWeight]) -> None:
        super().__init__()
        self._weights, self._gelu = weights, FastActivation(functional.gelu, inplace=False)

    def apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layer = _get_parameters(weight, bias)
        if layer not in self._weights:
            return functional.linear(input, weight, bias)
        y = int16_linear.forward(input, [self._weights[layer]])
        return y if bias is None or bias is layer.bias else y.add_(bias)

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is functional.gelu and args and kwargs.get("approximate", "none") == "none":
            return self._gelu(args[0])
        return function(*args, **kwargs)


class InterceptedModel(nn.Module):
    def __init__(self, model: nn.Module, layers: Collection[LinearParameters]) -> None:
        super().__init__()
        self.model = model
        self._mode = _Int16Mode({layer: int16_linear.QuantizedWeight(*layer) for layer in layers})

    def forward(self, x: Tensor) -> Any:
        with self._mode:
            return self.model(x)


def _get_parameters(weight: Tensor, bias: Tensor | None) -> LinearParameters:
    """Tensors hash by identity."""
    return LinearParameters(weight, bias if type(bias) is nn.Parameter else None)
