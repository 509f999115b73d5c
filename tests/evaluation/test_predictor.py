import threading

import pytest
import torch
from torch import nn

from jsnorm.evaluation import predictor as predictor_module
from jsnorm.evaluation.folding import fold_model
from jsnorm.evaluation.fusion import FusedConv
from jsnorm.evaluation.predictor import Predictor
from jsnorm.kernels._compat import use_ieee_float32
from jsnorm.kernels.self_check import collect_fallbacks
from jsnorm.models.classifier import Classifier, build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.tasks.image_classification.task import ImageClassification
from tests.support.resnet26_gn import ResNet26GN
from tests.support.threads import use_torch_threads

TASK = ImageClassification((32, 32, 3), 10)
IMAGES = torch.randint(256, (70, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
X = IMAGES.permute(0, 3, 1, 2).contiguous() / 255


@pytest.fixture(autouse=True)
def _use_seeded_float32():
    torch.manual_seed(0)
    with use_ieee_float32(), torch.no_grad():
        yield


def perturb_statistics(model):
    for name, values in model.state_dict().items():
        if values.ndim == 1:
            values.add_(torch.rand_like(values) / 4 - 0.1 * ("var" not in name))
    return model.eval()


def predict_logits(network):
    return Predictor(Classifier(network, (32, 32)).eval(), TASK, 16).predict_logits(IMAGES.numpy())


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("resnet20", "js_batch"),
        ("resnet18", "batch"),
        ("wrn28_2", "batch"),
        ("simple_cnn", "r_layer"),
        ("user_model", "group"),
    ],
)
def test_fold_model_fuses_every_convolution_and_preserves_output(name, norm, device):
    is_user_model = name == "user_model"
    model = (
        Classifier(ResNet26GN(), (32, 32))
        if is_user_model
        else build_classifier(name, ModelOptions())
    )
    model.swap_norms(norm, {})
    x = X[:3].to(device)
    folded = fold_model(perturb_statistics(model).to(device), x, torch.float32)
    torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)
    called = [folded.get_submodule(n.target) for n in folded.graph.find_nodes(op="call_module")]
    assert sum(isinstance(m, FusedConv) for m in called) == sum(
        isinstance(m, nn.Conv2d) for m in model.modules()
    )
    if name.startswith("resnet"):
        assert not any(hasattr(module, "running_mean") for module in called)


class IrregularNetwork(nn.Module):
    def __init__(self, feature):
        super().__init__()
        self.feature = feature
        self.conv, self.norm = nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4)
        self.head = nn.Linear(256, 10)
        if feature == "hook":
            self.norm.register_forward_hook(lambda _, __, y: y * 2)
        if feature == "computed weight":
            with torch.enable_grad():
                nn.utils.spectral_norm(self.conv)(X[:1])

    def forward(self, x):
        y = self.norm(self.conv(x))
        if self.feature == "branch" and y.sum() != 0:
            y = -y
        if self.feature == "alias":  # Tracing reads this as `other = other + 1`.
            other = y
            other += 1
        if self.feature == "broadcast":
            y = y + x[:, :1, :1, :1]
        flat = y.view(y.size(0), -1) if self.feature == "view" else y.relu().flatten(1)
        return self.head(flat)


@pytest.mark.parametrize(
    "feature", ["hook", "computed weight", "branch", "alias", "broadcast", "view"]
)
def test_predictor_matches_irregular_model(feature):
    network = perturb_statistics(IrregularNetwork(feature))
    torch.testing.assert_close(predict_logits(network), network(X), rtol=1e-4, atol=1e-5)


def test_fold_model_supports_view():
    network = perturb_statistics(IrregularNetwork("view"))
    torch.testing.assert_close(fold_model(network, X[:2], torch.float32)(X), network(X))


def add_backend_error(monkeypatch, error):
    def fold_with_error(*arguments):
        folded = fold_model(*arguments)
        folded.register_forward_hook(lambda _, __, logits: logits + error)
        return folded

    monkeypatch.setattr(predictor_module, "fold_model", fold_with_error)


def test_predictor_recomputes_more_samples_after_larger_error(monkeypatch):
    """The margins exceed the default threshold, but not the one that the observed error sets."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    network[1].weight.zero_()
    network[1].bias.copy_(torch.tensor([1 + 1.5e-4, 1, *[0] * 8]))
    error = torch.tensor([8e-5, *[0] * 9])
    add_backend_error(monkeypatch, error)
    assert torch.equal(predict_logits(network), network(X))


def test_predictor_recomputes_low_margins(monkeypatch):
    """The backend's error exceeds the margin between the two largest logits."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    network[1].weight.zero_()
    network[1].bias.copy_(torch.tensor([1 + 1e-5, 1, *[0] * 8]))
    error = torch.tensor([0, 2e-5, *[0] * 8])
    add_backend_error(monkeypatch, error)
    assert predict_logits(network).argmax(1).tolist() == [0] * len(IMAGES)


def test_predictor_distributes_batches_and_restores_thread_count():
    network = perturb_statistics(IrregularNetwork("broadcast"))
    threads = set()
    network.head.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    with use_torch_threads(2):
        logits = predict_logits(network)
        assert torch.get_num_threads() == 2
    assert threads - {threading.current_thread()}
    torch.testing.assert_close(logits, network(X), rtol=1e-4, atol=1e-5)


def test_predictor_halves_batch_size_when_out_of_memory():
    class MemoryLimitedLinear(nn.Linear):
        def forward(self, x):
            if len(x) > 8:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(x.flatten(1))

    network = MemoryLimitedLinear(3072, 10)
    torch.testing.assert_close(predict_logits(network), torch.cat([network(x) for x in X.split(8)]))


@pytest.mark.parametrize("norm", ["batch", "group", "instance", "r_layer", "js_layer"])
def test_predictor_keeps_folded_backend_and_reference_classes(norm, device):
    model = build_classifier("resnet20", ModelOptions())
    model.swap_norms(norm, {})
    model = perturb_statistics(model).to(device)
    # Enough for half precision on a GPU.
    images = torch.randint(256, (2100 if device.type == "cuda" else 40, 32, 32, 3)).byte()
    expected = model(images.to(device).permute(0, 3, 1, 2).contiguous() / 255).cpu()
    predictor = Predictor(model, TASK, 200)
    logits = predictor.predict_logits(images.numpy())
    assert isinstance(predictor.backend.forward, torch.fx.GraphModule)
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    tolerance = 2e-2 if device.type == "cuda" else 1e-4
    torch.testing.assert_close(
        logits, expected, rtol=0, atol=tolerance * float(expected.abs().max())
    )


@pytest.mark.parametrize(
    ("feature", "reason"), [("branch", "TraceError"), ("alias", "relative error"), ("view", None)]
)
def test_predictor_records_fallback_reason(feature, reason):
    with collect_fallbacks() as fallbacks:
        predict_logits(perturb_statistics(IrregularNetwork(feature)))
    assert list(fallbacks) == ["folded_inference"] * bool(reason)
    assert reason is None or reason in fallbacks["folded_inference"]
