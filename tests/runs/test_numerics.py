"""Guard the numerics version: seeded losses and logits must equal the recorded ones.

If a change of results is intended, add a version to `NUMERICS_CHANGES` that covers the failing
cases, and record them with `python -m tests.runs.test_numerics`. That command only adds cases
under a new version; it never overwrites a record.
"""

import json
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import numpy as np
import pytest

from jsnorm.core.registries.adapters import list_adaptations
from jsnorm.core.registries.norms import list_norms
from jsnorm.runs.identity import get_numerics_version
from jsnorm.spec.train import Optimizer
from jsnorm.tasks.classification import ClassificationEvaluator
from tests.support.runner import Runner, build_tiny_plan

RECORD_PATH = Path(__file__).with_name("numerics.json")
TOLERANCE = 1e-3
"""As a fraction of the largest recorded value. It covers rounding on other CPUs."""
BASE = {
    "model": "resnet20",
    "train": {"epochs": 2, "batch_size": 8, "images": [0, 16], "optimizer": "sgd", "lr": 0.003},
    "evaluate.images": [0, 12],
    "evaluate.adapt_batch_size": 4,
}
ADAMW = {"train.optimizer": "adamw", "train.lr": 3e-4, "train.weight_decay": 5}
AUGMENTATION = {"train.augment": ["crop", "flip", "randaugment"]}
REGULARIZATION = AUGMENTATION | {"train.label_smoothing": 0.1, "train.stochastic_depth": 0.3}
UNFILTERED = {"entropy_limit": 1, "lr": 0.01}
"""An untrained model has no prediction below the default entropy limit."""
ADAMW_CASES = {
    **{f"adapter-{name}": {"evaluate.adapt": name} for name in list_adaptations()},
    "adapter-eta-unfiltered": {"evaluate.adapt": {"kind": "eta", **UNFILTERED}},
    "adapter-sar-unfiltered": {"evaluate.adapt": {"kind": "sar", **UNFILTERED}},
    "adapter-prior": {"evaluate.adapt": {"kind": "batch_stats", "prior": 4}},
    "stream-shuffled": {"evaluate.adapt": "batch_stats", "evaluate.stream": "shuffled"},
    "stream-dirichlet": {"evaluate.adapt": "batch_stats", "evaluate.stream": "dirichlet"},
    "penalty": {"norms": {"kind": "js_batch", "penalty": "ridge"}},
    "augmentation": AUGMENTATION,
    "regularization": REGULARIZATION,
    "downscaling": REGULARIZATION | {"train.input_size": 16},
}
CASES = {
    **{f"norm-{norm.name}": {"norms": norm.name} for norm in list_norms()},
    **{
        f"optimizer-{name}": {"model": "simple_cnn", "norms": "layer", "train.optimizer": name}
        | {"train.lr": 3e-4, "train.weight_decay": 5}
        for name in get_args(Optimizer)
    },
    **{name: ADAMW | changes for name, changes in ADAMW_CASES.items()},
}


def build_case_plan(name):
    plan = build_tiny_plan(deepcopy(BASE) | CASES[name])
    return plan, f"{name}, version {get_numerics_version(plan.model_dump(mode='json'))}"


def measure_case(plan, directory):
    """Return each epoch's loss, and the logits of the last image of each cell."""
    update = ClassificationEvaluator.update
    with patch.object(ClassificationEvaluator, "update", autospec=True, side_effect=update) as spy:
        outcome = Runner(directory)(plan)
    return {
        "losses": [epoch.loss for epoch in outcome.record.curves],
        "logits": [call.args[1][-1].tolist() for call in spy.call_args_list],
    }


@pytest.mark.parametrize("name", CASES)
def test_run_matches_recorded_numerics(name, tmp_path):
    plan, key = build_case_plan(name)
    actual = measure_case(plan, tmp_path)
    for quantity, expected in json.loads(RECORD_PATH.read_text())[key].items():
        tolerance = TOLERANCE * np.abs(expected).max()
        np.testing.assert_allclose(actual[quantity], expected, 0, tolerance, err_msg=quantity)


def record_new_cases():
    stored, records = json.loads(RECORD_PATH.read_text()), {}
    for plan, key in map(build_case_plan, CASES):
        with tempfile.TemporaryDirectory() as directory:
            measured = stored.get(key) or measure_case(plan, Path(directory))
        records[key] = {name: np.round(values, 6).tolist() for name, values in measured.items()}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items()]
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_new_cases()
