"""Edge cases of replacing the norms of third-party models."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torchvision.models.convnext import LayerNorm2d
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from jsnorm import JSBatchNorm2d, JSLayerNorm, NothingSwapped, RLayerNorm, make_norm, replace_norms
from jsnorm.core.registries.norms import list_norms

KINDS = [norm.name for norm in list_norms()]
PER_SAMPLE_KINDS = [norm.name for norm in list_norms() if norm.is_per_sample]


@pytest.fixture
def x():
    return torch.randn(4, 16, 5, 6) + torch.randn(16, 1, 1)


def randomize_state(norm, x):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    norm(x)
    return norm


def test_replace_norms_round_trip_preserves_state(x):
    model = nn.Sequential(randomize_state(nn.BatchNorm2d(16, eps=1e-3, momentum=None), x)).eval()
    before, state = model(x), deepcopy(model.state_dict())
    for kind, layer_type in ("js_batch", JSBatchNorm2d), ("batch", nn.BatchNorm2d):
        assert replace_norms(model, kind).swapped == ["0"]
        assert type(model[0]) is layer_type
        assert (model[0].eps, model[0].momentum, model[0].training) == (1e-3, None, False)
        torch.testing.assert_close(model.state_dict(), state)
        assert torch.equal(model(x), before)


def test_replace_norms_options_override_inherited_values():
    model = nn.Sequential(nn.BatchNorm2d(4, eps=1e-3, momentum=0.5))
    replace_norms(model, "batch", momentum=0.25)
    assert (model[0].eps, model[0].momentum) == (1e-3, 0.25)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["BatchNormAct2d", "GroupNormAct", "LayerNormAct2d"])
def test_replace_norms_preserves_timm_activation_and_dropout(name, kind, x):
    timm = pytest.importorskip("timm")
    groups = {"num_groups": 4} if name == "GroupNormAct" else {}
    old = getattr(timm.layers, name)(16, **groups, act_layer=nn.SiLU)
    old.drop = nn.Dropout(1.0)
    model = nn.Sequential(old)
    replace_norms(model, kind, x, **({} if kind == "dyt" else {"eps": 1e-4}))
    assert model(x).abs().max() == 0
    assert {"0.weight", "0.bias"} <= set(model.state_dict())

    old.drop.p = 0
    options = {} if kind == "dyt" else {"eps": 1e-4}
    if kind == "group":
        options["groups"] = groups.get("num_groups")
    expected = nn.functional.silu(make_norm(kind, 16, **options)(x))
    for duplicate in model, deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(duplicate(x), expected)
    if kind != "instance":
        replace_norms(model, "instance", x, eps=1e-5)
        torch.testing.assert_close(model(x), nn.functional.silu(nn.InstanceNorm2d(16)(x)))


@pytest.mark.parametrize("kind", PER_SAMPLE_KINDS)
def test_replace_norms_skips_single_position_for_per_sample_kinds(kind, x):
    model = nn.Sequential(
        nn.BatchNorm2d(16),
        nn.AdaptiveAvgPool2d(1),
        nn.BatchNorm2d(16),
        nn.Flatten(),
        nn.BatchNorm1d(16),
        nn.LayerNorm(16),
    )
    report = replace_norms(model, kind, x[:1])
    assert report.swapped == ["0"]
    assert list(report.left) == ["2", "4", "5"]
    assert "(1, 16, 1, 1)" in report.left["2"]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "layer"])
@pytest.mark.parametrize("shape", [(3, 16, 16), (3, 16, 16, 16)])
def test_replace_norms_preserves_layer_norm_layout(kind, shape):
    model, x = nn.Sequential(nn.LayerNorm(16)), torch.randn(shape)
    replace_norms(model, kind, x)
    if kind == "r_layer" and len(shape) == 3:
        expected = RLayerNorm(16)(x)
    else:
        norm = make_norm(kind, 16, spatial_dims=len(shape) - 2)
        expected = norm(x.movedim(-1, 1)).movedim(1, -1)
    torch.testing.assert_close(model(x), expected)
    assert model(x).is_contiguous()


def test_replace_norms_treats_layer_norm_2d_as_channels_first():
    model, x = nn.Sequential(LayerNorm2d(8, eps=1e-6)), torch.randn(2, 8, 8, 8)
    replace_norms(model, "js_layer", x)
    torch.testing.assert_close(model(x), JSLayerNorm(8, 1e-6)(x))


@pytest.mark.parametrize("kind", ["r_layer", "js_layer", "dyt", "js_batch"])
def test_replace_norms_disables_fused_transformer_path(kind):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(3, 5, 8)
    example = {"src": x, "src_key_padding_mask": torch.arange(5).expand(3, 5) > 3}
    assert len(replace_norms(model, kind, example).swapped) == 4
    with_gradients = model(**example)
    with torch.no_grad():
        torch.testing.assert_close(model(**example), with_gradients)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("kind", ["js_layer", "instance", "group", "r_layer"])
def test_replace_norms_keeps_sequence_first_samples_independent(kind):
    block = nn.TransformerEncoderLayer(8, 2, 16)
    model = nn.TransformerEncoder(block, 1, nn.LayerNorm(8), enable_nested_tensor=False).eval()
    x = torch.randn(5, 3, 8)
    assert len(replace_norms(model, kind, x).swapped) == 3
    torch.testing.assert_close(model(x)[:, :1], model(x[:, :1]), atol=1e-4, rtol=1e-4)


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_replace_norms_reports_unsupported_layers(x):
    layers = {
        "unfreeze": FrozenBatchNorm2d(16),
        "process group": nn.SyncBatchNorm(16),
        "forward method of this Doubled": Doubled(16),
        "LocalResponseNorm": nn.LocalResponseNorm(2),
        "several axes": nn.LayerNorm([5, 6]),
        "pruning": prune.identity(nn.BatchNorm2d(16), "weight"),
    }
    model = nn.Sequential(*layers.values(), Conv2dNormActivation(16, 4), JSBatchNorm2d(4))
    report = replace_norms(model, "js_batch", x)
    assert (report.swapped, report.already) == (["6.1"], ["7"])
    assert list(model)[:6] == list(layers.values())
    for expected_text, reason in zip(layers, report.left.values(), strict=True):
        assert expected_text in reason


def test_replace_norms_raises_if_no_layer_is_replaced():
    with pytest.raises(NothingSwapped, match="no norm layer"):
        replace_norms(nn.Linear(2, 2), "js_batch")
    with pytest.raises(NothingSwapped, match="itself"):
        replace_norms(nn.BatchNorm1d(2), "js_batch")
    with pytest.raises(NothingSwapped, match="example_input"):
        replace_norms(nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2)), "r_layer")
    with pytest.raises(NothingSwapped, match="1 already") as error:
        replace_norms(nn.Sequential(nn.BatchNorm2d(2)), "batch")
    assert error.value.report.already == ["0"]
    assert pickle.loads(pickle.dumps(error.value)).report == error.value.report


@pytest.mark.parametrize("kind", KINDS)
def test_replace_norms_preserves_absent_and_zero_parameters(kind, x):
    model = nn.Sequential(*(nn.RMSNorm(6, elementwise_affine=flag) for flag in (True, False)))
    model.append(nn.InstanceNorm2d(16, affine=True) if kind != "instance" else nn.GroupNorm(2, 16))
    nn.init.zeros_(model[2].weight)
    assert len(replace_norms(model, kind, x).swapped) == 3
    assert model[0].bias is model[1].weight is model[1].bias is None
    assert model(x).abs().max() == 0
    model[:2](x.requires_grad_()).square().sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_replace_norms_preserves_sharing_device_freezing_and_hooks():
    shared, tied, frozen = (nn.BatchNorm2d(4) for _ in range(3))
    tied.weight, hooked_modules = shared.weight, []
    frozen.requires_grad_(False).eval().register_forward_hook(
        lambda module, *_: hooked_modules.append(module)
    )
    model = nn.Sequential(shared, nn.Sequential(shared), shared, tied, frozen)
    model.to("meta", torch.float64)
    tied.weight = shared.weight
    assert replace_norms(model, "r_layer").swapped == ["0", "3", "4"]
    assert model[0] is model[1][0] is model[2]
    assert model[0].weight is model[3].weight is shared.weight
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float64)}
    assert (model[0].training, model[4].training) == (True, False)
    assert model[0].noise_lambda.requires_grad
    assert not model[4].noise_lambda.requires_grad
    model(torch.empty(2, 4, 3, 3, device="meta", dtype=torch.float64))
    assert hooked_modules == [model[4]]


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux, self.pooled, self.unused = (nn.BatchNorm2d(16) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.main(nn.functional.dropout(x, training=True))
        return self.aux(x) + self.pooled(x.mean((2, 3), keepdim=True)) if self.training else x


def test_replace_norms_finds_training_only_layers_without_side_effects(x):
    model, state = WithAuxiliaryHead(), torch.get_rng_state()
    report = replace_norms(model, "r_layer", x[:1])
    assert report.swapped == ["main", "aux"]
    assert "one position" in report.left["pooled"]
    assert "never reaches" in report.left["unused"]
    assert torch.equal(torch.get_rng_state(), state)
    assert model.calls == model.pooled.num_batches_tracked == 0
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert replace_norms(WithAuxiliaryHead(), "js_batch", x).left == {}


def test_replace_norms_preserves_model_if_example_input_fails():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 9))
    with pytest.raises(RuntimeError):
        replace_norms(model, "r_layer", torch.randn(2, 3, 4, 4))
    assert type(model[0]) is nn.BatchNorm2d
    assert model.training
    assert not model[0]._forward_pre_hooks


def test_replace_norms_treats_one_group_as_layer_norm():
    model = nn.Sequential(nn.GroupNorm(1, 4), nn.GroupNorm(2, 4))
    report = replace_norms(model, "layer")
    assert (report.already, report.swapped) == (["0"], ["1"])
