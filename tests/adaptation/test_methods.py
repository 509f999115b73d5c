"""Each adapter against a plain loop over the same batches."""

from base64 import b64decode
from collections import OrderedDict
from copy import deepcopy
from itertools import batched, product

import numpy as np
import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.adaptation.base import SourceModel, create_adapter
from jsnorm.adaptation.eta import compute_similarity_limit
from jsnorm.checkpoints.extraction import read_weights
from jsnorm.checkpoints.weights import load_weights_strictly
from jsnorm.core.errors import DivergenceError, InvalidInputError
from jsnorm.core.registries.norms import list_norms
from jsnorm.data.catalog import get_dataset_info
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.base import create_task
from tests.adaptation.plain_loops import run_plain_loop, run_sar
from tests.adaptation.recording import find_indices, record_episodes

ORDERS = "shuffled", "dataset", "by_class", "dirichlet"
CORRUPTIONS = "gaussian_noise", "contrast"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
METHODS = [{"kind": kind} for kind in ("batch_stats", "tent", "eta", "sar")]
PRIOR = {"kind": "batch_stats", "prior": 16}
VARIED_METHODS = [
    PRIOR,
    {"kind": "tent", "optimizer": "sgd", "lr": 0.01, "steps": 2},
    {"kind": "eta", "optimizer": "sgd", "lr": 0.02, "entropy_limit": 0.6, "similarity_limit": 0.6},
    {"kind": "sar", "lr": 0.02, "reset_threshold": 0.1},
]


def assert_equal_to_plain_loop(model, dataset, method, severity, mean=0.0, std=1.0, **options):
    """Compare each image's correctness and each cell's NLL. `method` may have `shrink`."""
    cells, suite = (CORRUPTIONS, severity), jsnorm.Suite(dataset)
    adapt = {key: value for key, value in method.items() if key != "shrink"}
    table = jsnorm.evaluate(model, dataset, *cells, adapt=adapt, mean=mean, std=std, **options)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
    episodes = record_episodes(dataset, *cells, **options)
    assert len(episodes) == (2 if options["stream"]["reset"] == "never" else 3)
    batches = [*episode for episode in episodes]
    outputs = [*run_plain_loop(model, [(x - mean) / std for x in e], **method) for e in episodes]
    cell_batches = batched(zip(batches, outputs, strict=True), len(batches) // 3, strict=True)
    for row, pairs in zip(table.itertuples(), cell_batches, strict=True):
        inputs, logits = zip(*pairs, strict=True)
        images = suite.images("test", row.corruption, row.severity, 0, row.images)
        logits = torch.cat(logits)[np.argsort(find_indices(inputs, images))]
        labels = torch.tensor(suite.labels("test", 0, row.images))
        correct = np.unpackbits(np.frombuffer(b64decode(row.correct), np.uint8))[: row.images]
        assert correct.tolist() == (logits.argmax(1) == labels).tolist()
        assert row.nll == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), 2e-3)


@pytest.fixture(scope="module")
def resnet20(shared, cifar10_folder, tmp_path_factory):
    records = np.fromfile(cifar10_folder / "test_batch.bin", np.uint8).reshape(-1, 3073)[:200]
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    path = tmp_path_factory.mktemp("data") / "cifar-sample.npz"
    np.savez(path, test_images=images, test_labels=records[:, 0])
    jsnorm.import_data(path)
    model = build_model("resnet20", ModelOptions(10, (32, 32)))
    state = read_weights(shared / "data" / "checkpoints" / "resnet20-12fca82f.th").state
    load_weights_strictly(model, state, "resnet20")
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:sar")
@pytest.mark.parametrize(
    ("method", "batch_size", "order"),
    [
        (method, batch_size, ORDERS[index % len(ORDERS)])
        for index, (method, batch_size) in enumerate(product([*METHODS, PRIOR], [1, 8, 200]))
    ],
    ids=str,
)
def test_adapter_equals_plain_loop_on_a_real_checkpoint(resnet20, method, batch_size, order):
    options = {"images": (0, {1: 8, 8: 24, 200: 200}[batch_size]), "adapt_batch_size": batch_size}
    stream = {"order": order, "reset": "never"}
    assert_equal_to_plain_loop(
        resnet20, "cifar-sample", method, 5, MEAN, STD, stream=stream, **options
    )


