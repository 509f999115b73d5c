import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from jsnorm import RLayerNorm, replace_norms
from jsnorm.core.registries.norms import list_norms
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.tasks.point_cloud_classification import networks
from jsnorm.tasks.point_cloud_classification.task import PointCloudClassification
from jsnorm.training.gpu_layers import get_kernel_call

MODEL_NAMES = ["pointnet", "pointnet2", "dgcnn"]


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
@pytest.mark.parametrize("name", ["pointnet", "dgcnn"])
def test_network_is_invariant_to_point_order(name, kind):
    model = PointCloudClassification((24, 3), 5).build_model(name, ModelOptions(5))
    model.swap_norms(kind, {"lambda_init": 0.5} if kind == "r_layer" else {})
    points = torch.randn(4, 24, 3, dtype=torch.float64)
    for is_training in True, False:
        network = model.network.double().train(is_training)
        with torch.no_grad():
            expected = network(points)
            torch.testing.assert_close(network(points[:, torch.randperm(24)]), expected)
        assert not torch.allclose(expected[0], expected[1], atol=1e-6)


def test_r_layer_unordered_matches_formula_and_survives_replacement():
    model = nn.Sequential(nn.BatchNorm2d(3))
    model.unordered_positions = True
    x = 3 * torch.randn(2, 3, 5, 4)
    replace_norms(model, "r_layer", x)
    del model.unordered_positions
    replace_norms(model, "r_layer", x, lambda_init=0.5)
    nn.init.normal_(model[0].weight), nn.init.normal_(model[0].bias)
    weight, bias = (p.detach().numpy()[:, None, None] for p in (model[0].weight, model[0].bias))
    mean, var = x.numpy().mean((2, 3), keepdims=True), x.numpy().var((2, 3), keepdims=True)
    expected = (x.numpy() - mean) / np.sqrt(var + 1e-5) / (1 + 0.5 * np.log1p(var))
    np.testing.assert_allclose(model(x).detach(), weight * expected + bias, atol=1e-5)
    assert get_kernel_call(model[0]) is None, "the fused kernel pools neighboring indices"
    assert get_kernel_call(RLayerNorm(3)) is not None


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_network_accepts_any_point_count_and_traces(name):
    network = build_model(name, ModelOptions(7))
    traced = torch.fx.symbolic_trace(network)  # As training on a GPU does.
    for point_count in 5, 40:
        points = torch.rand(3, point_count, 3)
        logits = network(points)
        assert logits.shape == (3, 7)
        torch.testing.assert_close(traced(points), logits)
    logits.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters() if parameter.ndim > 1)


def test_sample_farthest_points_matches_greedy_search():
    points = torch.randn(2, 30, 3, dtype=torch.float64)
    for cloud, actual in zip(points, networks.sample_farthest_points(points, 6), strict=True):
        rows = [int((cloud - cloud.mean(0)).norm(dim=1).argmax())]
        while len(rows) < 6:
            rows.append(int(torch.cdist(cloud, cloud[rows]).amin(1).argmax()))
        assert torch.equal(actual, cloud[rows])


def test_find_neighbors_replaces_points_outside_radius():
    points = torch.tensor([[[x, 1.0, 0.0] for x in (2.3, 2.0, 5.0, 2.1)]])
    assert networks.find_neighbors(points[:, 1:2], points, 4, 0.5).tolist() == [[[1, 3, 0, 1]]]


def test_dgcnn_matches_independent_logits(shared):
    directory = shared / "data" / "modelnet10"
    network = build_model("dgcnn", ModelOptions(40)).eval()
    network.load_state_dict(safetensors.torch.load_file(directory / "dgcnn_modelnet40.safetensors"))
    rows = [0, 500]
    points = np.load(directory / "modelnet10.npz")["test_points"][rows][..., [0, 2, 1]]
    with torch.no_grad():
        logits = network(torch.tensor(points).float())
    np.testing.assert_allclose(
        logits, np.load(directory / "dgcnn_test_logits.npy")[rows], atol=0.05
    )
