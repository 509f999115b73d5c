"""Comparisons and leaderboards of stored jobs, especially across several jobs."""

import numpy as np
import pytest

from jsnorm.core.errors import InvalidInputError, NotFoundError
from jsnorm.reporting.export import build_results
from jsnorm.reporting.importers.long_form import read_results
from jsnorm.schemas.queries import CompareQuery, LeaderboardQuery, ResultsQuery
from jsnorm.schemas.results import ImportOptions
from jsnorm.services import comparisons
from jsnorm.services.imports import save_import
from jsnorm.services.results import ResultReader
from jsnorm.storage import job_actions
from tests.support.scored_jobs import create_scored_job


def compare_jobs(database, *jobs, **query):
    with database.read() as connection:
        return comparisons.compare_jobs(connection, CompareQuery(job=jobs, **query), evidence=True)


def build_leaderboard(database, **query):
    with database.read() as connection:
        return comparisons.build_leaderboard(connection, LeaderboardQuery(**query))


def import_rows(database, rows, **options):
    text = "method,seed,corruption,severity,accuracy\n" + "\n".join(rows)
    with database.write() as connection:
        return save_import(connection, read_results(text.encode(), ImportOptions(**options))).id


def get_seed_counts(comparison):
    return {method.method: method.n for method in comparison.methods}


def test_compare_jobs_lists_failed_run(database):
    comparison = compare_jobs(
        database,
        create_scored_job(database, fail=[("instance", 1)], record={"kept": {"norm": "odd"}}),
    )
    baseline, candidate = comparison.methods
    assert (baseline.seeds, candidate.seeds, len(candidate.values)) == ([0, 1, 2], [0, 2], 2)
    assert [(m.seed, m.status, m.error) for m in candidate.missing] == [
        (1, "failed", "the loss became NaN")
    ]
    assert (comparison.partial, comparison.comparisons[0].verdict) == (False, "inconclusive")
    assert any("instance keeps 1 of the model's own" in note for note in comparison.notes)


@pytest.mark.parametrize("runs", [0, 1, 5])
def test_compare_jobs_gives_no_verdict_for_unfinished_job(database, runs):
    job = create_scored_job(database, runs=runs, evaluate={"adapt": ["none", "batch_stats"]})
    running = compare_jobs(database, job, by="severity")
    with database.write() as connection:
        job_actions.cancel_job(connection, job)
    for comparison in (running, compare_jobs(database, job, metric="drop")):
        assert comparison.partial
        assert [difference.verdict for difference in comparison.comparisons] == [None, None]
        assert [method.n + len(method.missing) for method in comparison.methods] == [3, 3, 3]


def test_compare_jobs_counts_reused_run_once(database):
    first = create_scored_job(database)
    second = create_scored_job(database, norms=["batch", "instance", "group"])
    comparison = compare_jobs(database, first, second)
    assert get_seed_counts(comparison) == {"batch": 3, "instance": 3, "group": 3}
    assert comparison.comparisons == compare_jobs(database, second).comparisons
    assert not comparison.exploratory


def test_compare_jobs_marks_pooled_confirmation_exploratory(database):
    first = create_scored_job(database)
    second = create_scored_job(database, seeds=[3, 4, 5], confirms=first)
    alone, pooled = compare_jobs(database, second), compare_jobs(database, first, second)
    assert (alone.exploratory, alone.comparisons[0].verdict) == (False, "better")
    assert get_seed_counts(pooled) == {"batch": 6, "instance": 6}
    assert pooled.exploratory
    assert pooled.summary.startswith("Exploratory")


def test_compare_jobs_marks_added_seeds_exploratory(database):
    first, fresh = create_scored_job(database), create_scored_job(database, seeds=[7, 8])
    extended = create_scored_job(database, seeds=5)
    assert compare_jobs(database, first, fresh).exploratory
    assert compare_jobs(database, extended).exploratory
    other = create_scored_job(database, norms=["group"], seeds=5)
    assert not compare_jobs(database, first, other).exploratory


def test_compare_jobs_separates_duplicate_labels(database):
    short, long = (create_scored_job(database, train={"epochs": epochs}) for epochs in (1, 2))
    assert [(c.method, c.baseline) for c in compare_jobs(database, short, long).comparisons] == [
        ("instance [job 1]", "batch [job 1]"),
        ("instance [job 2]", "batch [job 2]"),
    ]
    crossed = compare_jobs(database, short, long, baseline="batch [job 1]")
    assert "instance [job 2] and batch [job 1] differ in train.epochs." in crossed.notes


