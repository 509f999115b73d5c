"""Tuning with real training."""

import numpy as np
import pytest
import torch

import jsnorm
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.validation import split_indices
from jsnorm.runs import execution
from jsnorm.schemas.tuning import ValidationSplit
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides
from jsnorm.spec.plan import plan_job
from tests.support.runner import TINY_SPEC, build_tiny_plan
from tests.support.service import create_tiny_spec

pytestmark = pytest.mark.slow


def test_tuning_run_never_trains_on_validation_samples(run, monkeypatch):
    samplers, build_sampler = [], execution.build_sampler

    def record_sampler(*arguments):
        samplers.append(build_sampler(*arguments))
        return samplers[-1]

    monkeypatch.setattr(execution, "build_sampler", record_sampler)
    plan = build_tiny_plan({"train.images": [0, 40], "train.batch_size": 8})
    plan.validation, plan.evaluate.images = ValidationSplit(), None
    assert {cell.images for cell in run(plan).cells} == {8}
    suite = jsnorm.Suite("digits")
    training, _ = split_indices(suite.labels("train", 0, 40), plan.validation)
    batches = samplers[0].iterate_epoch(1, torch.device("cpu"))
    actual = np.concatenate([batch.samples.numpy() for batch in batches])
    expected = suite.images("train", "clean", 0)[training]
    assert sorted(map(np.ndarray.tobytes, actual)) == sorted(map(np.ndarray.tobytes, expected))


def test_tuned_job_survives_divergence_and_is_reused(service):
    client = service.client
    spec = create_tiny_spec(norms=["layer"], tune={"train.lr": [0.01, 1e6]})
    spec["train"]["epochs"] = 2
    job = client.submit(spec).wait()
    [method] = job.compare().methods
    assert job.summary().status == "succeeded"
    assert method.tuning.selected == {"train.lr": 0.01}
    assert [candidate.score is None for candidate in method.tuning.candidates] == [False, True]
    assert method.tuning.validation_count == 13
    assert min(method.cost.train_seconds, method.cost.evaluate_seconds) > 0

    fixed = spec | {"tune": False, "train": spec["train"] | {"optimizer": "sgd", "lr": 0.01}}
    assert client.preview(fixed).reused_runs == 2
    recomputed = client.submit(fixed | {"reuse": False}).wait()
    assert list(recomputed.results().nll) == list(job.results().nll)

    grown = spec | {"seeds": 3, "tune": {"train.lr": [0.01, 0.03]}}
    assert client.preview(grown).reused_tuning_runs == 2
    client.submit(grown).wait()
    preview = client.preview(grown | {"seeds": 4})
    assert (preview.reused_tuning_runs, preview.reused_runs, preview.trained_runs) == (4, 3, 1)


def build_tuning_plan(changes):
    spec = parse_spec(apply_overrides(TINY_SPEC, {"tune": {"train.lr": [0.01]}} | changes))
    [variant] = plan_job(spec, get_dataset_info("digits"), {}).variants
    return variant.build_tuning_plan(variant.candidates[0])


def test_clean_only_job_is_tuned_on_the_clean_cell(service):
    spec = create_tiny_spec(norms=["batch"], tune={"train.lr": [0.001, 0.01]}, tune_seeds=1)
    spec["evaluate"]["corruptions"] = "clean"
    [method] = service.client.submit(spec).wait().compare().methods
    assert method.tuning.corruptions == []
    assert all(c.score == c.job_score for c in method.tuning.candidates)


def test_continual_selection_does_not_depend_on_evaluated_corruptions(run):
    adapt, scores = {"kind": "tent", "lr": 0.05}, []
    for corruption in "contrast", "gaussian_noise":
        changes = {"adapt": adapt, "stream": {"reset": "never"}, "corruptions": corruption}
        cells = run(build_tuning_plan({f"evaluate.{k}": v for k, v in changes.items()})).cells
        scores.append({c.corruption: c.metrics for c in cells if c.corruption != corruption})
    assert len(scores[0]) == 5
    assert scores[0] == scores[1]