@pytest.mark.filterwarnings("ignore:sar")
@pytest.mark.parametrize("method", VARIED_METHODS, ids=lambda method: method["kind"])
@pytest.mark.parametrize(
    ("order", "reset", "batch_size"),
    [*zip(ORDERS, ["cell", "never"] * 2, [1, 8, 8, 1], strict=True)],
)
def test_adapter_equals_plain_loop_in_each_stream(
    trained_network, method, order, reset, batch_size
):
    options = {"images": (0, 12 + 4 * batch_size), "adapt_batch_size": batch_size, "seed": 3}
    stream = {"order": order, "reset": reset}
    assert_equal_to_plain_loop(trained_network, "digits", method, 2, stream=stream, **options)


def test_js_batch_shrinks_the_batch_statistics_before_mixing(trained_network):
    def shrink(values):
        return values * (1 - (len(values) - 2) * values.var(correction=0) / values.square().sum())

    jsnorm.replace_norms(model := deepcopy(trained_network), "js_batch", torch.rand(2, 3, 32, 32))
    options = {"images": (0, 20), "adapt_batch_size": 8, "stream": {"reset": "cell"}}
    assert_equal_to_plain_loop(model, "digits", PRIOR | {"shrink": shrink}, 2, **options)


def test_sar_reports_its_resets(trained_network):
    options = {"images": (0, 80), "adapt_batch_size": 8}
    with pytest.warns(UserWarning, match="sar: The adapter restored the source weights"):
        table = jsnorm.evaluate(trained_network, "digits", "clean", adapt="sar", **options)
    [batches], resets = record_episodes("digits", "clean", **options), []
    run_sar(trained_network, batches, resets=resets)
    assert table.attrs["traces"]["clean with sar"]["reset_count"] == len(resets)


def test_sar_freezes_the_top_layers_by_default():
    layers = {"conv": nn.Conv2d(3, 4, 4, 4), "layer1": nn.GroupNorm(2, 4)}
    layers |= {"layer4": nn.GroupNorm(2, 4), "flat": nn.Flatten(), "fc": nn.Linear(256, 10)}
    adapt = ["sar", {"kind": "sar", "freeze_top": False}]
    model = nn.Sequential(OrderedDict(layers))
    table = jsnorm.evaluate(model, "digits", "clean", images=(0, 4), adapt=adapt)
    assert list(table.attrs["adapted_layers"].values()) == [["layer1"], ["layer1", "layer4"]]


def test_similarity_limit_has_the_published_values_and_passes_confident_predictions():
    limits = list(map(compute_similarity_limit, [10, 100, 1000, 21_000]))
    assert limits == pytest.approx([0.4, 0.1, 0.05, 0.05])
    assert all(compute_similarity_limit(count) > 0.999 * count**-0.5 for count in range(2, 1001))


@pytest.mark.slow
@pytest.mark.parametrize("norm", [norm.name for norm in list_norms()])
def test_gradient_adapters_learn_with_every_norm(trained_network, norm):
    model = deepcopy(trained_network)
    if norm != "batch":
        jsnorm.replace_norms(model, norm, torch.rand(2, 3, 32, 32))
    filters = {"tent": {}, "eta": {"entropy_limit": 1}, "sar": {"entropy_limit": 1}}
    filters["sar"]["reset_threshold"] = 0
    adapt = [{"kind": kind, "lr": lr} | filters[kind] for kind in filters for lr in (0, 0.1)]
    table = jsnorm.evaluate(
        model, "digits", "clean", images=(0, 4), adapt=adapt, adapt_batch_size=1
    )
    frozen, learning = table.nll[::2].to_numpy(), table.nll[1::2].to_numpy()
    np.testing.assert_allclose(frozen, frozen[0], 1e-5)
    assert (abs(learning - frozen) > 1e-4).all()


