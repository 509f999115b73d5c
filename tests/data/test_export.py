import json

import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import ConflictError, DataMissingError
from jsnorm.data.cache import Cache
from jsnorm.data.export import export_suite
from jsnorm.data.store import DataStore
from tests.data.samples import create_uniform_images


def test_export_suite_writes_cifar_c_layout(tmp_path):
    suite = jsnorm.Suite("digits", seed=2)
    export_suite(suite, tmp_path / "out", ["shot_noise"], start=5, stop=25)
    clean = suite.images("test", "clean", 0, 5, 25)
    cells = [jsnorm.corrupt(clean, "shot_noise", severity, seed=2) for severity in range(1, 6)]
    assert np.array_equal(np.load(tmp_path / "out" / "shot_noise.npy"), np.concatenate(cells))
    labels = np.load(tmp_path / "out" / "labels.npy")
    assert (labels.dtype, labels.tolist()) == (np.uint8, suite.labels("test", 5, 25).tolist() * 5)
    record = json.loads((tmp_path / "out" / "identity.json").read_text())
    assert (record["images"], record["corruptions"]["shot_noise"]["seed"]) == ([5, 25], 2)
    assert Cache(DataStore()).list_entries() == []


def test_export_suite_keeps_labels_above_255(tmp_path):
    np.savez(tmp_path / "many.npz", x_test=create_uniform_images([1, 2]), y_test=[300, 0])
    jsnorm.import_data(tmp_path / "many.npz")
    export_suite(jsnorm.Suite("many"), tmp_path / "out", ["contrast"])
    assert np.load(tmp_path / "out" / "labels.npy").tolist() == [300, 0] * 5


def test_export_suite_rejects_overwrite_and_mixed_exports(tmp_path):
    suite, output_directory = jsnorm.Suite("digits"), tmp_path / "out"
    with pytest.raises(DataMissingError):
        export_suite(suite, output_directory, ["contrast", "frost"])
    assert not output_directory.exists()
    export_suite(suite, output_directory, ["contrast"], stop=4)
    with pytest.raises(ConflictError, match="--replace"):
        export_suite(suite, output_directory, ["contrast"], stop=2)
    with pytest.raises(ConflictError, match=r"contrast\.npy is not part"):
        export_suite(suite, output_directory, ["fog"], stop=2, replace=True)
    export_suite(suite, output_directory, ["contrast"], stop=2, replace=True)
    assert len(np.load(output_directory / "contrast.npy")) == 10
