import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from scipy.stats import kstest

from jsnorm import Suite, corrupt_points
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.export import export_suite

POINT_COUNTS = {
    "scale": [1024] * 5,
    "jitter": [1024] * 5,
    "rotate": [1024] * 5,
    "dropout_global": [768, 640, 512, 384, 256],
    "dropout_local": [924, 824, 724, 624, 524],
    "add_global": [1034, 1044, 1054, 1064, 1074],
    "add_local": [1124, 1224, 1324, 1424, 1524],
}


@pytest.fixture(scope="module")
def clouds():
    points = np.random.default_rng(0).normal(size=(30, 1024, 3))
    return points / np.linalg.norm(points, axis=2, keepdims=True)


@pytest.mark.parametrize("name", POINT_COUNTS)
def test_corrupt_points_has_published_counts_and_is_seeded_by_sample(name, clouds):
    assert [len(corrupt_points(clouds[0], name, s)) for s in range(1, 6)] == POINT_COUNTS[name]
    batch = corrupt_points(clouds[:3], name, 2, seed=4)
    assert np.array_equal(batch[2], corrupt_points(clouds[2], name, 2, seed=4))
    assert not np.array_equal(batch[2], corrupt_points(clouds[2], name, 2, seed=5))
    assert len(corrupt_points([[0, 0, 1]], name, 5)) >= 1


@pytest.mark.parametrize("name", POINT_COUNTS)
def test_suite_equals_corrupt_points(name):
    suite = Suite("solids", seed=3)
    expected = corrupt_points(suite.images("test", "clean", 0, 2, 6), name, 4, seed=3)
    suite.images("test", name, 4, 0, 4)  # Leaves a part of the range in the cache.
    assert np.array_equal(suite.images("test", name, 4, 2, 6), expected)


def test_jitter_has_published_std(clouds):
    assert (corrupt_points(clouds, "jitter", 3) - clouds).std() == pytest.approx(0.03, rel=0.02)


def test_scale_normalizes_with_bounded_factors(clouds):
    scaled = corrupt_points(clouds, "scale", 1)
    np.testing.assert_allclose(scaled.mean(1), 0, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(scaled, axis=2).max(1), 1)
    factors = scaled.std(1) / clouds.std(1)
    assert 1.8 < (factors.max(1) / factors.min(1)).max() <= 1.6**2


def test_rotate_has_bounded_euler_angles(clouds):
    pairs = zip(clouds, corrupt_points(clouds, "rotate", 5), strict=True)
    matrices = [np.linalg.lstsq(*pair)[0] for pair in pairs]
    np.testing.assert_allclose(np.linalg.det(matrices), 1)
    assert 28 < abs(Rotation.from_matrix(matrices).as_euler("xyz", degrees=True)).max() <= 30


def test_dropout_keeps_original_points_and_local_leaves_holes(clouds):
    hole_sizes = {}
    for name in "dropout_global", "dropout_local":
        distances = cdist(clouds[0], kept := corrupt_points(clouds[0], name, 3))
        assert (distances.min(1) == 0).sum() == len(kept)
        hole_sizes[name] = distances.min(1).max()
    assert hole_sizes["dropout_local"] > 0.35 > hole_sizes["dropout_global"]


def test_addition_appends_points_in_unit_ball(clouds):
    uniform, clustered = (corrupt_points(clouds, name, 5) for name in ("add_global", "add_local"))
    assert np.array_equal(uniform[:, :1024], clouds)
    assert np.array_equal(clustered[:, :1024], clouds)
    assert kstest(np.linalg.norm(uniform[:, 1024:], axis=2).ravel() ** 3, "uniform").pvalue > 0.01
    radii = np.linalg.norm(clustered[:, 1024:], axis=2)
    assert radii.max() < 1 - 1e-9, "dividing by the norm would leave points on the sphere"
    assert 0.06 < 1 - radii.mean() < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((3, 8)), "jitter", 1), r"not \(3, 8\)"),
        ((np.full((8, 3), np.nan), "jitter", 1), "finite"),
        ((np.zeros((8, 3)), "fog", 1), "modality 'image'"),
        ((np.zeros((8, 3)), "jitter", 0), "1 to 5"),
    ],
)
def test_corrupt_points_rejects_invalid_argument(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        corrupt_points(*arguments)


def test_export_rejects_changed_point_count(tmp_path):
    with pytest.raises(InvalidInputError, match="add_local changes the shape"):
        export_suite(Suite("solids"), tmp_path, ["jitter", "add_local"])
