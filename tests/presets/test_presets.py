import numpy as np
import pandas as pd
import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.importers.detection import import_data
from jsnorm.presets import list_presets, read_preset
from jsnorm.spec.documents import apply_overrides, read_document
from tests.support.runner import Runner, build_plans

RUN_COUNTS = {
    "batch-size": 2 * 6 * 5,
    "cifar10c": 8 * 5,
    "lambda-ablation": 6 * 5,
    "regularization": 2 * 5 * 5,
    "rlayernorm-paper": 3 * 5,
    "shrinkage-estimators": 4 * 5,
}


def load_preset(name):
    return read_document(read_preset(name))


def test_presets_have_description_and_expected_run_count():
    assert {name: len(build_plans(load_preset(name))) for name in RUN_COUNTS} == RUN_COUNTS
    assert all(20 < len(line) <= 100 for line in list_presets().values())
    with pytest.raises(InvalidInputError, match="'cifar10c'"):
        read_preset("../cifar10")


@pytest.mark.parametrize("name", RUN_COUNTS)
def test_preset_runs_when_scaled_down(name, tmp_path):
    overrides = {"dataset": "digits", "seeds": 1, "train.epochs": 1, "train.images": [0, 4]}
    overrides |= {"evaluate.images": [4, 8], "evaluate.corruptions": "contrast", "tune": False}
    if "corruptions" in load_preset(name)["train"]:
        overrides["train.corruptions"] = "contrast"
    plan = build_plans(apply_overrides(load_preset(name), overrides))[-1]
    assert len(Runner(tmp_path)(plan).cells) == len(plan.evaluate.cells)


def tabulate_accuracies(rows):
    """Return a row for each seed, and a column for each method and corruption or `mean`."""
    table = rows.pivot_table("accuracy", "seed", ["method", "corruption"])
    for method in "batch", "r_layer":
        table[method, "mean"] = table[method].mean(axis=1)
    return table


@pytest.mark.slow
def test_paper_preset_matches_independent_run(shared, cifar10_folder, home):
    import_data(cifar10_folder)
    import_data(shared / "data" / "frost")
    overrides = {"norms": ["batch", "r_layer"], "evaluate.adapt": "none"}
    run = Runner(home / "artifacts")
    rows = [
        (plan.norm.kind, plan.seed, cell.corruption, cell.metrics["accuracy"])
        for plan in build_plans(apply_overrides(load_preset("rlayernorm-paper"), overrides))
        for cell in run(plan).cells
        if cell.severity
    ]
    actual = tabulate_accuracies(
        pd.DataFrame(rows, columns=["method", "seed", "corruption", "accuracy"])
    )
    expected = tabulate_accuracies(
        pd.read_csv(shared / "reference" / "mixed_corruption_results.csv")
    )
    for column in actual:
        # In standard errors of the difference; wider for the twelve comparisons by corruption.
        standard_error = np.hypot(actual[column].sem(), expected[column].sem())
        tolerance = (3 if column[1] == "mean" else 4) * standard_error
        assert actual[column].mean() == pytest.approx(expected[column].mean(), abs=tolerance), (
            column
        )
    # Five seeds cannot resolve the mean gain of 2 points, but do resolve the gain on contrast.
    actual_gain, expected_gain = (
        table["r_layer", "contrast"] - table["batch", "contrast"] for table in (actual, expected)
    )
    assert actual_gain.mean() == pytest.approx(expected_gain.mean(), rel=0.5)
    assert actual_gain.min() > 0
