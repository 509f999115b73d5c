"""The client's results, comparisons and imports, against a real service."""

import pandas as pd
import pytest

from jsnorm.core.errors import InvalidInputError, NotFoundError

FRAME = pd.DataFrame(
    [
        (name, seed, corruption, 3, base + seed / 97 + gain * (1 + seed / 20))
        for name, gain in [("batch", 0), ("NA", 0.05), ("=1", -0.05)]
        for seed in range(4)
        for corruption, base in [("fog", 0.6), ("snow", 0.7)]
    ],
    columns=["method", "seed", "corruption", "severity", "accuracy"],
)


def test_import_results_reads_frame_indexed_by_method(service):
    table = pd.DataFrame({"fog": [0.35, 0.15]}, index=["batch", "mine"])
    job = service.client.import_results(table, severity=5, metric="error")
    rows = service.client.results(job.id)[["method", "severity", "accuracy"]].to_numpy().tolist()
    assert rows == [["batch", 5, 0.65], ["mine", 5, 0.85]]


def test_import_results_round_trips_frame(service):
    client = service.client
    job = client.import_results(FRAME.set_index(["method", "seed"]), "Mine", tags="paper")
    assert (job.name, job.tags, job.results) == ("Mine", ["paper"], 24)
    frame = client.results(job.id)
    pd.testing.assert_frame_equal(frame[FRAME.columns], FRAME, check_exact=True, check_dtype=False)
    assert len(client.results(job.id, method="NA", seed=range(2), corruption=["fog"])) == 2
    assert list(client.results(job.id, seed=99).columns) == list(frame.columns)
    reimported = client.results(client.import_results(frame).id)
    pd.testing.assert_frame_equal(reimported.iloc[:, 2:], frame.iloc[:, 2:], check_exact=True)
    page_results = client.iter_results(job=job.id, offset=20, limit=3)
    assert [result.accuracy for result in page_results] == list(FRAME.accuracy[20:23])


def test_comparison_and_leaderboard_convert_to_frames(service):
    job = service.client.import_results(FRAME, dataset="client frames")
    comparison = service.client.compare(job.id, "batch", by="corruption")
    table = comparison.to_frame().set_index("method")
    assert table.verdict.dropna().to_dict() == {"NA": "better", "=1": "worse"}
    means = FRAME.groupby("method").accuracy.mean().to_dict()
    assert table["mean"].to_dict() == pytest.approx(means)
    assert list(comparison.to_frame("corruption").level) == ["snow"] * 3 + ["fog"] * 3
    with pytest.raises(InvalidInputError, match="by='severity'"):
        comparison.to_frame("severity")
    ranking = service.client.leaderboard("client frames").to_frame()
    assert list(ranking.method) == ["NA", "batch", "=1"]


def test_client_errors_name_cause(service):
    with pytest.raises(InvalidInputError, match="unit=percent"):
        service.client.import_results(FRAME.assign(accuracy=FRAME.accuracy * 100))
    with pytest.raises(NotFoundError, match="no job 999999"):
        service.client.results(999_999)


def test_compare_uses_image_bootstrap_for_local_evaluations(service):
    import torch

    import jsnorm

    torch.manual_seed(0)
    frames = [
        jsnorm.evaluate(
            torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10)),
            "digits",
            corruptions=["contrast"],
            severities=[3],
            name=name,
        )
        for name in ("one", "two")
    ]
    client = service.client
    job = client.import_results(pd.concat(frames))
    [difference] = client.compare(job.id).comparisons
    assert (job.dataset, difference.test) == ("digits", "image_bootstrap")
    assert client.compare(client.import_results(client.results(job.id)).id).comparisons == [
        difference
    ]
