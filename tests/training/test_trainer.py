import math

import pytest
import safetensors.torch
import torch
from torch import nn

from jsnorm.core.errors import JsnormError
from jsnorm.core.registries.norms import get_norm, list_norms
from jsnorm.core.settings import Settings
from jsnorm.data.suite import Suite
from jsnorm.layers.penalty import ShrinkagePenalty
from jsnorm.layers.recalibration import recalibrate
from jsnorm.models.simple_cnn import SimpleCNN
from jsnorm.runs.assembly import build_initial_model, build_sampler
from jsnorm.tasks.image_classification.augmentation import augment_images
from jsnorm.tasks.image_classification.task import ImageClassification
from jsnorm.training import resume
from jsnorm.training.trainer import derive_stream_seed
from tests.support.runner import Runner, build_tiny_plan

TASK = ImageClassification((32, 32, 3), 10)
ALL_OPTIONS = {
    "model": "resnet20",
    "norms": {"kind": "js_batch", "penalty": "lasso"},
    "train.epochs": 3,
    "train.batch_size": 4,
    "train.images": [0, 8],
    "train.augment": ["crop", "flip", "randaugment"],
    "train.dropout": 0.2,
    "train.stochastic_depth": 0.3,
    "train.corruptions": ["contrast"],
    "train.include_clean": True,
    "train.recalibrate": True,
    "reuse": False,
}


def build_model(plan):
    return build_initial_model(plan, TASK, Settings())[0]


def test_trainer_matches_reference_loop(tmp_path, device):
    settings = {"optimizer": "sgd", "lr": 0.01, "weight_decay": 0, "label_smoothing": 0.1}
    settings |= {"schedule": "linear", "warmup": 0, "mixed_precision": False}
    # Noise breaks the ties that flat images leave in max-pooling.
    settings["corruptions"] = "gaussian_noise"
    plan = build_tiny_plan({f"train.{key}": value for key, value in settings.items()})
    model, batches = build_model(plan).network, build_sampler(plan, TASK, Suite("digits"))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4)
    losses, correct_counts = [], []
    for epoch in 1, 2:
        for images, labels, _ in batches.iterate_epoch(epoch, torch.device("cpu")):
            logits = model(images.permute(0, 3, 1, 2).contiguous() / 255)
            loss = nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            correct_counts.append((logits.argmax(1) == labels).sum().item())

    run = Runner(tmp_path, str(device))
    outcome = run(plan)
    tolerance = 2e-3 if device.type == "cuda" else 2e-4  # A GPU trains in TF32.
    weights = safetensors.torch.load(run.read_weights(outcome))
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=tolerance, atol=tolerance)
    last = outcome.record.curves[1]
    assert last.loss == pytest.approx(sum(losses[2:]) / 2, rel=10 * tolerance)
    assert last.accuracy == sum(correct_counts[2:]) / 32
    assert last.lr == pytest.approx((0.005 + 0.0025) / 2)


@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
def test_trainer_starts_every_norm_from_same_weights_and_learns(kind, tmp_path, device):
    plan = build_tiny_plan({"norms": kind, "train.epochs": 5, "train.lr": 3e-4}, seed=7)
    actual, baseline = (
        build_model(plan).state_dict(),
        build_model(build_tiny_plan(seed=7)).state_dict(),
    )
    assert all(torch.equal(actual[key], baseline[key]) for key in baseline if "norm" not in key)
    record = Runner(tmp_path, str(device))(plan).record
    assert record.curves[-1].loss < min(record.curves[0].loss, math.log(10))
    assert record.swapped == ([] if kind == "batch" else ["norm1", "norm2"])
    layer = record.layers[0]
    assert (layer.noise_lambda not in (None, pytest.approx(0.01, abs=1e-7))) == (kind == "r_layer")
    assert (layer.mean_shrink is not None) == kind.startswith("js_")
    assert (layer.running_var is not None) == get_norm(kind).uses_batch_statistics