def test_compare_jobs_separates_plugin_versions(database):
    first, same, edited = (
        create_scored_job(
            database, norms=["plugin/mine"], seeds=[seed], provenance={"code:norm": code}
        )
        for seed, code in enumerate(["abc", "abc", "def"])
    )
    comparison = compare_jobs(database, first, same, edited)
    assert get_seed_counts(comparison) == {"plugin/mine [job 1]": 2, "plugin/mine [job 3]": 1}
    assert any("Kept apart" in note for note in comparison.notes)


def test_compare_jobs_separates_training_data_versions(database):
    first, same, replaced = (
        create_scored_job(
            database, norms=["batch"], seeds=[seed], provenance={"training_data": images}
        )
        for seed, images in enumerate(["abc", "abc", "def"])
    )
    comparison = compare_jobs(database, first, same, replaced)
    assert get_seed_counts(comparison) == {"batch [job 1]": 2, "batch [job 3]": 1}
    assert "batch [job 3] and batch [job 1] differ in the training images." in comparison.notes


def test_compare_jobs_keeps_baselines_of_sweep(database):
    first, swept = (
        create_scored_job(database),
        create_scored_job(database, sweep={"train.epochs": [1, 2]}),
    )
    assert [(c.method, c.baseline) for c in compare_jobs(database, first, swept).comparisons] == [
        ("instance", "batch"),
        ("instance(epochs=1)", "batch(epochs=1)"),
        ("instance(epochs=2)", "batch(epochs=2)"),
    ]


def test_compare_jobs_corrects_partial_evidence_over_all_methods(database):
    job = create_scored_job(database, norms=["batch", "group", "instance"])
    full = compare_jobs(database, job).evidence
    with database.read() as connection:
        query = CompareQuery(job=job)
        subset = comparisons.compare_jobs(
            connection, query, True, lambda c: c.methods[-1:]
        ).evidence
    assert subset.grid.means == {name: full.grid.means[name] for name in ("batch", "instance")}
    assert subset.profiles["group"].comparisons == full.profiles["group"].comparisons[1:]
    assert subset.reliability == [
        diagram for diagram in full.reliability if diagram.method != "group"
    ]


def test_compare_jobs_pools_method_with_two_labels(database):
    first = create_scored_job(database, norms=["r_layer"], seeds=[0, 1])
    both = [{"kind": "r_layer", "lambda_init": value} for value in (0.01, 0.5)]
    comparison = compare_jobs(
        database, first, create_scored_job(database, norms=both, seeds=[1, 2])
    )
    assert get_seed_counts(comparison) == {"r_layer": 3, "r_layer(lambda_init=0.5)": 2}


def test_compare_jobs_uses_common_cells(database):
    wide = create_scored_job(database, norms=["batch"])
    narrow = create_scored_job(database, norms=["instance"], evaluate={"corruptions": ["fog"]})
    comparison = compare_jobs(database, wide, narrow)
    assert (
        comparison.methods[0].mean == compare_jobs(database, wide, corruption="fog").methods[0].mean
    )
    assert [group.cells for group in comparison.left_out] == [["contrast 1", "contrast 5"]]
    assert "instance (seed 0) has no result" in comparison.notes[0]


def test_compare_jobs_merges_cells_of_same_seed(database):
    full = create_scored_job(database)
    halves = [
        create_scored_job(database, evaluate={"corruptions": [name]})
        for name in ("fog", "contrast")
    ]
    assert compare_jobs(database, *halves).comparisons == compare_jobs(database, full).comparisons


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"origin": "published"}, "generated data but instance .* published data"),
        ({"evaluate": {"images": [50, 100]}}, "images 0 to 49 but .* images 50 to 99"),
        ({"data": {"seed": 4}}, "data seed 0 but .* data seed 4"),
        ({"dataset": "cifar10"}, "different datasets: cifar10 and digits"),
    ],
)
def test_compare_jobs_rejects_different_data(database, changes, reason):
    jobs = (
        create_scored_job(database, norms=["batch"]),
        create_scored_job(database, norms=["instance"], **changes),
    )
    with pytest.raises(InvalidInputError, match=reason):
        compare_jobs(database, *jobs)


