"""R-LayerNorm on unordered positions, on the CPU. It is affine in each channel of each sample."""

import torch
from torch import Tensor

from jsnorm.kernels.cpu.channel_affine import ChannelAffine
from jsnorm.kernels.dispatch import TensorSpec
from jsnorm.kernels.reference import compute_set_scale


def create_plan(tensor_spec: TensorSpec) -> None:
    return None


def forward(
    plan: None, x: Tensor, weight: Tensor, bias: Tensor, noise_lambda: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    affine = ChannelAffine.from_input(x, per_sample=True)
    scale = weight * compute_set_scale(affine.var, noise_lambda, eps)
    y = affine.apply(x, scale, bias + (affine.center - affine.mean) * scale)
    return y, torch.stack([affine.mean, affine.var])


def backward(
    plan: None,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    affine = ChannelAffine(x, True, *statistics)
    grad_offset, grad_scale = affine.sum_products(x, grad_y).unbind(1)
    grad_scale = grad_scale + grad_offset * (affine.center - affine.mean)
    inputs = [t.detach().requires_grad_() for t in (affine.var, weight, noise_lambda)]
    with torch.enable_grad():
        scale = inputs[1] * compute_set_scale(inputs[0], inputs[2], eps)
    grad_var, grad_weight, grad_lambda = torch.autograd.grad(scale, inputs, grad_scale)
    grad_x = affine.compute_input_gradient(x, grad_y, scale, -scale * grad_offset, grad_var)
    return grad_x, grad_weight, grad_offset.sum(0).to(bias.dtype).view_as(bias), grad_lambda
