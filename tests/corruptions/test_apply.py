import hashlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jsnorm
from jsnorm.core.errors import DataMissingError, InvalidInputError
from jsnorm.core.registries.corruptions import (
    expand_corruption_groups,
    get_corruption,
    get_corruption_groups,
    list_corruption_names,
)
from jsnorm.corruptions.base import get_thread_count, map_threads
from tests.corruptions import reference
from tests.data.samples import create_random_images

DETERMINISTIC = {
    *("defocus_blur", "zoom_blur", "brightness", "contrast"),
    *("pixelate", "jpeg_compression", "gaussian_blur", "saturate"),
}


@pytest.mark.parametrize("name", list_corruption_names("image"))
def test_corrupt_depends_only_on_image_and_seed(name, frost_images):
    images = create_random_images(150, 32, 32, 3)
    original = images.copy()
    for severity in (3, 4):
        batch_result = jsnorm.corrupt(images, name, severity, seed=7, threads=1)
        assert np.array_equal(
            jsnorm.corrupt(images, name, severity, seed=7, threads=3), batch_result
        )
        assert np.array_equal(
            jsnorm.corrupt(images[::-3], name, severity, seed=7), batch_result[::-3]
        )
        single_image = np.asfortranarray(images[70])
        assert np.array_equal(
            jsnorm.corrupt(single_image, name, severity, seed=7), batch_result[70]
        )
    assert np.array_equal(jsnorm.corrupt(images, name, 4, seed=8), batch_result) == (
        name in DETERMINISTIC
    )
    assert np.array_equal(images, original)


