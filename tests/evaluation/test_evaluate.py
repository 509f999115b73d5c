import threading
from base64 import b64decode
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.core.errors import InvalidInputError, JsnormError
from jsnorm.data.importers.detection import import_data
from jsnorm.data.suite import Suite
from tests.support.resnet26_gn import load_resnet26_gn

CELL = {"corruptions": ["contrast"], "severities": [3], "images": (10, 70)}


def build_network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 5, 4), norm(8), nn.ReLU()
    return nn.Sequential(*stem, nn.Flatten(), nn.Dropout(), nn.Linear(392, 10))


def load_cell():
    suite = Suite("digits")
    images = torch.tensor(suite.images("test", "contrast", 3, 10, 70))
    return images.permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(suite.labels("test", 10, 70))


def assert_scores(row, logits, labels):
    correct = np.unpackbits(np.frombuffer(b64decode(row.correct), np.uint8))[: len(labels)]
    assert correct.tolist() == (logits.argmax(1) == labels).tolist()
    assert row.accuracy == correct.mean()
    assert row.nll == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)


def test_evaluate_scores_module_on_suite_images(device):
    model, (x, labels) = build_network(), load_cell()
    table = jsnorm.evaluate(model, "digits", **CELL, mean=0.5, std=[0.2, 0.3, 0.4], device=device)
    assert table[["method", "corruption", "severity", "images", "origin"]].values.tolist() == [
        ["Sequential", "clean", 0, 60, "clean"],
        ["Sequential", "contrast", 3, 60, "generated"],
    ]
    standardized = (x - 0.5) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    assert_scores(table.iloc[1], model.eval()(standardized), labels)


def test_evaluate_preserves_model_and_random_state(device):
    model = build_network().to(device)
    model[0].eval().requires_grad_(False)
    before, random_state = deepcopy(model), torch.get_rng_state()
    with torch.inference_mode():
        jsnorm.evaluate(model, "digits", **CELL, adapt=["none", "batch_stats", "tent"])
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [False, False, True, True, True, True]
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("adapt", "lr"), [("batch_stats", 0), ("tent", 0.05)])
def test_evaluate_adaptation_matches_published_procedure(adapt, lr, device):
    model, (x, labels) = build_network().eval(), load_cell()
    options = {"adapt": adapt, "adapt_batch_size": 25, "tent_lr": 0.05, "device": device}
    row = jsnorm.evaluate(model, "digits", **CELL, **options, name="mine").iloc[1]

    model[1].running_mean = model[1].running_var = None
    optimizer, batch_logits = torch.optim.Adam(model[1].parameters(), lr), []
    for batch in x.split(25):
        batch_logits.append(model(batch))
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=batch_logits[-1]).entropy().mean().backward()
        optimizer.step()
    assert (row.method, row.adapt_batch_size) == (f"mine+{adapt}", 25)
    assert_scores(row, torch.cat(batch_logits), labels)


def test_evaluate_ignores_callers_autocast():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(256, 10)
    )
    requested = {"images": (0, 40), "adapt": ["none", "batch_stats"]}
    expected = jsnorm.evaluate(model, "digits", "clean", **requested)
    with torch.autocast("cpu", torch.bfloat16):
        assert jsnorm.evaluate(model, "digits", "clean", **requested).equals(expected)


def test_evaluate_resets_adapter_for_each_cell():
    def evaluate_cells(*corruptions):
        options = CELL | {"corruptions": corruptions, "adapt_batch_size": 16, "tent_lr": 0.05}
        table = jsnorm.evaluate(build_network(), "digits", **options, adapt=["tent", "none"])
        return table.sort_values(["corruption", "method"], ignore_index=True)

    assert evaluate_cells("contrast", "gaussian_noise").equals(
        evaluate_cells("gaussian_noise", "contrast")
    )


def test_evaluate_omits_batch_stats_without_batch_statistics():
    model = build_network(lambda channels: nn.GroupNorm(2, channels))
    table = jsnorm.evaluate(model, "digits", **CELL, adapt=["none", "batch_stats", "tent"])
    assert table.adapt.tolist() == ["none", "tent"] * 2


def test_evaluate_accepts_unpicklable_float64_module():
    model, (x, labels) = build_network().double(), load_cell()
    model.lock = threading.Lock()
    row = jsnorm.evaluate(model, "digits", np.array(["contrast"]), range(3, 4), images=(10, 70))
    assert_scores(row.iloc[1], model.eval()(x.double()), labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corruptions": ["contrsat"]}, "'contrast'"),
        ({"corruptions": []}, "empty"),
        ({"severities": [6]}, "severities.0.*5"),
        ({"images": (0, 501)}, "500"),
        ({"adapt": "tnet"}, "'tent'"),
        ({"mean": [125, 123, 114]}, "divide"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"model": build_network().state_dict()}, "nn.Module, not"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(3072, 7))}, "10 classes"),
        ({"model": build_network(nn.Identity), "adapt": "tent"}, "has none"),
    ],
)
def test_evaluate_rejects_invalid_argument(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.evaluate(**{"model": build_network(), "dataset": "digits"} | CELL | arguments)


def test_evaluate_accepts_precomputed_corruptions_without_clean_images(home, tmp_path):
    x, labels = load_cell()
    (directory := tmp_path / "mine-C").mkdir()
    images = (x * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.save(directory / "contrast.npy", np.concatenate([images] * 5))
    np.save(directory / "labels.npy", labels.repeat(5).numpy())
    import_data(directory, name="mine")
    table = jsnorm.evaluate(build_network(), "mine", "contrast", 2, adapt=["none", "batch_stats"])
    assert table.corruption.tolist() == ["contrast"] * 2
    assert_scores(table.iloc[0], build_network().eval()(x), labels)


def test_evaluate_accepts_clean_as_corruption():
    for requested, expected in ("clean", ["clean"]), (["contrast", "clean"], ["clean", "contrast"]):
        assert (
            jsnorm.evaluate(build_network(), "digits", requested, 3).corruption.tolist() == expected
        )


def test_evaluate_rejects_non_finite_output():
    model = build_network()
    model[1].running_var.fill_(-1)
    with pytest.raises(JsnormError, match="not finite for 60 samples of clean"):
        jsnorm.evaluate(model, "digits", **CELL)


@pytest.mark.slow
def test_evaluate_reproduces_published_resnet26_error(shared, cifar10_folder, home):
    import_data(cifar10_folder)
    model = load_resnet26_gn(shared / "data" / "checkpoints" / "resnet26_gn.pt")
    table = jsnorm.evaluate(model, "cifar10", "clean")
    assert table.accuracy.tolist() == [(10_000 - 917) / 10_000]
