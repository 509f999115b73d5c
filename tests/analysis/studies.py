"""Studies built from arrays, with no database."""

import json

import numpy as np

from jsnorm.analysis.study import RunScores, StoredMethod, Study
from jsnorm.core.registries.corruptions import get_corruption_groups
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.reporting.comparison import build_comparison
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.comparisons import ComparedJob
from jsnorm.schemas.queries import CompareQuery


def create_cells(corruptions=("fog",), severities=(3,), clean=False, images=500, dataset="cifar10"):
    keys = [("clean", 0)] * clean + [(c, s) for c in corruptions for s in severities]
    return tuple(Cell(*p, 0, images, dataset, "", "external", None, None, None) for p in keys)


def create_benchmark_cells(**options):
    return create_cells(get_corruption_groups("image")["benchmark"], **options)


def create_method(label, scores, seeds=None, failed=(), **fields):
    """`scores` is (seeds, cells), or (seeds,) for one cell."""
    scores = np.asarray(scores, float)
    runs = [
        RunScores(seed, 0, seed, "succeeded", layout="cells", values=row.tobytes())
        for seed, row in zip(seeds or range(len(scores)), scores, strict=True)
    ]
    runs += [RunScores(seed, 0, seed, "failed", "the loss became NaN") for seed in failed]
    return StoredMethod(1, label, **({"norm": label} | fields), runs=runs)


def compare_methods(
    *methods, layout=None, finished=True, evidence=False, task=DEFAULT_TASK, **query
):
    layout = layout or create_cells()
    job = ComparedJob(id=1, name="", kind="import", finished=finished, confirms=None)
    study = Study(layout[0].dataset, [job], list(methods), {"cells": layout}, task)
    comparison, _ = build_comparison(study, CompareQuery(job=[1], **query), evidence)
    json.dumps(comparison.model_dump(), allow_nan=False)
    return comparison


def compare_scores(base, new, **query):
    [actual] = compare_methods(
        create_method("batch", base), create_method("new", new), **query
    ).comparisons
    return actual
