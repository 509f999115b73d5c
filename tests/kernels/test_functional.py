"""The CPU kernels against the reference, and the cases that fall back to it."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from jsnorm import make_norm
from jsnorm.kernels import functional, reference
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_matches_reference,
    assert_tensors_close,
    create_random_input,
    create_random_layer,
    run_training_pass,
    use_reference_only,
    uses_fused_kernels,
)
from tests.support.threads import use_torch_threads

SHAPE = 3, 19, 6, 5
parametrize_kind = pytest.mark.parametrize("kind", FUSED_KINDS)
parametrize_layout = pytest.mark.parametrize("channels_last", [False, True])
# Each additional dtype and rank compiles separate kernels.
FLOAT64 = pytest.param(torch.float64, marks=pytest.mark.slow)
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.slow)


@parametrize_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, FLOAT64, BFLOAT16], ids=str)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 9), st.integers(4, 19)),
    channels_last=st.booleans(),
    noise_lambda=st.sampled_from([0.01, 0.5, -0.1]),
    seed=st.integers(0, 2**31),
)
def test_kernels_match_reference(kind, dtype, shape, channels_last, noise_lambda, seed):
    torch.manual_seed(seed)
    layer = create_random_layer(kind, shape, noise_lambda)
    layer = layer.double() if dtype is torch.float64 else layer
    # Standardized two-element vectors are nearly constant, so their gradient is rounding error.
    is_ill_conditioned = kind == "r_layer_vectors" and shape[1] < 4 and dtype is torch.float32
    x = create_random_input(kind, shape, channels_last, dtype)
    assert_matches_reference(layer, x, 1e-3 if is_ill_conditioned else None)
    # Otherwise the reference would have been compared with itself. The CPU has no float16 kernels.
    assert uses_fused_kernels(layer, x) == (dtype is not torch.float16)


@parametrize_layout
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("js_batch", (9, 21)),
        ("js_batch", (9, 21, 1, 1)),
        ("js_batch", (2, 5, 3, 4, 2)),
        ("js_layer", (2, 21, 9)),
        ("r_layer", (2, 5, 7, 1)),
        pytest.param("r_layer", (2, 21, 37), marks=pytest.mark.slow),
        pytest.param("r_layer", (2, 21, 3, 4, 5), marks=pytest.mark.slow),
        pytest.param("r_layer", (2, 3, 4, 1, 2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_kernels_support_other_ranks(kind, shape, channels_last):
    layer, x = create_random_layer(kind, shape), create_random_input(kind, shape, channels_last)
    assert_matches_reference(layer, x)
    assert uses_fused_kernels(layer, x)


@parametrize_kind
@parametrize_layout
@pytest.mark.parametrize(
    ("mean", "std", "tolerance"),
    [(0, 0, 1e-5), (3.7, 0, 1e-4), (1000, 1, 2e-4), (0, 1e-12, 1e-5), (0, 1e12, 1e-4)],
)
def test_kernels_are_accurate_on_extreme_input(kind, channels_last, mean, std, tolerance):
    x = mean + std * create_random_input(kind, SHAPE, channels_last)
    assert_matches_reference(create_random_layer(kind, SHAPE), x, tolerance)
    with use_reference_only():
        unfused = run_training_pass(create_random_layer(kind, SHAPE), x, torch.randn_like(x))
    assert all(value.isfinite().all() for value in unfused.values())


@parametrize_layout
def test_james_stein_is_accurate_under_large_mean(channels_last):
    shape = 64, 5, 32, 32
    x = 1000 + create_random_input("js_batch", shape, channels_last)
    x[0, :, 0, 0] = 0  # The value on which the sums are centered.
    assert_matches_reference(create_random_layer("js_batch", shape), x, 2e-4)


@pytest.mark.parametrize("kind", ["r_layer", "r_layer_vectors"])
def test_r_layer_clamps_damping(kind):
    layer = create_random_layer(kind, SHAPE, noise_lambda=-1.0)
    assert_matches_reference(layer, 1.5 * create_random_input(kind, SHAPE), 1e-3)


def test_r_layer_lambda_gradient_is_accurate_for_small_noise():
    layer, x = create_random_layer("r_layer", SHAPE), 1e-4 * create_random_input("r_layer", SHAPE)
    grad_y = torch.randn_like(x)
    with use_reference_only():
        expected = run_training_pass(deepcopy(layer).double(), x.double(), grad_y)[
            "noise_lambda"
        ].item()
    assert run_training_pass(layer, x, grad_y)["noise_lambda"].item() == pytest.approx(
        expected, rel=1e-3, abs=0
    )


def test_dynamic_tanh_is_accurate_at_every_scale():
    magnitudes = torch.logspace(-30, 30, 100_001)
    x = torch.stack([magnitudes, -magnitudes, torch.linspace(-12, 12, len(magnitudes))])[None]
    y = make_norm("dyt", 3, alpha_init=1.0)(x)
    torch.testing.assert_close(y, x.double().tanh().float(), rtol=5e-7, atol=0)
    assert y.abs().max() == 1


@parametrize_kind
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_kernels_propagate_non_finite_values(kind, value):
    x = create_random_input(kind, SHAPE)
    x.view(-1)[40] = value
    layer = create_random_layer(kind, SHAPE)
    with use_reference_only():
        expected = layer(x).isnan()
    assert expected.any() or (kind, value) == ("dyt", float("inf"))  # tanh(inf) is 1.
    assert torch.equal(~layer(x).isfinite(), expected)


@pytest.mark.parametrize("kind", FUSED_KINDS[:-1])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::2, 1:, ::3],
        lambda x: x[:, :19].transpose(2, 3),
        lambda x: x[:1, :19].expand(3, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, 3:22],
    ],
)
def test_kernels_accept_any_strides(kind, view):
    x = view(create_random_input(kind, (3, 38, 6, 9)))
    assert_matches_reference(create_random_layer(kind, x.shape), x)


@parametrize_kind
def test_backward_accepts_expanded_gradient(kind):
    layer, x = (
        create_random_layer(kind, SHAPE),
        create_random_input(kind, SHAPE, channels_last=True),
    )
    layer_copy = deepcopy(layer)
    expanded = run_training_pass(layer, x, torch.ones(()).expand_as(x))
    assert_tensors_close(
        expanded, run_training_pass(layer_copy, x, torch.ones_like(x)), tolerance=0
    )


@parametrize_kind
@parametrize_layout
@pytest.mark.parametrize("shape", [(37, 21, 17, 19), (1, 40, 70, 61), (9, 3, 70, 61)], ids=str)
def test_kernels_are_independent_of_thread_count(kind, channels_last, shape):
    layer, x = create_random_layer(kind, shape), create_random_input(kind, shape, channels_last)
    grad_y, run_results = torch.randn_like(x), []
    for thread_count in 1, 3:
        with use_torch_threads(thread_count):
            run_results.append(run_training_pass(deepcopy(layer), x, grad_y))
    assert_tensors_close(*run_results, tolerance=0)
    assert_matches_reference(layer, x)


@parametrize_kind
def test_forward_saves_only_input_and_statistics(kind):
    shape, saved = (4, 64, 16, 16), []
    x = create_random_input(kind, shape, channels_last=True).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        create_random_layer(kind, shape)(x)
    other_tensors = [t for t in saved if t.data_ptr() != x.data_ptr()]
    assert len(other_tensors) == len(saved) - 1
    assert sum(t.nbytes for t in other_tensors) < 0.07 * x.nbytes


def create_layer_function(kind, channels_last):
    shape = 2, 4, 3, 3
    layer = create_random_layer(kind, shape).double()
    names, parameters = zip(*layer.named_parameters(), strict=True)
    x = create_random_input(kind, shape, channels_last, torch.float64).requires_grad_()

    def call_layer(x, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), x)

    return call_layer, (x, *parameters)


@pytest.mark.slow
@parametrize_kind
@parametrize_layout
def test_backward_passes_gradcheck(kind, channels_last):
    call_layer, inputs = create_layer_function(kind, channels_last)
    assert gradcheck(call_layer, inputs, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(call_layer, inputs, fast_mode=True)


@parametrize_kind
def test_double_backward_supports_shared_layer(kind):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE).requires_grad_()

    def compute_penalty_gradients():
        (grad_x,) = torch.autograd.grad(layer(layer(x).sin()).sin().sum(), x, create_graph=True)
        grads = torch.autograd.grad(grad_x.square().sum(), [x, *layer.parameters()])
        return dict(enumerate(grads))

    with use_reference_only():
        expected = compute_penalty_gradients()
    assert_tensors_close(compute_penalty_gradients(), expected, 1e-3)


@pytest.mark.parametrize("kind", FUSED_KINDS[1:])
def test_layers_support_function_transforms(kind):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE)
    per_sample_grads = torch.vmap(torch.func.grad(lambda row: layer(row[None]).square().sum()))(x)
    assert_tensors_close(
        {"x": per_sample_grads},
        {"x": run_training_pass(layer, x, 2 * layer(x).detach())["x"]},
        1e-4,
    )


@parametrize_layout
@pytest.mark.parametrize("per_sample", [False, True])
def test_compute_moments_matches_reference(channels_last, per_sample):
    x, run_results = create_random_input("js_batch", SHAPE, channels_last).requires_grad_(), []
    for moments in functional.compute_moments, reference.compute_moments:
        mean, var = moments(x, per_sample)
        run_results.append([mean, var, *torch.autograd.grad((mean.sin() * var).sum(), x)])
    torch.testing.assert_close(*run_results)


@parametrize_kind
@parametrize_layout
@pytest.mark.parametrize("restore", [torch.Tensor.contiguous, torch.Tensor.double])
def test_backward_accepts_converted_saved_input(kind, channels_last, restore):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE, channels_last)
    grad_y, layer_copy = torch.randn_like(x), deepcopy(layer)
    hooks = lambda t: t, lambda t: restore(t) if t.shape == x.shape else t
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        actual = run_training_pass(layer, x, grad_y)
    assert_tensors_close(actual, run_training_pass(layer_copy, x, grad_y), tolerance=0)
