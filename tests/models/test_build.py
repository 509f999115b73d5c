import pytest
import torch
from torch import nn

from jsnorm.core.errors import DataMissingError, InvalidInputError, NotInstalledError
from jsnorm.core.registries.models import list_models
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.models.build import build_model
from jsnorm.models.classifier import build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.models.residual import StochasticDepth

# In millions, as the papers and the usual implementations state them for ten classes.
PARAMETER_COUNTS = {
    "simple_cnn": 1.07,
    "resnet18": 11.17,
    "resnet20": 0.27,
    "resnet32": 0.46,
    "resnet44": 0.66,
    "resnet56": 0.85,
    "resnet110": 1.73,
    "wrn16_4": 2.75,
    "wrn16_8": 10.96,
    "wrn28_2": 1.47,
    "wrn28_10": 36.48,
    "wrn40_2": 2.24,
}


@pytest.mark.parametrize(
    "name", [model.name for model in list_models() if model.task == DEFAULT_TASK]
)
def test_build_model_has_published_size_and_accepts_other_image_size(name):
    with torch.device("meta"):
        assert (
            round(sum(p.numel() for p in build_model(name).parameters()) / 1e6, 2)
            == PARAMETER_COUNTS[name]
        )
        model = build_model(name, ModelOptions(class_count=7, image_size=(45, 64)))
        assert model(torch.empty(2, 3, 45, 64)).shape == (2, 7)


def test_simple_cnn_matches_published_architecture():
    model = build_model("simple_cnn")
    stages = [(model.conv1, model.norm1), (model.conv2, model.norm2)]
    features = [layer for stage in stages for layer in (*stage, nn.ReLU(), nn.MaxPool2d(2))]
    reference = nn.Sequential(*features, nn.Flatten(), model.fc1, nn.ReLU(), model.fc2)
    x = torch.rand(4, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(model(x), reference(x))
    gradients = [
        torch.autograd.grad(m(x).square().sum(), model.conv1.weight) for m in (model, reference)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_stochastic_depth_drops_samples_and_preserves_mean():
    torch.manual_seed(0)
    drop, x = StochasticDepth(0.25), torch.ones(4000, 2, 1, 1)
    y = drop(x)
    assert torch.equal(y[:, 0], y[:, 1])
    assert (y == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert y.mean() == pytest.approx(1, abs=0.03)
    assert drop.eval()(x) is x


@pytest.mark.parametrize("name", ["resnet110", "wrn40_2"])
def test_build_model_bounds_output_scale_of_deep_network(name):
    torch.manual_seed(0)
    model, outputs = build_model(name), []
    last_stage = model.layer3 if name == "resnet110" else model.block3
    last_stage.register_forward_hook(lambda _, __, y: outputs.append(y))
    model(torch.randn(16, 3, 8, 8))
    assert 0.3 < outputs[0].std() < 1.5


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("torchvision/resnet81", {}, InvalidInputError, "torchvision/resnet18"),
        ("torchvision/ssd300_vgg16", {}, InvalidInputError, "unknown model"),
        ("resnet20", {"pretrained": True}, InvalidInputError, "no pretrained"),
        ("simple_cnn", {"stochastic_depth": 0.1}, InvalidInputError, "no residual blocks"),
        ("torchvision/mnasnet0_5", {"stochastic_depth": 0.1}, InvalidInputError, "no stochastic"),
        (
            "torchvision/mnasnet0_5",
            {"pretrained": True, "offline": True},
            DataMissingError,
            "save https",
        ),
    ],
)
def test_build_model_rejects_unsupported_options(
    name, options, error, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(error, match=message):
        build_model(name, ModelOptions(**options))


def test_build_model_loads_pretrained_weights_except_head(tmp_path, monkeypatch):
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    pretrained_state = models.shufflenet_v2_x0_5().state_dict()
    file_name = models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(pretrained_state, tmp_path / "hub" / "checkpoints" / file_name)
    options = ModelOptions(pretrained=True, offline=True)
    state = build_model("torchvision/shufflenet_v2_x0_5", options).state_dict()
    assert [k for k in state if not torch.equal(state[k], pretrained_state[k])] == [
        "fc.weight",
        "fc.bias",
    ]


def test_build_model_adds_dropout_to_torchvision_model():
    model = build_model("torchvision/shufflenet_v2_x0_5", ModelOptions(dropout=0.5))
    x = torch.rand(2, 3, 32, 32)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_build_classifier_resizes_input_for_fixed_size_timm_model():
    pytest.importorskip("timm")
    model = build_classifier(
        "timm/vit_tiny_patch16_224", ModelOptions(class_count=7, stochastic_depth=0.1)
    )
    assert model.swap_norms("dyt", {}).swapped
    assert (model.input_size, model(model.create_example_input()).shape) == (224, (2, 7))
    assert build_classifier("timm/test_resnet", ModelOptions()).input_size is None
    with pytest.raises(InvalidInputError, match="timm/test_vit"):
        build_model("timm/test_vti")


@pytest.mark.parametrize("name", ["timm/test_vti", "timm/resnet18.a1_in1kk", "plugin/absent"])
def test_build_model_reports_unknown_name_as_not_installed(name):
    with pytest.raises(NotInstalledError, match="unknown model"):
        build_model(name)


def uses_random_numbers(model):
    """Run one training step's forward pass, and return whether it advanced the generator."""
    generator_state = torch.get_rng_state()
    with torch.no_grad():
        model.train()(model.create_example_input())
    return not torch.equal(generator_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "name",
    [
        "timm/rexnet_100",
        "timm/ghostnet_050",
        "timm/fasternet_t1",
        "timm/swin_tiny_patch4_window7_224",
        "timm/vit_relpos_small_patch16_224",
        "torchvision/efficientnet_b0",
    ],
)
def test_build_classifier_clears_default_dropout_and_stochastic_depth(name):
    assert not uses_random_numbers(build_classifier(name, ModelOptions()))


@pytest.mark.parametrize("option", ["dropout", "stochastic_depth"])
def test_build_classifier_keeps_requested_timm_rate(option):
    assert uses_random_numbers(build_classifier("timm/test_resnet", ModelOptions(**{option: 0.3})))


@pytest.mark.parametrize(("image_size", "input_size"), [((224, 224), 64), ((20, 50), 32)])
def test_classifier_resizes_as_torchvision(image_size, input_size):
    from torchvision.transforms.v2 import Resize

    options = ModelOptions(image_size=image_size)
    model = build_classifier("simple_cnn", options, input_size=input_size)
    images = torch.rand(2, 3, *image_size)
    torch.testing.assert_close(model.preprocess_inputs(images), Resize([input_size] * 2)(images))


def test_build_classifier_uses_statistics_of_pretrained_weights(tmp_path, monkeypatch):
    from torchvision import models

    # The meta device avoids allocating 120 million parameters.
    with torch.device("meta"):
        published = models.efficientnet_v2_l().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    with torch.device("meta"):
        model = build_classifier("torchvision/efficientnet_v2_l", ModelOptions(pretrained=True))
    assert model.statistics == ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