@pytest.mark.parametrize(("optimizer", "step"), [("adam", 1e-3), ("adamw", 1e-4)])
def test_trainer_scales_lambda_learning_rate(optimizer, step, tmp_path, device):
    # Adam's first step has the size of its learning rate.
    one_step = {"train.optimizer": optimizer, "train.epochs": 1, "train.batch_size": 32}
    record = Runner(tmp_path, str(device))(build_tiny_plan({"norms": "r_layer"} | one_step)).record
    assert abs(record.layers[0].noise_lambda - 0.01) == pytest.approx(step, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_trainer_defaults_train_resnet110(kind, run):
    overrides = {"train": {"epochs": 10, "input_size": 8}, "evaluate.images": [0, 500]}
    clean = run(build_tiny_plan({"model": "resnet110", "norms": kind} | overrides)).cells[0]
    assert clean.metrics["accuracy"] > 0.9


def test_trainer_is_bit_reproducible_for_seed(run):
    first, other, repeated = (
        run(build_tiny_plan(ALL_OPTIONS)),
        run(build_tiny_plan(ALL_OPTIONS, 1)),
        run(build_tiny_plan(ALL_OPTIONS)),
    )
    assert run.read_weights(first) == run.read_weights(repeated) != run.read_weights(other)
    assert first.cells == repeated.cells
    assert repeated.reused_from is None


class KilledError(BaseException):
    pass


def create_killing_callback(phase_prefix):
    def report_progress(_, phase):
        if phase.startswith(phase_prefix):
            raise KilledError

    return report_progress


@pytest.mark.parametrize(
    ("optimizer", "phase_prefix", "epoch_count"),
    [("sgd", "Epoch 2", 1), ("adamw", "Epoch 3", 2), ("sgd", "Evaluating", 3)],
)
def test_trainer_resumes_bit_identically(optimizer, phase_prefix, epoch_count, run, monkeypatch):
    monkeypatch.setattr(resume, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(resume, "MAX_TIME_FRACTION", math.inf)
    plan = build_tiny_plan(ALL_OPTIONS | {"train.optimizer": optimizer})
    with pytest.raises(KilledError):
        run(plan, create_killing_callback(phase_prefix))
    (run.directory / "damaged").mkdir()
    (run.directory / "damaged" / resume.FILE_NAME).write_bytes(b"truncated")
    resumed, uninterrupted = (
        run(plan, earlier_key_prefixes=["empty", "damaged", "runs/1"]),
        run(plan),
    )
    assert resumed.record.details["resumed_after_epoch"] == epoch_count
    assert run.read_weights(resumed) == run.read_weights(uninterrupted)
    assert (resumed.cells, resumed.record.curves) == (
        uninterrupted.cells,
        uninterrupted.record.curves,
    )
    assert [file.name for file in (run.directory / "runs/2").iterdir()] == ["weights.safetensors"]


def test_trainer_ignores_resume_point_of_other_training(run, monkeypatch):
    monkeypatch.setattr(resume, "INTERVAL_SECONDS", 0)
    with pytest.raises(KilledError):
        run(build_tiny_plan(), create_killing_callback("Epoch 2"))
    assert (
        "resumed_after_epoch"
        not in run(build_tiny_plan(seed=1), earlier_key_prefixes=["runs/1"]).record.details
    )


@pytest.mark.parametrize(
    "change",
    [
        {"norms": {"kind": "js_batch", "penalty": "ridge"}},
        {"train.augment": ["crop", "flip"]},
        {"train.dropout": 0},
        {"train.stochastic_depth": 0},
        {"train.regularization": 0.5},
        {"train.include_clean": False},
        {"train.recalibrate": False},
        {"train.input_size": 16},
    ],
    ids=str,
)
def test_trainer_option_changes_weights(change, run):
    overrides = ALL_OPTIONS | {"train.epochs": 1, "evaluate.images": [0, 2]}
    changed, baseline = (
        safetensors.torch.load(run.read_weights(run(build_tiny_plan(s))))
        for s in (overrides | change, overrides)
    )
    assert not torch.equal(changed["bn1.running_mean"], baseline["bn1.running_mean"])


def test_trainer_matches_reference_loop_with_all_options(run):
    overrides = {"optimizer": "sgd", "lr": 1e-3, "weight_decay": 0, "schedule": "constant"}
    # Noise breaks ties between the pixels of constant regions.
    overrides |= {"warmup": 0, "label_smoothing": 0.1, "corruptions": ["gaussian_noise"]}
    plan = build_tiny_plan(
        ALL_OPTIONS | {f"train.{key}": value for key, value in overrides.items()}
    )
    model, sampler = build_model(plan).train(), build_sampler(plan, TASK, Suite("digits"))
    optimizer, cpu = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), torch.device("cpu")
    expected_losses = []
    with ShrinkagePenalty(model, "lasso", plan.norm.strength) as add_penalty:
        for epoch in 1, 2, 3:
            torch.manual_seed(derive_stream_seed(plan.seed, epoch))
            losses = []
            for images, labels, random_values in sampler.iterate_epoch(epoch, cpu):
                x = augment_images(images, random_values, plan.train).permute(0, 3, 1, 2) / 255
                loss = nn.functional.cross_entropy(model(x), labels, label_smoothing=0.1)
                optimizer.zero_grad()
                add_penalty(loss).backward()
                optimizer.step()
                losses.append(loss.item())
            expected_losses.append(sum(losses) / len(losses))
    recalibrate(model, (b.samples.permute(0, 3, 1, 2) / 255 for b in sampler.iterate_epoch(0, cpu)))

    outcome = run(plan)
    assert [e.loss for e in outcome.record.curves] == pytest.approx(expected_losses, rel=1e-3)
    weights = safetensors.torch.load(run.read_weights(outcome))
    torch.testing.assert_close(weights, dict(model.network.state_dict()), rtol=5e-3, atol=1e-3)


def test_trainer_runs_all_options_without_fallback(tmp_path, device):
    record = Runner(tmp_path, str(device))(build_tiny_plan(ALL_OPTIONS)).record
    assert len({epoch.loss for epoch in record.curves}) == 3
    assert "disabled_fast_paths" not in record.details


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_trainer_reports_divergence_and_leaves_next_run_unaffected(optimizer, run):
    before = run(build_tiny_plan({"reuse": False}))
    with pytest.raises(JsnormError, match=r"diverged: .*loss.*train\.lr"):
        run(build_tiny_plan({"train.optimizer": optimizer, "train.lr": 1e6}))
    assert run(build_tiny_plan({"reuse": False})).cells == before.cells


def test_execute_run_reports_out_of_memory(run, monkeypatch):
    forward = SimpleCNN.forward

    def allocate_too_much(self, x):
        return torch.empty(2**60, dtype=torch.uint8) if self.training else forward(self, x)

    monkeypatch.setattr(SimpleCNN, "forward", allocate_too_much)
    with pytest.raises(JsnormError, match=r"out of memory on CPU.*train\.batch_size"):
        run(build_tiny_plan())
