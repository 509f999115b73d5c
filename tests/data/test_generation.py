"""Registered datasets and corruptions whose samples are not images."""

import json

import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries import corruptions, datasets, tasks
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.export import export_suite
from tests.data.samples import create_random_images, patch_dataset, write_class_directories

SAMPLES = np.random.RandomState(0).normal(size=(12, 2, 50)).astype(np.float32)
TARGETS = SAMPLES.mean(axis=(1, 2))
MASKS = (SAMPLES > 0).astype(np.uint8)


def generate_waves():
    return {"train": (SAMPLES[:7], TARGETS[:7]), "test": (SAMPLES[7:], TARGETS[7:])}


def generate_masks():
    return {"train": (SAMPLES[:7], MASKS[:7]), "test": (SAMPLES[7:], MASKS[7:])}


def add_offset(sample, severity, seed):
    sample += sample.dtype.type(severity + np.random.default_rng(seed).random())
    return sample


def convert_to_float64(sample, severity, seed):
    return sample.astype(np.float64)


def invert_image(image, severity, seed):
    return 255 - image


@pytest.fixture(autouse=True)
def _register_extension(monkeypatch):
    tasks.list_tasks()  # Loads the built-in definitions before the registries are copied.
    for module in (corruptions, datasets, tasks):
        monkeypatch.setattr(module._REGISTRY, "_definitions", dict(module._REGISTRY._definitions))
    tasks.register_task(tasks.TaskDefinition("wave_task", "waves", "wave", ("nll",), "unused:Task"))
    datasets.register_dataset(
        datasets.DatasetDefinition(
            "waves", "wave_task", (2, 50), 7, 5, generator=f"{__name__}:generate_waves"
        )
    )
    modalities = {"add_offset": "wave", "convert_to_float64": "wave", "invert_image": "image"}
    for name, modality in modalities.items():
        corruptions.register_corruption(
            corruptions.CorruptionDefinition(name, "custom", f"{__name__}:{name}", modality)
        )


@pytest.mark.parametrize(
    ("generator", "expected"), [("generate_waves", TARGETS), ("generate_masks", MASKS)]
)
def test_suite_installs_generated_dataset_and_keeps_dtypes(monkeypatch, generator, expected):
    patch_dataset(monkeypatch, "waves", generator=f"{__name__}:{generator}")
    info, suite = get_dataset_info("waves"), jsnorm.Suite("waves")
    np.testing.assert_array_equal(suite.images("train", "clean", 0), SAMPLES[:7], strict=True)
    np.testing.assert_array_equal(suite.labels("test", 1, 4), expected[8:11], strict=True)
    assert suite.info == info
    assert (info.task, info.sample_shape, info.height) == ("wave_task", (2, 50), None)


def test_suite_corrupts_each_sample_independently_of_range():
    suite = jsnorm.Suite("waves")
    suite.images("test", "add_offset", 3, 2, 4)
    actual = suite.images("test", "add_offset", 3)
    expected = suite.generate_samples("test", "add_offset", 3, 0, 5)
    np.testing.assert_array_equal(actual, expected, strict=True)
    offsets = (actual - SAMPLES[7:]).mean(axis=(1, 2))
    assert ((offsets > 3) & (offsets < 4)).all()
    assert len(set(offsets.round(3))) == 5
    assert not np.array_equal(jsnorm.Suite("waves", seed=1).images("test", "add_offset", 3), actual)
    assert suite.get_identity("add_offset").constants is None


@pytest.mark.parametrize(
    ("corruption", "message"),
    [("fog", "modality 'image', not 'wave'"), ("convert_to_float64", "returned float64")],
)
def test_suite_rejects_incompatible_corruption(corruption, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.Suite("waves").images("test", corruption, 1)


def test_suite_rejects_generator_that_contradicts_definition(monkeypatch):
    patch_dataset(monkeypatch, "waves", test_size=6)
    with pytest.raises(InvalidInputError, match=r"\(5, 2, 50\).*expected \(6, 2, 50\)"):
        jsnorm.Suite("waves").labels("test")


def test_export_suite_keeps_float_samples_and_targets(tmp_path):
    suite = jsnorm.Suite("waves")
    samples, targets = map(np.load, export_suite(suite, tmp_path / "export", ["add_offset"]))
    np.testing.assert_array_equal(samples[5:10], suite.images("test", "add_offset", 2), strict=True)
    np.testing.assert_array_equal(targets, np.tile(TARGETS[7:], 5), strict=True)


def test_corrupt_applies_registered_image_function():
    images = create_random_images(3, 8, 8, 3)
    assert np.array_equal(jsnorm.corrupt(images, "invert_image"), 255 - images)


def test_get_dataset_info_reads_manifest_without_task_as_images(tmp_path, home):
    jsnorm.import_data(write_class_directories(tmp_path / "pets"))
    path = home / "artifacts/datasets/pets/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["task"], manifest["sample_shape"]
    path.write_text(json.dumps(manifest))
    info = get_dataset_info("pets")
    assert (info.task, info.sample_shape) == ("image_classification", (8, 8, 3))