def test_corrupt_is_reproducible_across_processes_without_torch():
    code = (
        "import sys, numpy as np, jsnorm;"
        "x = np.random.RandomState(0).randint(0, 256, (3, 32, 32, 3), np.uint8);"
        "sys.stdout.buffer.write(jsnorm.corrupt(x, 'gaussian_noise', 2, seed=5).tobytes());"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert (
        output
        == jsnorm.corrupt(create_random_images(3, 32, 32, 3), "gaussian_noise", 2, seed=5).tobytes()
    )


def test_corrupt_output_changes_only_with_version():
    """Otherwise cached cells and stored results would refer to different images."""
    digest = hashlib.sha256()
    for name in sorted(set(list_corruption_names("image")) - {"frost", "jpeg_compression"}):
        for constants in ("cifar", "imagenet"):
            for severity in range(1, 6):
                digest.update(
                    jsnorm.corrupt(
                        create_random_images(20, 24, 3), name, severity, constants=constants
                    )
                )
    versions = {get_corruption(name).version for name in list_corruption_names("image")}
    assert (versions, digest.hexdigest()[:16]) == ({1}, "939faf9e76a7a425")


def test_corrupt_noise_is_independent_across_images_severities_and_seeds():
    images = np.full((2, 64, 64, 3), 128, np.uint8)
    images[1, -1, -1, -1] += 1
    arguments = [(3, 0), (4, 0), (3, 1), (3, 2**64 + 1), (3, -1)]
    fields = np.concatenate(
        [
            jsnorm.corrupt(images, "gaussian_noise", *severity_and_seed)
            for severity_and_seed in arguments
        ]
    )
    fields = fields.reshape(len(fields), -1)
    shifted = np.concatenate([fields, np.roll(fields, 1, axis=1), np.roll(fields, 2, axis=1)])
    assert np.abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 0.04


def test_corrupt_without_seed_differs_for_each_call_and_image():
    duplicates = np.full((2, 32, 32, 3), 128, np.uint8)
    calls = [jsnorm.corrupt(duplicates, "gaussian_noise", seed=None) for _ in range(2)]
    assert len({image.tobytes() for call in calls for image in call}) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", list_corruption_names("image"))
def test_corrupt_accepts_any_size_and_channel_count(name, frost_images):
    @given(
        st.sampled_from([1, 2, 3, 7, 33, 330]),
        st.sampled_from([1, 2, 5, 32, 97]),
        st.sampled_from([1, 3, 4]),
        st.integers(1, 5),
        st.sampled_from(["cifar", "imagenet"]),
    )
    def check_property(height, width, channels, severity, constants):
        images = create_random_images(2, height, width, channels)
        output = jsnorm.corrupt(images, name, severity, constants=constants)
        assert (output.shape, output.dtype) == (images.shape, np.uint8)
        assert np.array_equal(output[..., 3:], images[..., 3:])
        assert np.array_equal(
            output[1], jsnorm.corrupt(images[1], name, severity, constants=constants)
        )

    check_property()
    assert jsnorm.corrupt(create_random_images(0, 8, 8, 3), name).shape == (0, 8, 8, 3)


def test_corrupt_keeps_noise_std_for_gray_image():
    noisy = jsnorm.corrupt(np.full((64, 64), 128, np.uint8), "gaussian_noise", 5)
    assert noisy.shape == (64, 64)
    assert noisy.std() == pytest.approx(25.5, rel=0.05)


@pytest.mark.parametrize(
    ("image_size", "constants"), [(32, "cifar"), (95, "cifar"), (96, "imagenet")]
)
def test_corrupt_selects_constants_by_short_side(image_size, constants):
    image = create_random_images(image_size, 200, 3)
    factor = {"cifar": 0.75, "imagenet": 0.4}[constants]
    assert np.array_equal(
        jsnorm.corrupt(image, "contrast", 1), reference.contrast(image, None, factor)
    )


def test_corrupt_resave_adds_jpeg_round_trip():
    image = create_random_images(40, 40, 3)
    expected = reference.jpeg_compression(jsnorm.corrupt(image, "fog"), None, 85)
    assert np.array_equal(jsnorm.corrupt(image, "fog", resave=True), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"severity": 0}, "nearest valid value is 1"),
        ({"severity": 6}, "nearest valid value is 5"),
        ({"severity": 2.5}, "not 2.5"),
        ({"severity": True}, "not True"),
        ({"corruption": "gausian_noise"}, "nearest valid value is 'gaussian_noise'"),
        ({"corruption": ["fog"]}, "unknown corruption"),
        ({"constants": "cifar10"}, "nearest valid value is 'cifar'"),
        ({"seed": "zero"}, "seed"),
        ({"images": np.zeros((1, 8, 8, 3))}, "uint8"),
        ({"images": create_random_images(1, 3, 8, 8)}, "channels last"),
        ({"images": create_random_images(1, 0, 8, 3)}, "channels last"),
    ],
)
def test_corrupt_rejects_invalid_arguments(change, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.corrupt(**{"images": create_random_images(1, 8, 8, 3), "corruption": "fog"} | change)


def test_corrupt_names_download_command_without_frost_images(home):
    with pytest.raises(DataMissingError, match="jsnorm data download frost"):
        jsnorm.corrupt(create_random_images(8, 8, 3), "frost")


def test_corruption_groups_partition_benchmark():
    groups = get_corruption_groups("image")
    families = [name for group in ("noise", "blur", "weather", "digital") for name in groups[group]]
    assert (len(families), len(groups["all"])) == (15, 19)
    assert tuple(families) == groups["benchmark"]
    assert expand_corruption_groups(["fog", "weather"]) == ["fog", "snow", "frost", "brightness"]
    for names, message in (([], "at least one"), (["wether"], "'weather'")):
        with pytest.raises(InvalidInputError, match=message):
            expand_corruption_groups(names)


def test_map_threads_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert set(map_threads(lambda _: threading.get_ident(), range(8))) == {threading.get_ident()}
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    barrier = threading.Barrier(3, timeout=60)
    assert sorted(map_threads(lambda _: barrier.wait(), range(3))) == [0, 1, 2]
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5), raising=False)
    assert get_thread_count() == 5
