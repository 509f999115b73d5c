import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

import jsnorm
from jsnorm.core.errors import ConflictError, InvalidInputError, NotFoundError
from jsnorm.data.catalog import get_dataset_info, list_datasets
from tests.data.samples import (
    create_random_images,
    create_tar,
    create_uniform_images,
    read_values_and_labels,
    save_image,
    write_class_directories,
)


def import_single_image(tmp_path, name, image, size=None, **options):
    """Import an image and a black one, and return it as stored."""
    save_image(tmp_path / "set" / "a" / name, image, **options)
    save_image(tmp_path / "set" / "b" / "plain.png", create_uniform_images([0], 16)[0])
    jsnorm.import_data(tmp_path / "set", size=size, test_fraction=1)
    suite = jsnorm.Suite("set")
    return suite.images("test", "clean", 0)[suite.labels("test").argmin()]


def list_stored_files(home):
    return sorted(path for path in (home / "artifacts").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "image", "color"),
    [
        ("grey.PNG", Image.new("L", (16, 16), 70), (70, 70, 70)),
        ("bits.bmp", Image.new("1", (16, 16), 1), (255, 255, 255)),
        ("deep.png", Image.new("I;16", (16, 16), 70 * 257), (70, 70, 70)),
        ("deep.pgm", Image.new("I;16", (16, 16), 70 * 257), (70, 70, 70)),
        ("float.tiff", Image.new("F", (16, 16), 0.2), (51, 51, 51)),
        ("opaque.png", Image.new("RGBA", (16, 16), (200, 40, 10, 255)), (200, 40, 10)),
        ("clear.png", Image.new("RGBA", (16, 16), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (16, 16), (0, 128)), (127, 127, 127)),
        ("palette.gif", Image.new("RGB", (16, 16), (200, 40, 10)).quantize(), (200, 40, 10)),
        ("print.JPEG", Image.new("CMYK", (16, 16), (0, 255, 255, 0)), (255, 0, 0)),
        ("größe 猫.webp", Image.new("RGB", (50, 23), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_import_data_converts_image_modes_to_rgb(tmp_path, name, image, color):
    assert np.abs(import_single_image(tmp_path, name, image) - np.array(color)).max() <= 2


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tiff"])
def test_import_data_applies_exif_rotation(tmp_path, name):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    for directory in "ab":
        save_image(tmp_path / "set" / directory / name, np.rot90(upright), exif=exif)
    jsnorm.import_data(tmp_path / "set", test_fraction=1)
    stored = jsnorm.Suite("set").images("test", "clean", 0)[0]
    assert np.abs(stored.astype(int) - upright).max() <= 2


def test_import_data_applies_xmp_rotation(tmp_path):
    upright = create_random_images(32, 16, 3)
    for directory in "ab":
        xmp = b'<rdf:Description tiff:Orientation="6"/>'
        save_image(
            tmp_path / "set" / directory / "x.webp", np.rot90(upright), xmp=xmp, lossless=True
        )
    jsnorm.import_data(tmp_path / "set", test_fraction=1)
    assert np.array_equal(jsnorm.Suite("set").images("test", "clean", 0)[0], upright)


def test_import_data_rejects_binary_values_as_black(tmp_path):
    for class_name in "ab":
        save_image(tmp_path / "set" / class_name / "x.png", create_random_images(16, 16) % 2)
    with pytest.raises(InvalidInputError, match="all black"):
        jsnorm.import_data(tmp_path / "set", test_fraction=1)


@pytest.mark.parametrize("shape", [(375, 500), (333, 251), (100, 130)])
def test_import_data_resizes_to_224_like_torchvision(tmp_path, shape):
    image = Image.fromarray(create_random_images(*shape, 3))
    expected = np.asarray(transforms.CenterCrop(224)(transforms.Resize(256)(image)))
    assert (
        np.abs(import_single_image(tmp_path, "x.png", image, size=224).astype(int) - expected).max()
        <= 1
    )
    assert (
        get_dataset_info("set").preparation.resized == "short side to 256, centre crop to 224 x 224"
    )


def test_import_data_skips_system_files_and_keeps_class_names(tmp_path):
    names = ("Zebra", unicodedata.normalize("NFD", "éléphant"), "猫")
    root = write_class_directories(tmp_path / "Mes Données", names)
    for extra_file in (".DS_Store", "Zebra/._00.png", "Zebra/Thumbs.db", "Zebra/notes.txt"):
        (root / extra_file).write_text("not an image")
    write_class_directories(root, ["__MACOSX", ".ipynb_checkpoints"])
    (root / "empty").mkdir()
    (root / "Zebra" / "up").symlink_to(root)
    [imported] = jsnorm.import_data(root)
    info = get_dataset_info("mes-données")
    assert info.class_names == ("Zebra", "éléphant", "猫")
    assert (info.train_size, info.test_size) == (12, 3)
    assert "notes.txt" in imported.notes[-1]


def test_import_data_stratifies_and_shuffles_unsplit_directory(tmp_path):
    jsnorm.import_data(write_class_directories(tmp_path / "pets", images_per_class=50))
    (train, train_labels), (test, test_labels) = (
        read_values_and_labels("pets", "train"),
        read_values_and_labels("pets", "test"),
    )
    assert sorted(train + test) == [*range(50), *range(100, 150)]
    assert [value // 100 for value in train + test] == train_labels + test_labels
    assert np.bincount(test_labels).tolist() == [10, 10]
    assert 0.3 < np.mean(train_labels[:40]) < 0.7
    preparation = get_dataset_info("pets").preparation
    assert (preparation.shuffle_seed, preparation.test_fraction) == (0, 0.2)


@pytest.mark.parametrize("test_name", ["test", "Val"])
def test_import_data_keeps_existing_split(tmp_path, test_name):
    write_class_directories(tmp_path / "pets" / "train")
    write_class_directories(tmp_path / "pets" / test_name, images_per_class=2, offset=50)
    jsnorm.import_data(tmp_path / "pets")
    assert sorted(read_values_and_labels("pets")[0]) == [50, 51, 150, 151]
    assert get_dataset_info("pets").train_size == 10


def test_import_data_accepts_classes_named_train_test_or_frost(tmp_path):
    root = write_class_directories(tmp_path / "things", ["frost", "test", "train"])
    shutil.copy(root / "frost" / "00.png", root / "frost" / "frost1.png")
    jsnorm.import_data(root)
    assert get_dataset_info("things").class_names == ("frost", "test", "train")


def test_import_data_reads_archives_like_directories(tmp_path):
    root = write_class_directories(tmp_path / "pets", ["cat", "猫"])
    jsnorm.import_data(root)
    jsnorm.import_data(create_tar(root, tmp_path / "Tarred.tar.gz"))
    jsnorm.import_data(create_tar(root, tmp_path / "zstd.tar.zst"))
    jsnorm.import_data(shutil.make_archive(tmp_path / "zipped", "zip", root))
    names = "pets", "tarred", "zstd", "zipped"
    assert len({jsnorm.Suite(name).get_identity("clean").source for name in names}) == 1
    assert get_dataset_info("zipped").class_names == ("cat", "猫")


def test_import_data_lists_unreadable_images_and_installs_nothing(tmp_path, home):
    root = write_class_directories(tmp_path / "pets")
    (root / "cat" / "empty.jpg").touch()
    (root / "dog" / "phone.HEIC").write_text("ftypheic")
    with pytest.raises(InvalidInputError, match=r"(?s)cat/empty\.jpg.*dog/phone\.HEIC"):
        jsnorm.import_data(root)

    root = write_class_directories(tmp_path / "more")
    save_image(truncated := root / "dog" / "cut.png", create_random_images(8, 8, 3))
    truncated.write_bytes(truncated.read_bytes()[:120])
    with pytest.raises(InvalidInputError, match=r"more\.tar/more/dog/cut\.png"):
        jsnorm.import_data(create_tar(root, tmp_path / "more.tar"))
    names = [info.name for info in list_datasets() if info.task == "image_classification"]
    assert names == ["cifar10", "cifar100", "digits"]
    assert list_stored_files(home) == []


@pytest.mark.parametrize("image_size", [10_000, 60_000])
def test_import_data_rejects_oversized_image_from_header(tmp_path, image_size):
    root = write_class_directories(tmp_path / "pets")
    png = (root / "cat" / "00.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", image_size, image_size) + png[24:29]
    oversized = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (root / "cat" / "vast.png").write_bytes(oversized)
    with pytest.raises(InvalidInputError, match=r"vast\.png.*limit"):
        jsnorm.import_data(root)


def test_import_data_replaces_dataset_only_with_replace(tmp_path, home):
    jsnorm.import_data(write_class_directories(tmp_path / "pets"))
    before, files = jsnorm.Suite("pets").get_identity("fog"), list_stored_files(home)
    old_cell = read_values_and_labels("pets", "test", "contrast", 1)
    jsnorm.import_data(tmp_path / "pets")
    write_class_directories(tmp_path / "pets", offset=20)
    with pytest.raises(ConflictError, match="--replace"):
        jsnorm.import_data(tmp_path / "pets")
    assert list_stored_files(home) == files

    jsnorm.import_data(tmp_path / "pets", replace=True)
    assert jsnorm.Suite("pets").get_identity("fog") != before
    assert read_values_and_labels("pets", "test", "contrast", 1) != old_cell
    assert len(list_stored_files(home)) == len(files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "not a valid dataset name"),
        ({"name": "CIFAR10"}, "built-in"),
        ({"size": 5000}, "--size"),
        ({"test_fraction": 20}, "--test-fraction"),
    ],
)
def test_import_data_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.import_data(write_class_directories(tmp_path / "pets"), **options)


def test_import_data_rejects_unsupported_layouts(tmp_path):
    with pytest.raises(NotFoundError):
        jsnorm.import_data(tmp_path / "nowhere")
    with pytest.raises(InvalidInputError, match="two or more"):
        jsnorm.import_data(write_class_directories(tmp_path / "lonely", ["cat"]))
    with pytest.raises(InvalidInputError, match="not a directory"):
        jsnorm.import_data(tmp_path / "lonely" / "cat" / "00.png")
    write_class_directories(tmp_path / "pets" / "train")
    write_class_directories(tmp_path / "pets" / "test", ["Cat", "dog"])
    with pytest.raises(InvalidInputError, match="'Cat' has no training images"):
        jsnorm.import_data(tmp_path / "pets")
