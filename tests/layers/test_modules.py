"""The layers behave as PyTorch's modules do."""

import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn

from jsnorm import (
    DynamicTanh,
    JSBatchNorm1d,
    JSBatchNorm2d,
    JSBatchNorm3d,
    JSLayerNorm,
    RLayerNorm,
    make_norm,
)
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.norms import get_norm, list_norms
from jsnorm.kernels.reference import shrink_statistics
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_matches_reference,
    assert_tensors_close,
    create_random_input,
    create_random_layer,
    run_training_pass,
    use_reference_only,
)

KINDS = [norm.name for norm in list_norms()]
SHAPE = 4, 16, 5, 6
LAYER_TYPES = [JSBatchNorm2d, JSLayerNorm, RLayerNorm, DynamicTanh]


@pytest.mark.parametrize("kind", KINDS)
def test_norm_supports_backward_deepcopy_and_pickle(kind):
    layer, x = make_norm(kind, 16), create_random_input(kind, SHAPE)
    layer(x).relu_().square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
    assert layer.weight.shape == layer.bias.shape == (16,)
    assert get_norm(kind).uses_batch_statistics == ("running_mean" in layer.state_dict())
    for duplicate in deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        with torch.inference_mode():
            assert torch.equal(duplicate.eval()(x), layer.eval()(x))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "layer"])
def test_norm_channels_last_equals_channels_first(kind):
    x = create_random_input(kind, SHAPE)
    y = make_norm(kind, 16, channels_last=True)(x.movedim(1, -1).contiguous())
    assert y.is_contiguous()
    torch.testing.assert_close(y.movedim(-1, 1), make_norm(kind, 16)(x))


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
def test_norm_preserves_memory_format(layer_type):
    y = layer_type(16)(create_random_input("", SHAPE, channels_last=True))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
