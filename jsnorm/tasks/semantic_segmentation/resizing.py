"""Predictions and losses at the masks' resolution, from logits at the model's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from jsnorm.kernels._compat import has_cpu_kernels
from jsnorm.kernels.validation import is_materialized_tensor
from jsnorm.tasks.semantic_segmentation import IGNORE_LABEL
lazy from jsnorm.kernels.cpu import resized_logits


def _resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    if logits.shape[2:] == tuple(size):
        return logits
    return functional.interpolate(logits, tuple(size), mode="bilinear")


def predict_labels(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return the uint8 (N, *size) class with the largest resized logit."""
    if _supports_kernels(logits):
        return resized_logits.predict_labels(logits.detach(), *size)
    return _resize_logits(logits.detach(), size).max(1).indices.to(torch.uint8)


def sum_cross_entropy(logits: Tensor, masks: Tensor, smoothing: float) -> Tensor:
    """Sum the loss of the resized logits over the labeled pixels."""
    if _supports_kernels(logits) and masks.dtype is torch.uint8:
        loss: Tensor = _FusedCrossEntropy.apply(logits, masks, smoothing)
        return loss
    return functional.cross_entropy(
        _resize_logits(logits, masks.shape[1:]),
        masks.long(),
        ignore_index=IGNORE_LABEL,
        reduction="sum",
        label_smoothing=smoothing,
    )


def _supports_kernels(logits: Tensor) -> bool:
    is_dense = is_materialized_tensor(logits) and logits.numel() > 0
    return logits.is_cpu and logits.dtype is torch.float32 and is_dense and has_cpu_kernels()


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, masks: Tensor, smoothing: float) -> Tensor:
        loss, grad = resized_logits.differentiate_cross_entropy(logits, masks, smoothing)
        ctx.save_for_backward(grad)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * loss_grad, None, None
