import cv2
import numpy as np
import pytest
from PIL import Image

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from tests.data.samples import create_random_images, read_values_and_labels, save_image


def write_images(root, images, suffix=".png"):
    """Write one uint16 gray or RGB(A) image for each class."""
    for name, image in zip("abcd", images, strict=False):
        (root / name).mkdir(parents=True)
        bgr = image if image.ndim == 2 else image[..., [2, 1, 0, 3][: image.shape[2]]]
        assert cv2.imwrite(root / name / f"x{suffix}", bgr.astype(np.uint16))
    return root


def get_images_by_label(dataset):
    suite = jsnorm.Suite(dataset)
    return suite.images("test", "clean", 0)[suite.labels("test").argsort()]


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize(
    ("suffix", "shape"),
    [
        *((suffix, (2, 8, 8)) for suffix in (".png", ".tiff", ".pgm", ".npz")),
        *((suffix, (2, 8, 8, 3)) for suffix in (".png", ".tiff", ".ppm", ".npz")),
    ],
)
def test_import_data_scales_by_bit_depth(tmp_path, suffix, shape, bit_depth):
    expected = create_random_images(*shape)
    expected[1] //= 3  # A dark image must stay dark.
    values = np.rint(expected / 255 * (2**bit_depth - 1)).astype(np.uint16)
    if suffix == ".npz":
        np.savez(path := tmp_path / "set.npz", images=values, labels=[0, 1])
    else:
        path = write_images(tmp_path / "set", values, suffix)
    [imported] = jsnorm.import_data(path, test_fraction=1)
    assert (get_images_by_label("set") == expected.reshape(2, 8, 8, -1)).all()
    assert bit_depth == 8 or f"{bit_depth}-bit" in imported.notes[0]


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_import_data_composites_12_bit_alpha_on_white(tmp_path, opaque):
    image = np.full((8, 8, 4), [4095, 2056, 0, opaque])
    image[4:, :, 3] = 0
    jsnorm.import_data(write_images(tmp_path / "set", [image, image]), test_fraction=1)
    assert get_images_by_label("set")[0, [0, 7], 0].tolist() == [[255, 128, 0], [255, 255, 255]]


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_import_data_rotates_12_bit_images(tmp_path, suffix):
    expected, exif = create_random_images(8, 4), Image.Exif()
    exif[0x0112] = 6
    values = np.rint(np.rot90(expected) / 255 * 4095).astype(np.uint16)
    for name in "ab":
        save_image(tmp_path / "set" / name / f"x{suffix}", values, exif=exif)
    jsnorm.import_data(tmp_path / "set", test_fraction=1)
    assert np.array_equal(get_images_by_label("set")[0, ..., 0], expected)


def test_import_data_rejects_outlier_unless_bit_depth_is_specified(tmp_path):
    root = write_images(tmp_path / "set", [np.full((8, 8), value) for value in (803, 4095, 65535)])
    with pytest.raises(InvalidInputError, match=r"--bit-depth 12 .* --bit-depth 16"):
        jsnorm.import_data(root, test_fraction=1)
    jsnorm.import_data(root, test_fraction=1, bit_depth=12)
    assert get_images_by_label("set")[:, 0, 0, 0].tolist() == [50, 255, 255]
    assert get_dataset_info("set").preparation.bit_depth == 12


def test_import_data_scales_corrupted_directories_like_clean_images(tmp_path):
    root = write_images(tmp_path / "set", [np.full((8, 8), 4095)] * 2)
    write_images(tmp_path / "set-c/contrast/1", [np.full((8, 8), 803)] * 2)
    jsnorm.import_data(root, test_fraction=1)
    jsnorm.import_data(tmp_path / "set-c")
    assert read_values_and_labels("set", "test", "contrast", 1)[0] == [50, 50]
