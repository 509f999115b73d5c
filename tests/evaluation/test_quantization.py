"""When the predictor multiplies 16-bit integers, and that its classes stay the model's."""

from unittest.mock import patch

import pytest
import torch
from timm.models.convnext import ConvNeXt
from timm.models.levit import Levit
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional
from torchvision.models import SwinTransformer

from jsnorm.evaluation import quantization
from jsnorm.evaluation.discontinuities import has_discontinuity
from jsnorm.evaluation.predictor import Predictor
from jsnorm.kernels.cpu import int16_linear
from jsnorm.kernels.self_check import collect_fallbacks
from jsnorm.models.classifier import Classifier, build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.tasks.image_classification.task import ImageClassification

IMAGES = torch.randint(256, (40, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
X = IMAGES.permute(0, 3, 1, 2) / 255
LEVIT = {
    "num_classes": 10,
    "embed_dim": (128,),
    "key_dim": 16,
    "depth": (3,),
    "num_heads": (4,),
    "stem_type": "s8",
}


@pytest.fixture(autouse=True)
def _enable_quantization(monkeypatch):
    monkeypatch.setattr(int16_linear, "is_faster_than_float32", lambda: True)
    monkeypatch.setattr(quantization, "MIN_MULTIPLICATIONS_PER_SAMPLE", 100_000)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def create_transformer(**options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 2}
    return VisionTransformer(num_classes=10, **sizes | options)


def create_convolutional_network():
    convolution = nn.Conv2d(3, 64, 7, padding=3)
    return nn.Sequential(
        convolution, nn.Flatten(2), nn.Linear(1024, 16), nn.Flatten(), nn.Linear(1024, 10)
    )


class Bottleneck(nn.Module):
    """Has 1x1 convolutions whose outputs are also residuals, or are changed in place."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 70, 2, 2), nn.Linear(70, 10)
        self.convolutions = nn.ModuleList(nn.Conv2d(70, 70, 1) for _ in range(4))
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x):
        first, second, third, fourth = self.convolutions
        x = first(self.stem(x))
        x = (second(x) + x).relu()
        y = fourth(third(self.activation(x)).relu())
        return self.head((y + x).relu().amax((2, 3)))


def predict_logits(network, images=IMAGES, **task_attributes):
    task = ImageClassification((32, 32, 3), 10)
    vars(task).update(task_attributes)
    predictor = Predictor(Classifier(network, (32, 32)).eval(), task, 16)
    return predictor.predict_logits(images.numpy()), predictor.backend


@pytest.mark.parametrize(
    ("create_network", "layer_count"),
    [
        # The last block's projection and perceptron receive one token, and stay in float32.
        (create_transformer, 4),
        (lambda: create_transformer(act_layer=nn.ReLU, qkv_bias=False, global_pool="avg"), 8),
        (lambda: ConvNeXt(3, 10, depths=(1,) * 4, dims=(64,) * 4, patch_size=1), 4),
        (lambda: create_transformer(embed_dim=42), 4),
        (lambda: Levit(32, **LEVIT), 9),
        (lambda: Levit(32, use_conv=True, **LEVIT), 9),
        (Bottleneck, 3),
        (create_convolutional_network, 0),
    ],
)
def test_linear_layers_are_quantized_where_they_dominate(create_network, layer_count):
    network = create_network()
    for name, parameter in network.named_parameters():
        if name.endswith(("gamma", "bn.weight")):
            parameter.fill_(1)
    logits, backend = predict_logits(network)
    assert backend.name == ("int16_inference" if layer_count else "folded_inference")
    types = [type(layer) for layer in backend.forward.modules()]
    assert types.count(quantization.Int16Linear) == layer_count
    expected = network(X)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3 * expected.abs().max())


class Sort(nn.Module):
    def forward(self, x):
        return x.sort(1).values


class Encoder(nn.Module):
    """Has linear layers that tracing does not reach."""

    def __init__(self, feature):
        super().__init__()
        self.feature, self.stem, self.head = feature, nn.Conv2d(3, 40, 4, 4), nn.Linear(40, 10)
        self.layer = nn.TransformerEncoderLayer(40, 2, 90, activation="gelu", batch_first=True)
        self.weight, self.bias = nn.Parameter(torch.randn(40, 40) / 6), nn.Parameter(torch.ones(40))

    def forward(self, x):
        # A mask keeps the attention layer from being expanded.
        x = self.layer(self.stem(x).flatten(2).mT, torch.eye(64))
        if "untraceable" in self.feature:
            x = torch.stack([x[index] for index in range(len(x))])
        if "pruning" in self.feature:
            x = x.gather(1, x[..., :1].topk(8, 1).indices.expand(-1, -1, 40))
        if self.feature == "threshold":
            x = x * (x > 1)
        if self.feature == "branch" and x.sum():
            x = -x
        if self.feature == "computed bias":
            x = functional.linear(x, weight=self.weight, bias=self.bias * x.mean(1, keepdim=True))
        if self.feature == "computed weight":
            x = functional.linear(x, self.weight * 2, self.bias)
        return self.head(x.mean(1))


@pytest.mark.parametrize(
    ("create_network", "kernel_call_count"),
    [
        # The attention layer has two projections, and the perceptron is one call if it is traced.
        (lambda: Encoder("plain"), 3),
        (lambda: Encoder("untraceable"), 4),
        (lambda: Encoder("computed bias"), 4),
        (lambda: Encoder("computed weight"), 3),
        # Each block has two projections in an opaque function, and a perceptron in the graph.
        (lambda: SwinTransformer([4, 4], 48, [2], [2], [4, 4], num_classes=10), 6),
    ],
)
def test_untraced_linear_layers_are_quantized(create_network, kernel_call_count):
    network = create_network()
    logits, backend = predict_logits(network)
    assert backend.name == "int16_inference"
    with patch.object(int16_linear, "forward", wraps=int16_linear.forward) as kernel:
        backend.forward(X)
        expected = network(X)
    assert kernel.call_count == kernel_call_count
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize("feature", ["pruning", "untraceable pruning", "threshold", "branch"])
def test_model_with_discrete_decisions_stays_in_float32(feature):
    network = Encoder(feature)
    with collect_fallbacks() as fallbacks:
        logits, backend = predict_logits(network)
    assert backend.dtype is torch.float32
    assert "int16_inference" not in fallbacks
    torch.testing.assert_close(logits, network(X))


@pytest.mark.parametrize("norm", ["batch", "js_batch", "js_layer", "r_layer", "dyt", "group"])
def test_only_discrete_decisions_rule_out_float16(norm, device):
    model, x = build_classifier("resnet20", ModelOptions()), X[:2].to(device)
    model.swap_norms(norm, {})
    assert not has_discontinuity(model.to(device).eval(), x)
    assert has_discontinuity(nn.Sequential(model, Sort()), x)


@pytest.mark.parametrize("layer", [Sort(), nn.Threshold(0.5, 0), nn.Hardshrink()], ids=repr)
def test_graph_with_discrete_decisions_stays_in_float32(layer):
    """Tracing does not enter PyTorch's layers."""
    network = create_transformer(global_pool="avg")
    assert predict_logits(network)[1].name == "int16_inference"
    network.norm_pre = layer
    assert predict_logits(network)[1].name == "folded_inference"


def test_task_without_reduced_precision_stays_in_float32():
    _, backend = predict_logits(create_transformer(), allows_reduced_precision=False)
    assert backend.name == "folded_inference"


def test_near_ties_are_recomputed_in_float32():
    """The images differ in one value, and each has nearly equal logits for two classes."""
    images, network = IMAGES[:1].repeat(40, 1, 1, 1), create_transformer().eval()
    images[:, 0, 0, 0] = torch.arange(40)
    x = images.permute(0, 3, 1, 2) / 255
    for parameter in network.parameters():
        parameter.normal_(0, 0.3)
    network.head.weight[1] = network.head.weight[0]
    network.head.bias[:2] = torch.tensor([5, 5.002])
    logits, backend = predict_logits(network, images)
    assert backend.name == "int16_inference"
    assert (logits - network(x)).abs().max() < 3e-6 < (backend.forward(x) - network(x)).abs().mean()


def test_large_rounding_error_falls_back_to_float32():
    """One huge feature sets the step size of its block, although no weight uses it."""
    network = create_transformer()
    network.blocks[0].norm2.bias[0] = 1e6
    network.blocks[0].mlp.fc1.weight[:, 0] = 0
    with collect_fallbacks() as fallbacks:
        logits, backend = predict_logits(network)
    assert backend.name == "folded_inference"
    assert "relative error" in fallbacks["int16_inference"]
    torch.testing.assert_close(logits, network(X))
