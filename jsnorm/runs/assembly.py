"""Build a run's model and sampler from its plan."""

import json
from typing import Any

import torch

from jsnorm.core.registries.models import get_model
from jsnorm.core.settings import Settings
from jsnorm.data.suite import Suite
from jsnorm.layers.replacement import SwapReport
from jsnorm.models.base import TaskModel
from jsnorm.models.options import ModelOptions
from jsnorm.runs.identity import list_training_corruptions
from jsnorm.schemas.records import CLEAN
from jsnorm.spec.plan import RunPlan
from jsnorm.tasks.base import Indices, Task
from jsnorm.training.sampler import BatchSampler
from jsnorm.training.trainer import seed_everything


def build_initial_model(
    plan: RunPlan, task: Task, settings: Settings
) -> tuple[TaskModel, SwapReport]:
    """Initialize on the CPU and before swapping norms, so the weights depend only on the seed."""
    assert plan.train
    assert plan.norm
    options = ModelOptions(
        class_count=task.class_count,
        input_size=plan.train.input_size,
        offline=settings.offline,
        **_get_builder_options(plan),
    )
    seed_everything(plan.seed, 0, torch.device("cpu"))
    model = task.build_model(plan.model, options)
    return model, model.swap_norms(plan.norm.kind, plan.norm.options)


def _get_builder_options(plan: RunPlan) -> dict[str, Any]:
    assert plan.train
    return {
        "dropout": plan.train.dropout * plan.train.regularization,
        "stochastic_depth": plan.train.stochastic_depth * plan.train.regularization,
        "pretrained": plan.pretrained,
    }


def build_sampler(
    plan: RunPlan, task: Task, suite: Suite, indices: Indices | None = None
) -> BatchSampler:
    assert plan.train
    train, bounds = plan.train, plan.train.images or (0, None)
    cells = [
        [(corruption, s) for s in ([0] if corruption == CLEAN else train.severities)]
        for corruption in list_training_corruptions(train.model_dump())
    ]
    versions = [[suite.images(train.split, *cell, *bounds) for cell in row] for row in cells]
    targets = suite.map_targets(train.split, CLEAN, 0, *bounds)
    moved_targets = {
        index: suite.map_targets(train.split, corruption, severity, *bounds)
        for index, (corruption, severity) in enumerate([*row for row in cells])
        if suite.moves_targets(train.split, corruption)
    }
    return BatchSampler(
        versions, targets, train, plan.seed, task.random_value_count, indices, moved_targets
    )


def describe_weights(plan: RunPlan, task: Task, model: TaskModel) -> str:
    """Return the metadata of the weights file: the JSON settings that rebuild `model`."""
    assert plan.norm
    return json.dumps(
        {
            "model": plan.model,
            "norm": {"kind": plan.norm.kind, **plan.norm.options},
            **task.describe_model(model),
            **_get_builder_options(plan),
            "transform_input": plan.pretrained and get_model(plan.model).has_transform_input,
        }
    )
