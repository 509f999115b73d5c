"""The metrics that several tasks share. Importing this does not load PyTorch."""

from collections.abc import Callable

from jsnorm.core.registries.metrics import MetricDefinition, SummedStatistics, register_metric


def create_mean(statistic: str) -> Callable[[SummedStatistics], float]:
    """Return a `MetricDefinition.compute` that divides `statistic` by `sample_count`."""
    return lambda sums: float(sums[statistic] / sums["sample_count"])


def compute_ece(sums: SummedStatistics) -> float:
    return float(abs(sums["bin_confidence"] - sums["bin_correct"]).sum() / sums["sample_count"])


for _definition in (
    MetricDefinition(
        "accuracy", "accuracy", False, "fraction", create_mean("correct"), is_mean_correctness=True
    ),
    MetricDefinition("error", "error", True, "fraction"),
    MetricDefinition("nll", "NLL", True, "number", create_mean("nll"), value_range=(0, 1e38)),
    MetricDefinition(
        "brier", "Brier score", True, "number", create_mean("brier"), value_range=(0, 2.0001)
    ),
    MetricDefinition("ece", "ECE", True, "fraction", compute_ece),
    MetricDefinition("drop", "drop from clean", True, "fraction", subtracts_clean=True),
    MetricDefinition("mce", "mCE", True, "fraction", divides_by_reference=True),
    MetricDefinition(
        "relative_mce",
        "relative mCE",
        True,
        "fraction",
        subtracts_clean=True,
        divides_by_reference=True,
    ),
):
    register_metric(_definition)
