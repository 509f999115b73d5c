import numpy as np
import pytest
from PIL import Image

from jsnorm.core.errors import ConflictError, InvalidInputError, TooLargeError
from jsnorm.data.importers.detection import import_data
from jsnorm.data.suite import Suite

pytestmark = pytest.mark.usefixtures("home")


def save_image(path, pixels, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    if palette is not None:
        image.putpalette(palette)
    image.save(path)


def create_mask(values, size=(6, 8)):
    return np.resize(values, size).astype(np.uint8)


def save_pair(image_path, mask_path, values, size=(6, 8), palette=None):
    """The image's red channel repeats the mask, which shows whether they stay paired."""
    mask = create_mask(values, size)
    save_image(image_path, np.dstack([mask, np.full(size, 90), np.full(size, 200)]))
    save_image(mask_path, mask, palette)


def save_directory(root, values=(0, 1, 2, 255), count=5):
    for index in range(count):
        name = f"{index}.png"
        save_pair(root / "images" / name, root / "masks" / name, np.roll(values, index))
    return root


def import_suite(path, **options):
    import_data(path, "own", **options)
    return Suite("own")


def test_import_camvid_ignores_void(tmp_path):
    for split in "train", "val", "test":
        root = tmp_path / "data" / "CamVid"
        save_pair(root / split / "a.jpg", root / f"{split}annot" / "a.png", [0, 10, 11])
    [result] = import_data(tmp_path / "data", "own")
    suite = Suite("own")
    assert result.notes == ("Not imported: val.",)
    assert (suite.info.task, suite.info.classes) == ("semantic_segmentation", 11)
    assert np.array_equal(suite.labels("test")[0], create_mask([0, 10, 255]))


def test_import_cityscapes_maps_label_ids_and_tests_on_val(tmp_path):
    root = tmp_path / "data"
    for split, values in ("train", [7, 8]), ("val", [0, 7, 18, 23, 26, 30, 33]), ("test", [1]):
        stem = f"{split}/ulm/ulm_000000_000019"
        mask_path = root / f"gtFine/{stem}_gtFine_labelIds.png"
        save_pair(root / f"leftImg8bit/{stem}_leftImg8bit.png", mask_path, values)
        save_image(root / f"gtFine/{stem}_gtFine_color.png", np.zeros((6, 8, 3)))
    import_data(root, "cityscapes")
    suite = Suite("cityscapes")
    assert (suite.info.classes, suite.info.class_names[13]) == (19, "car")
    assert np.array_equal(suite.labels("test")[0], create_mask([255, 0, 255, 10, 13, 255, 18]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_import_voc_reads_palette_indices_and_pads(tmp_path, encoding):
    root = tmp_path / "data" / "VOCdevkit" / "VOC2012"
    palette = np.random.default_rng(0).bytes(768)
    for stem, size in ("a", (8, 6)), ("b", (6, 8)):
        mask_path = root / f"SegmentationClass/{stem}.png"
        save_pair(root / f"JPEGImages/{stem}.jpg", mask_path, [0, 15, 20, 255], size, palette)
    save_image(root / "JPEGImages/unlisted.jpg", np.zeros((6, 8, 3)))
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for split, stem in ("train", "a"), ("val", "b"):
        (root / f"ImageSets/Segmentation/{split}.txt").write_text(f"{stem}\r\n", encoding)
    suite = import_suite(tmp_path / "data")
    [mask], [image] = suite.labels("test"), suite.images("test", "clean", 0)
    assert (suite.info.classes, mask.shape) == (21, (8, 8))
    assert np.array_equal(mask[:6], create_mask([0, 15, 20, 255]))
    assert (mask[6:] == 255).all()
    with Image.open(root / "JPEGImages/b.jpg") as expected:
        assert np.array_equal(image[:6], expected)


def test_import_ade20k_ignores_zero(tmp_path):
    root = tmp_path / "data"
    for split in "training", "validation":
        save_pair(root / f"images/{split}/a.jpg", root / f"annotations/{split}/a.png", [0, 1, 150])
    (root / "objectInfo150.txt").touch()
    assert np.array_equal(import_suite(root).labels("test")[0], create_mask([255, 0, 149]))


@pytest.mark.parametrize(
    ("images", "masks"),
    [("img_dir/{}", "ann_dir/{}"), ("{}/images", "{}/masks"), ("images", "annotations")],
)
def test_import_directories_keeps_pairs(tmp_path, images, masks):
    root = tmp_path / "data"
    for index, split in enumerate(["train"] * 4 + ["val"]):
        paths = (root / pattern.format(split) / f"{index}.png" for pattern in (images, masks))
        save_pair(*paths, np.roll([0, 1, 2, 2, 255], index))
    suite = import_suite(root)
    assert (suite.info.train_size, suite.info.test_size, suite.info.classes) == (4, 1, 3)
    assert len(np.unique([*suite.labels("train"), *suite.labels("test")], axis=0)) == 5
    for split in "train", "test":
        assert np.array_equal(suite.images(split, "clean", 0)[..., 0], suite.labels(split))


def test_import_binary_masks_has_two_classes(tmp_path):
    suite = import_suite(save_directory(tmp_path / "data", [0, 255]))
    assert suite.info.classes == 2
    assert np.array_equal(suite.labels("train"), suite.images("train", "clean", 0)[..., 0] // 255)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (None, r"no mask in .*\n.*3\.png"),
        (np.zeros((5, 8)), r"3\.png: 5 x 8, but its image is 6 x 8"),
        (np.full((6, 8), 7), r"none of the 3 classes has:\n.*3\.png: 7"),
        (np.full((6, 8, 3), (128, 0, 0)), r"3\.png: the mask has colors"),
    ],
)
def test_import_names_invalid_mask(tmp_path, pixels, message):
    root = save_directory(tmp_path / "data")
    (root / "classes.txt").write_text("\ufeffsky\r\nroad\r\ncar\r\n")
    (root / "masks/3.png").unlink()
    if pixels is not None:
        save_image(root / "masks/3.png", pixels)
    with pytest.raises(InvalidInputError, match=message):
        import_data(root)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_reads_class_names_as_windows_saves_them(tmp_path, encoding):
    root = save_directory(tmp_path / "data")
    (root / "classes.txt").write_text("sky\r\nstraße\r\ncar\r\n\r\n", encoding)
    assert list(import_suite(root).info.class_names) == ["sky", "straße", "car"]


def test_import_rejects_gray_levels(tmp_path):
    with pytest.raises(InvalidInputError, match=r"0\.png has the label 128"):
        import_data(save_directory(tmp_path / "data", [0, 128, 255]))


def test_import_with_size_scales_only_large_images(tmp_path):
    root = save_directory(tmp_path / "data")
    save_pair(root / "images/large.png", root / "masks/large.png", [0, 2], (60, 80))
    with pytest.raises(TooLargeError, match=r"large\.png.*--size"):
        import_data(root)
    suite = import_suite(root, size=8, test_fraction=1)
    assert suite.labels("test").shape == (6, 6, 8)
    assert sum(set(mask.ravel()) <= {0, 2} for mask in suite.labels("test")) == 1


def test_import_requires_replace_for_other_masks(tmp_path):
    root = save_directory(tmp_path / "data")
    expected = import_suite(root).labels("train")
    import_suite(root)
    save_directory(root, [1, 0])
    with pytest.raises(ConflictError):
        import_suite(root)
    assert np.array_equal(Suite("own").labels("train"), expected)
    assert import_suite(root, replace=True).info.classes == 2
