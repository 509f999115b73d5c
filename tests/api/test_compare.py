"""/compare on small samples, and its cost on large imports."""

import tracemalloc
from base64 import b64encode

import numpy as np
import pytest
from scipy import stats


def import_rows(api, rows, extra_columns=""):
    body = f"method,seed,corruption,severity,accuracy{extra_columns}\n" + "\n".join(rows)
    response = api.post("/api/v1/imports", content=body)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def import_scores(api, scores, first_seeds=None):
    rows = (
        f"{label},{seed},fog,3,{score}"
        for label, values in scores.items()
        for seed, score in enumerate(values, (first_seeds or {}).get(label, 0))
    )
    return import_rows(api, rows)


def import_checkpoints(api, **correctness):
    rows = (
        f"{label},0,fog,3,{correct.mean()},{len(correct)},,external,"
        f"{b64encode(np.packbits(correct)).decode()}"
        for label, correct in correctness.items()
    )
    return import_rows(api, rows, ",images,source,origin,correct")


def get_comparisons(api, job_id, **query):
    response = api.get("/api/v1/compare", params={"job": job_id, **query})
    assert response.status_code == 200, response.text
    return response.json()["comparisons"]


@pytest.mark.parametrize("first_seed", [0, 14, 100])
@pytest.mark.parametrize("baseline_count", [15, 30])
def test_compare_is_inconclusive_for_two_close_seeds(api, baseline_count, first_seed):
    """Both seeds lie within one standard deviation of the baseline's mean."""
    baseline = 0.7 + 0.01 * stats.norm.ppf((np.arange(baseline_count) + 0.5) / baseline_count)
    candidate = [0.7075, 0.7095]
    job_id = import_scores(api, {"batch": baseline, "new": candidate}, {"new": first_seed})
    [default], [welch] = (get_comparisons(api, job_id, test=test) for test in ("auto", "welch"))
    assert default["verdict"] == "inconclusive"
    assert default["ci_low"] < 0 < default["ci_high"]
    expected_p = stats.ttest_ind(candidate, baseline, equal_var=False).pvalue
    assert (welch["verdict"], welch["p_value"]) == ("better", pytest.approx(expected_p))


def test_compare_is_inconclusive_for_two_tied_seeds(api):
    baseline = np.tile([19, 20, 21, 22, 23], 6) / 30
    job_id = import_scores(api, {"batch": baseline, "new": [22 / 30] * 2}, {"new": 100})
    assert get_comparisons(api, job_id)[0]["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [([0.7, 0.7333, 0.6667], "inconclusive"), ([0.70213, 0.73377, 0.66841], "equivalent")],
)
def test_compare_identical_seeds_depend_on_resolution(api, scores, verdict):
    [actual] = get_comparisons(api, import_scores(api, {"batch": scores, "new": scores}))
    assert (actual["verdict"], actual["p_value"]) == (verdict, 1)
    assert actual["ci_low"] < 0 < actual["ci_high"]


@pytest.mark.parametrize(
    ("image_count", "verdict"),
    [(30, "inconclusive"), (128, "inconclusive"), (200, "inconclusive"), (1000, "equivalent")],
)
def test_compare_identical_checkpoints_need_enough_images(api, image_count, verdict):
    correct = np.arange(image_count) % 4 > 0
    [actual] = get_comparisons(api, import_checkpoints(api, batch=correct, new=correct))
    assert (actual["test"], actual["verdict"]) == ("image_bootstrap", verdict)
    unseen_fraction = 1 - 0.025 ** (1 / image_count)
    assert (-actual["ci_low"], actual["ci_high"]) == pytest.approx([unseen_fraction] * 2, rel=0.01)


@pytest.mark.parametrize(("win_count", "verdict"), [(4, "inconclusive"), (6, "better")])
def test_compare_checkpoints_need_six_changed_images(api, win_count, verdict):
    indices = np.arange(128)
    job_id = import_checkpoints(api, batch=indices < 90, new=indices < 90 + win_count)
    assert get_comparisons(api, job_id)[0]["verdict"] == verdict


@pytest.mark.parametrize("test", ["auto", "welch", "wilcoxon"])
def test_compare_memory_scales_with_result_count(api, test):
    """One copy of the baseline for each method would take 10 MB, and a test needs several."""
    generator = np.random.default_rng(0)
    scores = {f"m{index}": generator.uniform(0.6, 0.8, 2) for index in range(300)}
    job_id = import_scores(api, {"batch": generator.uniform(0.6, 0.8, 4000)} | scores)
    get_comparisons(api, job_id, test=test, method="m0")  # triggers the lazy imports
    tracemalloc.start()
    try:
        assert len(get_comparisons(api, job_id, test=test)) == 300
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6


@pytest.mark.parametrize("test", ["bootstrap", "permutation"])
@pytest.mark.parametrize(("method_count", "by"), [(300, []), (60, ["severity"])])
def test_compare_rejects_resampling_before_it_starts(api, monkeypatch, test, method_count, by):
    """Each group of equal seed counts is within the limit; their total is not."""
    generator = np.random.default_rng(0)
    seed_counts = {"batch": 200} | {f"m{index}": 3 + index % 20 for index in range(method_count)}
    rows = (
        f"{label},{seed},fog,{severity},{generator.uniform(0.6, 0.8):.4f}"
        for label, seed_count in seed_counts.items()
        for seed in range(seed_count)
        for severity in (range(1, 6) if by else [3])
    )
    job_id = import_rows(api, rows)

    def fail_resampling(*args, **kwargs):
        raise AssertionError("resampling started")

    monkeypatch.setattr(stats, "bootstrap", fail_resampling)
    monkeypatch.setattr(stats, "permutation_test", fail_resampling)
    response = api.get("/api/v1/compare", params={"job": job_id, "test": test, "by": by})
    assert response.status_code == 422
    assert "too many to resample" in response.text
