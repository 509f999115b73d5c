from contextlib import closing

import pytest
import torch

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import JsnormError
from jsnorm.core.settings import Settings
from jsnorm.data.suite import Suite
from jsnorm.runs.assembly import build_initial_model, build_sampler
from jsnorm.tasks.base import create_task
from jsnorm.training import sampler
from jsnorm.training.resume import ResumeStore
from jsnorm.training.trainer import Trainer
from tests.support.runner import build_tiny_plan

RANDOMIZED = {"train.dropout": 0.3, "train.augment": ["crop", "flip"], "train.batch_size": 8}


@pytest.fixture
def create_trainer(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings, suite = Settings(artifact_url=str(tmp_path)), Suite("digits")

    task = create_task(suite.info)

    def create_for_plan(plan):
        model, _ = build_initial_model(plan, task, settings)
        trainer = Trainer(model, build_sampler(plan, task, suite), plan, task, device)
        return trainer, (ResumeStore(Artifacts(settings), "run", [], "key"), lambda *_: None)

    return create_for_plan


def train_alone(trainer, arguments):
    with closing(trainer.start_training(*arguments)) as training:
        while training.run_steps(1000):
            pass


def assert_identical(actual, expected):
    assert actual.curves == expected.curves
    states = actual.model.state_dict(), expected.model.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_run_steps_interleaved_runs_match_solo_runs(create_trainer, device):
    changes = [{}, {"norms": "js_batch"}, {"train.epochs": 3}]
    if device.type == "cuda":
        changes += [{"model": "resnet20", "norms": kind} for kind in ("r_layer", "group")]
    plans = [build_tiny_plan(RANDOMIZED | change, seed) for seed, change in enumerate(changes)]
    grouped = [create_trainer(plan) for plan in plans]
    trainings = active = [trainer.start_training(*arguments) for trainer, arguments in grouped]
    while active := [training for training in active if training.run_steps()]:
        torch.rand(3, device=device)
    for training in trainings:
        training.close()
    for plan, (actual, _) in zip(plans, grouped, strict=True):
        expected, arguments = create_trainer(plan)
        train_alone(expected, arguments)
        assert len(expected.curves) == plan.train.epochs
        assert_identical(actual, expected)


def test_run_steps_is_unaffected_by_diverged_and_cancelled_runs(create_trainer):
    plans = [
        build_tiny_plan(RANDOMIZED),
        build_tiny_plan({"train.optimizer": "sgd", "train.lr": 1e6}),
        build_tiny_plan(seed=2),
    ]
    trainers = [create_trainer(plan) for plan in plans]
    healthy, diverging, cancelled = (
        trainer.start_training(*arguments) for trainer, arguments in trainers
    )
    healthy.run_steps(2)
    with closing(cancelled):
        cancelled.run_steps(2)

    def finish_training(training):
        with closing(training):
            while training.run_steps():
                pass

    with pytest.raises(JsnormError, match="diverged"):
        finish_training(diverging)
    finish_training(healthy)
    expected, arguments = create_trainer(plans[0])
    train_alone(expected, arguments)
    assert_identical(trainers[0][0], expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_keep_on_device_yields_the_same_batches(monkeypatch):
    monkeypatch.setattr(sampler, "UPLOAD_BYTES", 20_000)
    plan = build_tiny_plan({"train.corruptions": ["contrast"], "train.include_clean": True})
    suite = Suite("digits")
    source, device = build_sampler(plan, create_task(suite.info), suite), torch.device("cuda:0")
    expected = list(source.iterate_epoch(1, device))
    with source.keep_on_device(device):
        monkeypatch.delattr(sampler.BatchSampler, "_gather_samples")
        torch.testing.assert_close(list(source.iterate_epoch(1, device)), expected, rtol=0, atol=0)
