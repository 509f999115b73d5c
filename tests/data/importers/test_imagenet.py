import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from timm.data import create_transform
from torchvision import transforms
from torchvision.datasets.imagenet import parse_devkit_archive

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from tests.data.samples import (
    create_random_images,
    create_tar,
    create_uniform_images,
    read_values_and_labels,
    save_image,
    write_cifar_c_directory,
    write_class_directories,
)

OUTPUTS = [65, 970, 230, 65, *range(1000)]
"""Of each labeled image. Only the first four exist, and image n has the pixel value 10 n."""
NAMES = [f"ILSVRC2012_val_{number:08}" for number in range(1, len(OUTPUTS) + 1)]
EXPECTED = {10: 65, 20: 970, 30: 230, 40: 65}
KAGGLE_LINES = [
    "ImageId,PredictionString",
    *(f"{n},{IMAGENET_CLASSES[i]} 1 2 3 4 " for n, i in zip(NAMES, OUTPUTS, strict=True)),
]


def write_images(directory):
    for number, name in enumerate(NAMES[:4], 1):
        image = create_uniform_images([10 * number])[0]
        save_image(directory / f"{name}.JPEG", image, format="PNG")
    return directory


def write_lines(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines))
    return file


def write_devkit(root):
    """Its ids number the classes in another order than the outputs, and continue for ancestors."""
    directory = root / "ILSVRC2012_devkit_t12" / "data"
    directory.mkdir(parents=True)
    names = [*reversed(IMAGENET_CLASSES), "n00001740"]
    rows = [(i, name, "words", "gloss", i // 1001) for i, name in enumerate(names, 1)]
    fields = "ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"
    synsets = np.array(rows, [(field, object) for field in fields])[:, None]
    savemat(directory / "meta.mat", {"synsets": synsets})
    write_lines(directory / "ILSVRC2012_validation_ground_truth.txt", [1000 - i for i in OUTPUTS])
    return directory.parent


def read_labels(name="imagenet", split="test"):
    return dict(zip(*read_values_and_labels(name, split), strict=True))


def test_import_reads_archives_as_torchvision_does(tmp_path, monkeypatch):
    downloads = tmp_path / "downloads"
    downloads.mkdir()
    shutil.make_archive(downloads / "ILSVRC2012_img_val", "tar", write_images(tmp_path / "images"))
    create_tar(write_devkit(tmp_path), downloads / "ILSVRC2012_devkit_t12.tar.gz")
    saved = []
    monkeypatch.setattr("torchvision.datasets.imagenet._verify_archive", lambda *_: None)
    monkeypatch.setattr("torch.save", lambda value, _: saved.extend(value))
    parse_devkit_archive(downloads)
    for path in downloads, downloads / "ILSVRC2012_img_val.tar":
        [result] = jsnorm.import_data(path)
        info = jsnorm.Suite(result.name).info
        assert (info.name, info.class_names, info.train_size) == ("imagenet", IMAGENET_CLASSES, 0)
        assert [IMAGENET_CLASSES[i] for _, i in sorted(read_labels().items())] == saved[1][:4]
        assert "1,000 of the 1,004 labeled images are absent." in result.notes


@pytest.mark.parametrize(
    ("file_name", "lines"),
    [
        ("LOC_val_solution.csv", KAGGLE_LINES),
        ("LOC_val_solution.csv", [f"{i};{line}\r" for i, line in enumerate(KAGGLE_LINES)]),
        ("imagenet_2012_validation_synset_labels.txt", [IMAGENET_CLASSES[i] for i in OUTPUTS]),
        ("val.txt", [f"{name}.JPEG {i}" for name, i in zip(NAMES, OUTPUTS, strict=True)]),
    ],
)
def test_import_finds_label_file_above_images(file_name, lines, tmp_path):
    directory = write_images(tmp_path / "kaggle/ILSVRC/Data/CLS-LOC/val")
    write_lines(tmp_path / "kaggle" / file_name, lines)
    for path in tmp_path / "kaggle", directory:
        jsnorm.import_data(path)
        assert read_labels() == EXPECTED


def test_import_matches_class_directories_and_imagenet_c(tmp_path):
    devkit = write_devkit(tmp_path / "elsewhere")
    jsnorm.import_data(write_images(tmp_path / "val"), labels=devkit)
    for name, index in zip(NAMES[:4], OUTPUTS, strict=False):
        for directory in "sorted", "noise/gaussian_noise/1":
            target = tmp_path / directory / IMAGENET_CLASSES[index]
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(tmp_path / "val" / f"{name}.JPEG", target)
    jsnorm.import_data(tmp_path / "sorted")
    jsnorm.import_data(tmp_path / "noise")
    values, labels = read_values_and_labels("imagenet", "test", "gaussian_noise", 1)
    assert dict(zip(values, labels, strict=True)) == EXPECTED
    assert read_values_and_labels("sorted")[0] == values


def test_import_restricts_validation_images_to_training_classes(tmp_path):
    write_images(tmp_path / "pair" / "val")
    write_class_directories(tmp_path / "pair" / "train", [IMAGENET_CLASSES[i] for i in (65, 970)])
    jsnorm.import_data(tmp_path / "pair", labels=write_lines(tmp_path / "a.csv", KAGGLE_LINES))
    assert read_labels("pair") == {10: 0, 20: 1, 40: 0}
    assert jsnorm.Suite("pair").info.train_size == 10


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (None, "No label file was found"),
        ([490, 361, 171, 822], "need the meta.mat"),
        (KAGGLE_LINES[:3], "no label for 2 .*ILSVRC2012_val_00000003"),
        ([*KAGGLE_LINES[:5], f"{NAMES[0]},n01440764"], "line 6: .* has a second class"),
        ([f"{NAMES[0]}.JPEG 1000"], "line 1: expected a WordNet id or an index"),
        (["n01440764 tench, Tinca tinca"] * 4, "line 1: expected one WordNet id"),
    ],
)
def test_import_rejects_unusable_labels(lines, message, tmp_path):
    labels = lines and write_lines(tmp_path / "labels.txt", lines)
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.import_data(write_images(tmp_path / "val"), labels=labels)


