"""The `forward` and `backward` functions that `r_layer_maps` and `r_layer_vectors` share."""

import torch
from torch import Tensor

from jsnorm.kernels.cpu.runtime import CpuPlan


def forward(
    plan: CpuPlan, x: Tensor, weight: Tensor, bias: Tensor, noise_lambda: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    y, statistics = torch.empty_like(x), torch.empty_like(plan.statistics)
    parameter_addresses = (
        weight.data_ptr(),
        bias.data_ptr(),
        noise_lambda.data_ptr(),
        statistics.data_ptr(),
    )
    plan.forward((x.data_ptr(), y.data_ptr()), parameter_addresses, eps)
    return y, statistics


def backward(
    plan: CpuPlan,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    noise_lambda: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    grad_x, grad_weight, grad_bias, grad_lambda = map(
        torch.empty_like, (x, weight, bias, noise_lambda)
    )
    parameter_addresses = weight.data_ptr(), noise_lambda.data_ptr(), statistics.data_ptr()
    grad_addresses = grad_weight.data_ptr(), grad_bias.data_ptr(), grad_lambda.data_ptr()
    plan.backward(
        (x.data_ptr(), grad_y.data_ptr(), grad_x.data_ptr()), parameter_addresses, grad_addresses
    )
    return grad_x, grad_weight, grad_bias, grad_lambda
