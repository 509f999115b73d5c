"""Metrics of one confusion matrix over a whole cell, as the Cityscapes benchmark defines them."""

from statistics import fmean

from jsnorm.core.registries.metrics import SummedStatistics


def compute_class_ious(sums: SummedStatistics) -> dict[int, float]:
    """Return the IoU by label, without the classes that are neither present nor predicted."""
    confusion = sums["confusion"]
    intersections = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    return {
        label: float(intersections[label] / union) for label, union in enumerate(unions) if union
    }


def compute_miou(sums: SummedStatistics) -> float:
    return fmean(compute_class_ious(sums).values())


def compute_pixel_accuracy(sums: SummedStatistics) -> float:
    return float(sums["confusion"].trace() / sums["confusion"].sum())