def test_compare_jobs_excludes_runs_on_other_images(database):
    first, second = (
        create_scored_job(database),
        create_scored_job(database, evaluate={"images": [50, 100]}),
    )
    comparison = compare_jobs(database, first, second)
    assert comparison.comparisons == compare_jobs(database, first).comparisons
    assert comparison.protocol.images == [(0, 50)]
    assert any("Partly left out" in note and "images 50 to 99" in note for note in comparison.notes)


def test_compare_jobs_requires_import_to_specify_images(database):
    local = create_scored_job(database, norms=["batch"], origin="published")
    rows = [f"external,{seed},fog,5,0.9{seed}" for seed in range(3)]
    with pytest.raises(InvalidInputError, match="unstated origin"):
        compare_jobs(database, local, import_rows(database, rows, dataset="digits"))
    published = import_rows(database, rows, dataset="digits", origin="published", images=50)
    assert compare_jobs(database, local, published).comparisons[0].verdict == "better"
    comparison = compare_jobs(database, local, published, metric="nll")
    assert (get_seed_counts(comparison)["external"], comparison.comparisons[0].verdict) == (
        0,
        "inconclusive",
    )
    with pytest.raises(InvalidInputError, match="no NLL"):
        compare_jobs(database, published, metric="nll")


def test_compare_jobs_pools_imports_unless_scores_differ(database):
    first, again = (import_rows(database, ["m,0,fog,1,0.5", "m,1,fog,1,0.6"]) for _ in range(2))
    more, other = import_rows(database, ["m,2,fog,1,0.7"]), import_rows(database, ["m,1,fog,1,0.1"])
    assert get_seed_counts(compare_jobs(database, first, again, more)) == {"m": 3}
    assert get_seed_counts(compare_jobs(database, first, other)) == {"m [job 1]": 2, "m [job 4]": 1}


def test_compare_jobs_skips_sample_test_for_single_training(database):
    [difference] = compare_jobs(database, create_scored_job(database, seeds=1)).comparisons
    assert (difference.test, difference.verdict) == (None, "inconclusive")


@pytest.mark.parametrize("severity", [[], [5]])
def test_compare_jobs_pools_reliability_of_selected_cells(database, severity):
    job = create_scored_job(database)
    query = ResultsQuery(method="instance", corruption="all", severity=severity, details=True)
    with database.read() as connection:
        bins = [
            result.bins
            for result in build_results(ResultReader(connection, query).iterate_blocks(None))
        ]
    counts = np.array([b.counts[2] for b in bins])
    diagram = compare_jobs(database, job, severity=severity).evidence.reliability[-1]
    assert (diagram.method, diagram.data, diagram.seeds) == ("instance", "corrupted", 3)
    assert (diagram.counts[2], diagram.accuracy[0]) == (counts.sum(), None)
    assert diagram.confidence[2] == pytest.approx(
        np.average([b.confidence[2] for b in bins], None, counts)
    )
    assert diagram.accuracy[2] == pytest.approx(
        np.average([b.accuracy[2] for b in bins], None, counts)
    )


def test_build_leaderboard_groups_comparable_methods(database):
    assert build_leaderboard(database).groups == []
    first = create_scored_job(database)
    create_scored_job(database, norms=["batch", "group"], seeds=[2, 3])
    create_scored_job(database, norms=["instance"], train={"epochs": 9}, fail=[("instance", 0)])
    create_scored_job(database, norms=["layer"], evaluate={"severities": [5]})
    for _ in range(2):
        import_rows(database, ["m,0,fog,1,0.5"])
    leaderboard = build_leaderboard(database, dataset="digits")
    main, other = leaderboard.groups
    assert leaderboard.datasets == ["digits", "unspecified"]
    assert {m.method: m.n for m in main.methods} == {
        "instance [job 1]": 3,
        "batch": 4,
        "group": 2,
        "instance [job 3]": 2,
    }
    assert main.methods[0].mean == pytest.approx(
        compare_jobs(database, first).methods[1].mean, 1e-12
    )
    assert main.methods[-1].method == "instance [job 3]"
    assert ([m.method for m in other.methods], other.protocol.severities) == (["layer"], [5])
    by_error = build_leaderboard(database, dataset="digits", metric="error", limit=1).groups[0]
    assert ([m.method for m in by_error.methods], by_error.total) == (["instance [job 1]"], 4)
    assert [group.total for group in build_leaderboard(database).groups] == [1, 1]
    assert build_leaderboard(database, metric="drop").groups == []
    with pytest.raises(NotFoundError, match="'digits'"):
        build_leaderboard(database, dataset="digit")
