"""The order of a stream, its episodes, and their reuse."""

import numpy as np
import pytest
from numpy.random import RandomState
from PIL import Image

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.source_order import compute_source_positions
from jsnorm.data.store import DataStore
from jsnorm.evaluation.streams import compute_dirichlet_order
from tests.adaptation.recording import find_indices, record_episodes
from tests.support.runner import build_tiny_plan

CONTINUAL = {
    "evaluate.adapt": ["none", "batch_stats", {"kind": "tent", "lr": 0.05}],
    "evaluate.adapt_batch_size": 8,
    "evaluate.stream": {"reset": "never", "order": "dirichlet"},
}


def record_order(dataset, samples, **options):
    [batches] = record_episodes(dataset, "clean", adapt_batch_size=7, **options)
    return find_indices(batches, samples)


def test_orders_and_their_dependence_on_the_seed():
    suite = jsnorm.Suite("digits")
    images, labels = suite.images("test", "clean", 0, 10, 70), suite.labels("test", 10, 70)
    orders = {
        (order, seed): record_order("digits", images, images=(10, 70), stream=order, seed=seed)
        for order in ("auto", "dataset", "by_class", "shuffled", "dirichlet")
        for seed in (0, 1)
    }
    assert all(sorted(order) == list(range(60)) for order in orders.values())
    for seed in 0, 1:
        assert orders["auto", seed] == orders["dataset", seed] == list(range(60))
        assert orders["by_class", seed] == sorted(range(60), key=labels.__getitem__)
    for order in "shuffled", "dirichlet":
        repeated = record_order("digits", images, images=(10, 70), stream=order, seed=1)
        assert orders[order, 0] != orders[order, 1] == repeated


@pytest.mark.parametrize("concentration", [1e-6, 0.1, 1, 1e6])
def test_dirichlet_order_has_the_run_count_of_its_definition(concentration):
    labels = np.arange(2000) % 10
    run_counts = []
    for seed in range(50):
        order = compute_dirichlet_order(labels, concentration, 8, RandomState(seed))
        assert sorted(order) == list(range(2000))
        run_counts.append(1 + np.count_nonzero(np.diff(labels[order])))
    # Each class has one run in each chunk that has any of its 200 samples.
    proportions = np.random.default_rng(0).dirichlet([concentration] * 8, 5000)
    sizes = np.diff(np.rint(proportions.cumsum(1) * 200), prepend=0)
    assert np.mean(run_counts) == pytest.approx(10 * (sizes > 0).sum(1).mean(), 0.06)


@pytest.mark.parametrize("grouped_split", ["train", "test"])
def test_dataset_order_is_that_of_the_imported_file(home, tmp_path, grouped_split):
    rng = np.random.default_rng(0)
    images = {split: rng.integers(0, 256, (60, 8, 8, 3), np.uint8) for split in ("train", "test")}
    labels = {split: rng.permutation(60) % 3 for split in images}
    labels[grouped_split] = np.arange(60) // 10 % 3
    arrays = {f"{s}_images": images[s] for s in images} | {f"{s}_labels": labels[s] for s in images}
    np.savez(tmp_path / "video.npz", **arrays)
    jsnorm.import_data(tmp_path / "video.npz")
    options = {"class_count": 3, "stream": "dataset"}
    assert record_order("video", images["test"], **options) == list(range(60))
    subset = record_order("video", images["test"], images=(5, 25), **options)
    assert len(subset) == 20
    assert subset == sorted(subset)

    manifest, suite = DataStore().get_manifest("video"), jsnorm.Suite("video")
    assert manifest.preparation.keeps_test_order == (grouped_split == "train")
    manifest.preparation.keeps_test_order = False  # As in a manifest of the first release.
    order = compute_source_positions(manifest, suite.labels("test")).argsort()
    assert np.array_equal(suite.images("test", "clean", 0)[order], images["test"])


@pytest.mark.parametrize("has_masks", [False, True])
def test_dataset_order_is_that_of_the_file_names(home, tmp_path, has_masks):
    for index in range(40):
        directory = tmp_path / "frames" / ("images" if has_masks else "ab"[index // 20])
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (index, 0, 0)).save(directory / f"{index:02}.png")
        if has_masks:
            directory.with_name("masks").mkdir(exist_ok=True)
            mask = Image.new("L", (16, 16), index % 2)
            mask.save(directory.with_name("masks") / f"{index:02}.png")
    jsnorm.import_data(tmp_path / "frames")
    suite = jsnorm.Suite("frames")
    stored = suite.images("test", "clean", 0)[:, 0, 0, 0]
    assert stored[suite.get_source_positions(0, 8).argsort()].tolist() == sorted(stored)
    assert stored.tolist() != sorted(stored)


def test_trace_follows_the_stream(trained_network):
    options = {"images": (0, 100), "adapt": "batch_stats", "adapt_batch_size": 10}
    table = jsnorm.evaluate(trained_network, "digits", "clean", **options)
    parts = [
        jsnorm.evaluate(trained_network, "digits", "clean", **options | {"images": (i, i + 10)})
        for i in range(0, 100, 10)
    ]
    scores = table.attrs["traces"]["clean with batch_stats"]["scores"]
    assert scores == [part.accuracy[0] for part in parts]


@pytest.mark.slow
def test_trace_of_a_segmentation_task_has_its_primary_metric(run):
    changes = {"dataset": "toy-scenes", "model": "unet", "evaluate.adapt": "batch_stats"}
    changes |= {"evaluate.corruptions": "clean", "evaluate.adapt_batch_size": 2, "train.epochs": 1}
    [whole], [part] = (
        run(build_tiny_plan(changes | {"evaluate.images": bounds})).cells
        for bounds in ([0, 20], [6, 8])
    )
    assert whole.trace.scores[3] == pytest.approx(part.metrics["miou"])


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("toy-scenes", {"stream": "by_class"}, "one class for each sample"),
        ("digits", {"stream": {"concentration": 1}}, "apply to the order dirichlet"),
        ("digits", {"stream": "shuffled", "seed": -1}, "seed"),
    ],
)
def test_evaluate_rejects_a_meaningless_stream(trained_network, dataset, options, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.evaluate(trained_network, dataset, "clean", adapt="tent", **options)


def test_continual_cell_is_reused_only_with_the_same_history(run):
    def run_cells(*corruptions, **changes):
        outcome = run(build_tiny_plan(CONTINUAL | {"evaluate.corruptions": corruptions} | changes))
        cells = {(cell.corruption, cell.adapt): cell for cell in outcome.cells}
        return cells, outcome.record.details["cells_computed"]

    first, _ = run_cells("contrast", "gaussian_noise")
    assert run_cells("contrast", "gaussian_noise") == (first, 0)
    inserted, computed_count = run_cells("contrast", "brightness", "gaussian_noise")
    assert computed_count == 2 + 3  # The new cell of the stateless methods, and Tent's episode.
    assert inserted == run_cells("contrast", "brightness", "gaussian_noise", reuse=False)[0]
    changed = [key for key, cell in first.items() if inserted[key] != cell]
    assert changed == [("gaussian_noise", "tent(lr=0.05)")]
    assert run_cells("contrast", **{"evaluate.stream.concentration": 1})[1] == 2 * 2
