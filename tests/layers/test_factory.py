import pytest
import torch
from torch import nn

from jsnorm import make_norm, read_layers, replace_norms
from jsnorm.core.errors import InvalidInputError, NotInstalledError
from jsnorm.core.registries.norms import get_norm, list_norms


@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
def test_make_norm_builds_default_layer_from_stored_options(kind):
    stored = get_norm(kind).options().model_dump()
    actual, expected = make_norm(kind, 16, **stored), make_norm(kind, 16)
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("jsbatch", {}, "'js_batch'"),
        ("plugin/absent", {}, "plugin/absent"),
        ("r_layer", {"lambda": 0.1}, "'lambda_init'"),
        ("r_layer", {"lambda_init": float("nan")}, "lambda_init"),
        ("batch", {"eps": 0}, "eps"),
        ("group", {"groups": 0}, "groups"),
        ("batch", {"spatial_dims": 4}, "spatial_dims"),
    ],
)
def test_make_norm_rejects_invalid_arguments(kind, options, message):
    with pytest.raises(InvalidInputError, match=message):
        make_norm(kind, 8, **options)


@pytest.mark.parametrize(
    ("channels", "requested", "expected"), [(64, None, 8), (12, None, 6), (64, 32, 32)]
)
def test_make_norm_selects_group_count_that_divides_channels(channels, requested, expected):
    assert make_norm("group", channels, groups=requested).num_groups == expected


class Scaled(nn.Module):
    def __init__(self, channels, power=1):
        super().__init__()
        self.power, self.act = power, nn.Softsign()
        self.weight = nn.Parameter(torch.rand(channels))

    def forward(self, x):
        return self.act((x.movedim(1, -1) * self.weight).movedim(-1, 1) ** self.power)


@pytest.fixture
def _install_plugin(tmp_path, monkeypatch):
    info = tmp_path / "scaled-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: scaled\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[jsnorm.norms]\nscaled = {__name__}:Scaled\n")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("_install_plugin")
def test_replace_norms_installs_plugin_with_layout_and_activation():
    timm = pytest.importorskip("timm")
    assert make_norm("plugin/scaled", 3, power=2).power == 2
    with pytest.raises(NotInstalledError, match="installed: plugin/scaled"):
        make_norm("plugin/scale", 3)

    model = nn.Sequential(timm.layers.BatchNormAct2d(3), nn.LayerNorm(5), nn.BatchNorm2d(3))
    x, state = torch.randn(2, 3, 4, 5), torch.get_rng_state()
    assert replace_norms(model, "plugin/scaled", x, power=3).swapped == ["0", "1", "2"]
    assert torch.equal(torch.get_rng_state(), state)
    first_output = nn.functional.softsign(x**3).relu()
    torch.testing.assert_close(model[:2](x), nn.functional.softsign(first_output**3))
    assert [record.type for record in read_layers(model)] == ["Scaled"] * 3