def test_import_names_imagenet_v2_classes_and_holds_nothing_out(tmp_path):
    root = tmp_path / "imagenetv2-matched-frequency-format-val"
    archive = create_tar(write_class_directories(root, ["10", "2"]), tmp_path / "download.tar")
    for path in root, archive:
        [result] = jsnorm.import_data(path)
        info = jsnorm.Suite(result.name).info
        assert (info.class_names, info.train_size) == (IMAGENET_CLASSES, 0)
        assert read_labels(result.name) == {
            v + i: c for v, c in ((0, 10), (100, 2)) for i in range(5)
        }


@pytest.mark.parametrize(
    ("name", "test_fraction", "test_size"),
    [("imagenet-r", None, 10), ("imagenet-r", 0.2, 2), ("imagenet-100", None, 2)],
)
def test_import_holds_out_nothing_of_published_test_set(name, test_fraction, test_size, tmp_path):
    root = write_class_directories(tmp_path / name, IMAGENET_CLASSES[:2])
    jsnorm.import_data(root, test_fraction=test_fraction)
    assert jsnorm.Suite(name).info.test_size == test_size


def test_import_reads_cifar10_1_as_published(shared):
    directory = shared / "data" / "cifar10.1"
    images, labels = (np.load(directory / f"cifar10.1_v6_{n}.npy") for n in ("data", "labels"))
    for path in directory, directory / "cifar10.1_v6_data.npy":
        [result] = jsnorm.import_data(path)
        suite = jsnorm.Suite(result.name)
        assert (result.name, suite.info.train_size) == ("cifar10-1", 0)
        assert suite.info.class_names == jsnorm.Suite("cifar10").info.class_names
        actual = zip(
            map(bytes, suite.images("test", "clean", 0)), suite.labels("test"), strict=True
        )
        assert sorted(actual) == sorted(zip(map(bytes, images), labels, strict=True))