def test_norm_supports_affine_false(layer_type):
    x, layer = create_random_input("", SHAPE), layer_type(16, affine=False)
    assert layer.weight is layer.bias is None
    torch.testing.assert_close(layer(x), layer_type(16)(x))
    assert_matches_reference(layer, x)


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_norm_accepts_empty_and_meta_input(layer_type):
    assert layer_type(16)(torch.empty(0, 16, 3, 3)).shape == (0, 16, 3, 3)
    assert layer_type(16, device="meta")(torch.empty(SHAPE, device="meta")).shape == SHAPE


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_norm_supports_bfloat16_weights_and_autocast(kind):
    x = create_random_input(kind, SHAPE, dtype=torch.bfloat16)
    assert_matches_reference(create_random_layer(kind, SHAPE).bfloat16(), x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_reference(create_random_layer(kind, SHAPE), x + 100)


@pytest.mark.parametrize("use_reference", [False, True])
@pytest.mark.parametrize("momentum", [None, 0, 0.3])
def test_js_batch_norm_tracks_shrunk_statistics(momentum, use_reference):
    layer = JSBatchNorm2d(16, momentum=momentum)
    mean, var = torch.zeros(16), torch.ones(16)
    for step in 1, 2, 3:
        x = create_random_input("", SHAPE)
        with use_reference_only() if use_reference else torch.no_grad():
            layer(x)
        rate = 1 / step if momentum is None else momentum
        mean = mean.lerp(shrink_statistics(x.mean((0, 2, 3))), rate)
        var = var.lerp(shrink_statistics(x.var((0, 2, 3))), rate)
    expected = {"running_mean": mean, "running_var": var, "num_batches_tracked": torch.tensor(3)}
    torch.testing.assert_close(dict(layer.named_buffers()), expected)


def test_js_batch_norm_equals_batch_norm_in_evaluation():
    layer, baseline = create_random_layer("js_batch", SHAPE), nn.BatchNorm2d(16)
    x = create_random_input("", SHAPE)
    layer(x)
    baseline.load_state_dict(layer.state_dict())
    assert torch.equal(layer.eval()(x), baseline.eval()(x))


def test_js_batch_norm_shrinks_in_evaluation_without_running_statistics():
    layer, x = JSBatchNorm2d(16, track_running_stats=False), create_random_input("", SHAPE)
    assert torch.equal(layer.eval()(x), JSBatchNorm2d(16)(x))


def test_js_batch_norm_skips_update_when_tracking_is_disabled():
    layer = JSBatchNorm2d(16)
    layer.track_running_stats = False
    layer(create_random_input("", SHAPE))
    torch.testing.assert_close(layer.state_dict(), JSBatchNorm2d(16).state_dict())


def test_r_layer_norm_selects_axes_from_spatial_dims():
    x = torch.randn(2, 8, 8)
    torch.testing.assert_close(RLayerNorm(8, lambda_init=0)(x), nn.LayerNorm(8)(x))
    with use_reference_only():
        along_length = RLayerNorm(8, lambda_init=0, spatial_dims=1)(x)
    torch.testing.assert_close(along_length, nn.InstanceNorm1d(8)(x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (JSBatchNorm1d(4), (1, 4)),
        (JSBatchNorm2d(4), (1, 4, 1, 1)),
        (JSBatchNorm2d(4), (2, 5, 3, 3)),
        (JSBatchNorm2d(4).eval(), (2, 5, 3, 3)),
        (JSBatchNorm3d(4), (2, 4, 3, 3)),
        (JSLayerNorm(4), (8, 4)),
        (JSLayerNorm(4), (8, 4, 1, 1)),
        (JSLayerNorm(4, channels_last=True), (8, 4, 3)),
        (RLayerNorm(4), (4,)),
        (RLayerNorm(4), (8, 4, 9)),
        (RLayerNorm(4), (8, 4, 1, 1)),
        (RLayerNorm(4), (8, 3, 3, 4)),
        (RLayerNorm(4), (1, 4, 2, 2, 2, 2)),
        (RLayerNorm(4, spatial_dims=1), (8, 4, 3, 3)),
        (DynamicTanh(4), (8, 1, 3, 3)),
    ],
)
def test_norm_rejects_invalid_shape(layer, shape):
    with pytest.raises(ValueError, match=type(layer).__name__) as error:
        layer(torch.randn(shape))
    assert str(shape) in str(error.value)


def test_norm_rejects_integer_input():
    with pytest.raises(InvalidInputError, match="uint8"):
        RLayerNorm(4)(torch.ones(2, 4, 3, 3, dtype=torch.uint8))


def create_model_with_all_layers():
    return nn.Sequential(
        JSBatchNorm2d(16, momentum=None),
        RLayerNorm(16),
        make_norm("js_batch", 6, channels_last=True),
        JSLayerNorm(16),
        DynamicTanh(16),
        nn.Flatten(1, 2),
        RLayerNorm(6),
    )


def test_symbolic_trace_records_each_layer_as_one_call():
    model, x = create_model_with_all_layers().eval(), create_random_input("", SHAPE)
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes][1:-1] == ["call_module"] * len(model)
    assert torch.equal(traced(x), model(x))


@pytest.mark.slow
def test_compile_produces_one_graph():
    model, x, output_gradient = (
        create_model_with_all_layers(),
        create_random_input("", SHAPE),
        torch.randn(4, 80, 6),
    )
    expected = run_training_pass(deepcopy(model), x, output_gradient)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_tensors_close(run_training_pass(model, x, output_gradient), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_export_supports_dynamic_batch_size(training):
    model, batch = (
        create_model_with_all_layers().train(training),
        {0: torch.export.Dim("batch", min=2)},
    )
    example = create_random_input("", SHAPE)
    exported = torch.export.export(deepcopy(model), (example,), dynamic_shapes=[batch]).module()
    x = create_random_input("", (7, *SHAPE[1:]))
    torch.testing.assert_close(exported(x), model(x), atol=1e-4, rtol=1e-4)


def test_load_restores_model_pickled_by_released_version():
    # The file is `torch.save` of the same model at ff85254, with timm's BatchNormAct2d replaced by
    # js_layer as its first layer.
    actual = torch.load(Path(__file__).with_name("released_model.pt"), weights_only=False)
    expected = nn.Sequential(
        nn.Sequential(JSLayerNorm(4), nn.ReLU()),
        JSBatchNorm2d(4, eps=0.1),
        make_norm("js_batch", 5, channels_last=True),
        JSLayerNorm(4, 0.2),
        RLayerNorm(4, 0.3, 0.4),
        DynamicTanh(4, 0.6),
    )
    x = torch.randn(2, 4, 3, 5)
    for actual_layer, expected_layer in zip(actual, expected, strict=True):
        assert torch.equal(actual_layer(x), expected_layer(x))
