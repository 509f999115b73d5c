"""Compare each corruption with its reference implementation, with both sets of constants."""

from pkgutil import resolve_name

import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_image

import jsnorm
from jsnorm.core.registries.corruptions import SEVERITIES, get_corruption
from jsnorm.corruptions.random_values import RandomStreams
from tests.corruptions import reference

EXACT = ["zoom_blur", "brightness", "saturate", "contrast", "pixelate", "jpeg_compression"]
ROUNDED = [
    *("defocus_blur", "gaussian_blur", "glass_blur", "motion_blur"),
    *("snow", "elastic_transform", "spatter"),
]
parametrize_constants = pytest.mark.parametrize("constants", ["cifar", "imagenet"])


def load_implementation(name):
    return resolve_name(get_corruption(name).implementation)


@pytest.fixture(scope="module")
def batches():
    image = load_sample_image("china.jpg")
    sizes = [(32, 32), (19, 45), (70, 41)]
    return [np.stack([image[y : y + h, 150 : 150 + w] for y in (140, 280)]) for h, w in sizes]


@parametrize_constants
@pytest.mark.parametrize("name", EXACT + ROUNDED)
def test_corruption_matches_reference_implementation(name, constants, batches):
    implementation = load_implementation(name)
    for images in batches:
        for severity in SEVERITIES:
            parameters = implementation.get_parameters(constants, severity)
            actual = implementation.function(images, RandomStreams(images, "salt"), *parameters)
            expected = [
                getattr(reference, name)(x, RandomStreams(x[None], "salt"), *parameters)
                for x in images
            ]
            difference = np.abs(actual.astype(int) - expected)
            # A result within rounding error of an integer may be truncated either way.
            assert difference.max() <= (0 if name in EXACT else 1)
            assert difference.mean() < 0.02


@parametrize_constants
@pytest.mark.parametrize("name", ["gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"])
def test_noise_matches_reference_distribution(name, constants):
    rng = np.random.default_rng(0)
    images = np.array([0, 9, 128, 250], np.uint8).repeat(64 * 64 * 3).reshape(4, 64, 64, 3)
    x = images / 255
    for severity in SEVERITIES:
        (strength,) = load_implementation(name).get_parameters(constants, severity)
        reference_images = {
            "gaussian_noise": x + rng.normal(0, strength, x.shape),
            "shot_noise": rng.poisson(x * strength) / strength,
            "impulse_noise": np.where(rng.random(x.shape) < strength, rng.random(x.shape) < 0.5, x),
            "speckle_noise": x + x * rng.normal(0, strength, x.shape),
        }[name]
        corrupted = jsnorm.corrupt(images, name, severity, constants=constants)
        for actual, expected in zip(
            corrupted, reference.convert_to_uint8(reference_images), strict=True
        ):
            assert ks_2samp(actual.ravel(), expected.ravel(), method="asymp").pvalue > 1e-4
            assert (
                abs(actual.mean() - expected.mean())
                <= 5 * expected.std() * (2 / actual.size) ** 0.5
            )


def test_frost_blends_one_of_five_images(frost_images):
    images = np.full((100, 32, 32, 3), 100, np.uint8)
    images[:, 0, 0, 0] = np.arange(100)
    frosted = jsnorm.corrupt(images, "frost", 5)[:, 1:]
    assert set(np.unique(frosted)) == {int(0.75 * 100 + 0.45 * 40 * n) for n in range(1, 6)}


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
def test_fog_is_smooth_periodic_and_preserves_black(shape):
    gray = np.full((*shape, 3), 102, np.uint8)
    fog = jsnorm.corrupt(gray, "fog", 2).astype(int)
    assert (fog == fog[..., :1]).all()
    assert fog.min() == int(102 * 0.4 / 0.9)
    assert fog.max() in (101, 102)
    # The map is periodic, so opposite edges differ as little as adjacent pixels.
    for axis in (0, 1):
        assert np.abs(fog - np.roll(fog, 1, axis)).max() < 12
    assert not jsnorm.corrupt(gray * 0, "fog", 5).any()