@pytest.mark.parametrize("shape", [(50, 77), (61, 43), (32, 32)])
@pytest.mark.parametrize(
    ("crop_ratio", "interpolation", "short_side"),
    [(0.95, "bicubic", 33), (0.888889, None, 36), (None, "nearest", 32)],
)
def test_import_crops_exactly_as_torchvision(
    shape, crop_ratio, interpolation, short_side, tmp_path
):
    image = create_random_images(*shape, 3)
    for name in "ab":
        save_image(tmp_path / "files" / name / "0.png", image)
    np.savez(tmp_path / "arrays.npz", images=[image, image], labels=[0, 1])
    mode = transforms.InterpolationMode(interpolation or "bilinear")
    expected = transforms.CenterCrop(32)(
        transforms.Resize(short_side, mode)(Image.fromarray(image))
    )
    for name in "files", "arrays.npz":
        options = {"crop_ratio": crop_ratio, "interpolation": interpolation, "test_fraction": 1}
        [result] = jsnorm.import_data(tmp_path / name, size=32, **options)
        assert (jsnorm.Suite(result.name).images("test", "clean", 0) == np.asarray(expected)).all()


def test_import_rejects_options_that_would_be_ignored(tmp_path):
    classes = write_class_directories(tmp_path / "pets")
    for path, options, message in (
        (classes, {"crop_ratio": 95}, "--crop-ratio must be"),
        (classes, {"crop_mode": "squish"}, "nearest valid value is 'squash'"),
        (classes, {"interpolation": "cubic"}, "nearest valid value is 'bicubic'"),
        (classes, {"labels": write_lines(tmp_path / "a.csv", KAGGLE_LINES)}, "--labels applies"),
        (write_cifar_c_directory(tmp_path / "a-c"), {"crop_ratio": 0.9}, "apply only to"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            jsnorm.import_data(path, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_reads_label_file_saved_on_windows(encoding, tmp_path):
    (file := tmp_path / "labels.txt").write_text("\r\n".join(KAGGLE_LINES), encoding)
    jsnorm.import_data(write_images(tmp_path / "val"), labels=file)
    assert read_labels() == EXPECTED


def list_values_in_source_order(name):
    values = read_values_and_labels(name)[0]
    return [values[i] for i in jsnorm.Suite(name).get_source_positions(0, 4).argsort()]


def test_source_order_is_that_of_the_files_and_not_of_their_classes(tmp_path):
    write_lines(tmp_path / "LOC_val_solution.csv", KAGGLE_LINES)
    jsnorm.import_data(write_images(tmp_path / "val"))
    assert list_values_in_source_order("imagenet") == [10, 20, 30, 40]

    write_class_directories(tmp_path / "tiny/train", ["a", "b"])
    rows = [
        f"{NAMES[index]}.JPEG\t{name}" for index, name in zip([2, 0, 3, 1], "baba", strict=True)
    ]
    write_images(tmp_path / "tiny/val/images")
    write_lines(tmp_path / "tiny/val/val_annotations.txt", rows)
    jsnorm.import_data(tmp_path / "tiny")
    assert list_values_in_source_order("tiny") == [30, 10, 40, 20]


@pytest.mark.parametrize("shape", [(50, 77), (61, 43), (32, 32)])
@pytest.mark.parametrize("crop_ratio", [1, 0.9])
def test_import_squashes_exactly_as_timm(shape, crop_ratio, tmp_path):
    image = create_random_images(*shape, 3)
    for name in "ab":
        save_image(tmp_path / "files" / name / "0.png", image)
    options = {"crop_mode": "squash", "interpolation": "bicubic"}
    transform = create_transform(32, crop_pct=crop_ratio, normalize=False, **options)
    expected = transform(Image.fromarray(image)).permute(1, 2, 0).numpy()
    jsnorm.import_data(
        tmp_path / "files", size=32, crop_ratio=crop_ratio, test_fraction=1, **options
    )
    assert (jsnorm.Suite("files").images("test", "clean", 0) == expected).all()