@pytest.mark.parametrize("method", VARIED_METHODS, ids=lambda method: method["kind"])
@pytest.mark.parametrize("dataset", ["toy-scenes", "solids"])
def test_adapter_equals_plain_loop_in_other_tasks(dataset, method):
    torch.manual_seed(0)
    task = create_task(get_dataset_info(dataset))
    if task.has_masks:
        layers = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Conv2d(6, task.class_count, 1)
    else:
        stem = nn.Conv1d(task.sample_shape[0], 6, 1), nn.BatchNorm1d(6), nn.Flatten()
        layers = *stem, nn.BatchNorm1d(18), nn.Linear(18, task.class_count)
    layers[-1].weight.data *= 8
    model = task.wrap_network(nn.Sequential(*layers), ((0, 0, 0), (1, 1, 1))).eval()
    samples = torch.tensor(jsnorm.Suite(dataset).images("test", "clean", 0, 0, 12))
    batches, spec = task.preprocess_inputs(samples).split(4), EvaluateSpec(adapt=method)
    adapter = create_adapter(spec.adapt[0], SourceModel(model, task), spec)
    adapter.reset_state()
    actual = list(map(adapter.predict_and_update, batches))
    torch.testing.assert_close(
        actual, run_plain_loop(model, batches, **method), atol=1e-3, rtol=1e-3
    )
    assert not torch.allclose(actual[-1], run_plain_loop(model, batches, "batch_stats")[-1], 1e-3)


def test_batch_of_one_is_rejected_where_a_layer_has_no_variance():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10), nn.BatchNorm1d(10))
    options = {"images": (0, 4), "adapt_batch_size": 1}
    for method in METHODS:
        with pytest.raises(InvalidInputError, match=r"batch size 1 .* '2' receives one value"):
            jsnorm.evaluate(model, "digits", "clean", adapt=method, **options)
    assert_equal_to_plain_loop(model, "digits", PRIOR, 2, stream={"reset": "cell"}, **options)


class RenamedNorm(nn.Module):
    """BatchNorm with other buffer names. In training, it scales the variance by `scale`."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.register_buffer("center", torch.full((4,), 0.1))
        self.register_buffer("spread", torch.full((4,), 0.5))

    def forward(self, x):
        mean, var = self.center, self.spread
        if self.training:
            var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            self.center.lerp_(mean.detach(), 0.1)
            self.spread.lerp_(var.detach(), 0.1)
            var = self.scale * var
        return (x - mean[:, None, None]) / (var[:, None, None] + 1e-5).sqrt()


def test_prior_mixes_a_users_batch_norm_unless_it_has_other_statistics():
    def evaluate_nll(norm):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), norm, nn.Flatten(), nn.Linear(256, 10))
        return jsnorm.evaluate(model, "digits", "clean", images=(0, 8), adapt=PRIOR).nll[0]

    reference = nn.BatchNorm2d(4, affine=False)
    reference.running_mean.fill_(0.1)
    reference.running_var.fill_(0.5)
    assert evaluate_nll(RenamedNorm(1)) == pytest.approx(evaluate_nll(reference), 1e-5)
    with pytest.raises(InvalidInputError, match="omit the prior"):
        evaluate_nll(RenamedNorm(2))


def test_collapse_is_a_result_but_a_diverged_model_is_an_error(trained_network):
    @jsnorm.register_adapter("overflow")
    def create_overflowing_adapter(model):
        factors = iter([1, float("inf")])
        return lambda inputs: model(inputs) * next(factors)

    options = {"images": (0, 40), "adapt_batch_size": 20}
    with pytest.warns(UserWarning, match="plugin/overflow: The adaptation collapsed"):
        table = jsnorm.evaluate(
            trained_network, "digits", "clean", adapt="plugin/overflow", **options
        )
    first_half = jsnorm.evaluate(trained_network, "digits", "clean", images=(0, 20))
    assert table.nll[0] == pytest.approx((first_half.nll[0] + np.log(10)) / 2, 1e-4)
    assert table.attrs["traces"]["clean with plugin/overflow"]["non_finite_count"] == 20
    (diverged := deepcopy(trained_network))[0].weight.data.fill_(float("nan"))
    with pytest.raises(DivergenceError):
        jsnorm.evaluate(diverged, "digits", "clean", adapt="tent", **options)
