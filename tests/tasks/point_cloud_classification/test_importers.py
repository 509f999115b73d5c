import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import pdist

from jsnorm import Suite, import_data
from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.tasks.point_cloud_classification.importers.shape_files import read_shape

pytestmark = pytest.mark.usefixtures("home")

HDF5_DIRECTORY = Path(__file__).with_name("hdf5")
"""Gzip-compressed `CLOUDSxPOINTS.h5` files from h5py, with the values of `create_hdf5_values`."""
POINTS = np.array([[1.5, 0, 0], [-1.5, 0, 0], [0, 0.5, 0.25], [0, -0.5, -0.25]])


def create_hdf5_values(cloud_count, point_count):
    return np.arange(cloud_count * point_count * 3).reshape(cloud_count, -1, 3) % 17 / 16


def copy_hdf5_files(directory, **stems):
    directory.mkdir(parents=True, exist_ok=True)
    for target, source in stems.items():
        shutil.copy(HDF5_DIRECTORY / f"{source}.h5", directory / f"{target}.h5")
    return directory


def load_clouds(name, split="test"):
    return Suite(name).images(split, "clean", 0)


def test_import_npz_requires_up_axis_and_stores_y_up(tmp_path):
    labels = np.arange(20) // 10
    clouds = 7 + 100 * POINTS * np.where(labels, -1, 1)[:, None, None]
    np.savez(file := tmp_path / "parts.npz", points=clouds, labels=labels, class_names=["a", "b"])
    with pytest.raises(InvalidInputError, match="--up-axis"):
        import_data(file)
    [result] = import_data(file, up_axis="z")
    assert result.summary == "16 train and 4 test clouds of 4 points, in 2 classes"
    suite = Suite("parts")
    assert (suite.info.preparation.up_axis, suite.info.class_names) == ("z", ("a", "b"))
    signs = np.where(suite.labels("train"), -1, 1)[:, None, None]
    np.testing.assert_allclose(load_clouds("parts", "train"), signs * POINTS[:, [0, 2, 1]] / 1.5)
    with pytest.raises(ConflictError, match="up axis"):
        import_data(file, up_axis="y")
    identity = suite.get_identity("clean")
    import_data(file, up_axis="y", replace=True)
    assert Suite("parts").get_identity("clean") != identity


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((4, 8, 2)), r"not float64 \(4, 8, 2\)"),
        (np.zeros((3, 8, 3)), "3 clouds, but 4 labels"),
        (np.full((4, 8, 3), np.nan), "cloud 0 has NaN"),
    ],
)
def test_import_npz_rejects_invalid_points(points, message, tmp_path):
    np.savez(tmp_path / "parts.npz", points=points, labels=[0, 1, 0, 1])
    with pytest.raises(InvalidInputError, match=message):
        import_data(tmp_path / "parts.npz", up_axis="y")


@pytest.mark.parametrize("step", [1, -1])
def test_import_modelnet40_and_modelnet_c_in_either_order(step, tmp_path):
    clean = {"ply_data_train0": "40x8", "ply_data_train1": "40x8", "ply_data_test0": "40x8"}
    corrupted = {"clean": "40x8", "dropout_global_0": "40x6"}
    for directory, stems in [("hdf5", clean), ("modelnet_c", corrupted)][::step]:
        import_data(copy_hdf5_files(tmp_path / directory, **stems))
    suite = Suite("modelnet40")
    assert (suite.info.train_size, suite.info.class_names[39]) == (80, "xbox")
    assert suite.labels("test").tolist() == list(range(40))[::-1]
    assert np.array_equal(load_clouds("modelnet40"), create_hdf5_values(40, 8))
    assert np.array_equal(suite.images("test", "dropout_global", 1), create_hdf5_values(40, 6))
    assert suite.get_identity("dropout_global").origin == "published"
    with pytest.raises(InvalidInputError, match="has 6 points in a cloud; jitter at severity 3"):
        import_data(copy_hdf5_files(tmp_path / "modelnet_c", jitter_2="40x6"))


def test_import_scanobjectnn_reads_hardest_variant(tmp_path):
    stems = {"training_objectdataset": "40x8", "test_objectdataset": "40x8"}
    stems |= {f"{stem}_augmentedrot_scale75": "15x1030" for stem in stems}
    copy_hdf5_files(tmp_path / "h5_files" / "main_split", **stems)
    (tmp_path / "h5_files" / "split1").mkdir()
    import_data(tmp_path / "h5_files")
    assert Suite("scanobjectnn").info.class_names[10] == "bed"
    assert np.array_equal(load_clouds("scanobjectnn"), create_hdf5_values(15, 1030)[:, :1024])


def test_import_hdf5_names_truncated_file(tmp_path):
    (tmp_path / "cut.h5").write_bytes((HDF5_DIRECTORY / "40x8.h5").read_bytes()[:4000])
    with pytest.raises(InvalidInputError, match=r"cut\.h5 is truncated"):
        import_data(tmp_path / "cut.h5", up_axis="y")


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}"])
def test_import_meshes_samples_surfaces(layout, tmp_path):
    meshes = {"ball": trimesh.creation.icosphere(2), "tower": trimesh.creation.box((1, 1, 20))}
    for name, mesh in meshes.items():
        for split, suffix in ("train", "stl"), ("test", "ply"):
            directory = tmp_path / "parts" / layout.format(name=name, split=split)
            directory.mkdir(parents=True)
            mesh.export(directory / f"0.{suffix}")
    (tmp_path / "parts" / "README.txt").write_text("Two meshes")
    import_data(tmp_path / "parts", up_axis="z", points=64)
    for split in "train", "test":
        ball, tower = load_clouds("parts", split)[Suite("parts").labels(split).argsort()]
        assert np.linalg.norm(ball, axis=1).min() > 0.8
        assert pdist(ball).min() > 0.2, "farthest-point sampling spaces the points evenly"
        assert np.ptp(tower, axis=0).argmax() == 1
    (directory / "1.off").write_text("OFF\n8 12 0\n0 0 0\n")
    with pytest.raises(InvalidInputError, match=r"1\.off is truncated"):
        import_data(tmp_path / "parts", up_axis="z", points=64)


def test_read_shape_accepts_modelnet40_header_fault(shared):
    raw = shared / "data" / "modelnet10" / "raw"
    expected, actual = (
        read_shape(raw / edition / "bathtub" / "train" / "bathtub_0002.off", 32)
        for edition in ("ModelNet10", "ModelNet40")
    )
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("header", "row", "decimal"),
    [
        ("", "{x} {y}  {z}\n", "."),
        ("4\n", "{x},{y},{z},0,0,1\r\n", "."),
        ("\ufeffid;Z;Y;X\n", "9;{z};{y};{x}\n", ","),
        ("# scan\n//X\tY\tZ\n", "{x}\t{y}\t{z}\n\n", "."),
    ],
)
def test_read_shape_accepts_text_dialect(header, row, decimal, tmp_path):
    rows = "".join(row.format(x=x, y=y, z=z) for x, y, z in POINTS)
    (file := tmp_path / "scan.txt").write_text(header + rows.replace(".", decimal))
    np.testing.assert_allclose(read_shape(file, 4), POINTS / 1.5)
    with pytest.raises(InvalidInputError, match="has 4 points, and 5 are required"):
        read_shape(file, 5)


def test_read_shape_rejects_spreadsheet_error(tmp_path):
    (file := tmp_path / "scan.csv").write_text("x,y,z\n#N/A,0,0\n1,2,3\n4,5,6\n")
    with pytest.raises(InvalidInputError, match="#N/A"):
        read_shape(file, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_import_resampled_modelnet_follows_split_lists(tmp_path, encoding):
    root = tmp_path / "resampled"
    for name in "bed", "night_stand":
        (root / name).mkdir(parents=True)
        for index in 1, 2, 3:
            np.savetxt(root / name / f"{name}_{index}.txt", [*POINTS, [9, 9, 9]], delimiter=",")
    (root / "modelnet40_train.txt").write_text("bed_1\nbed_2\nnight_stand_1\n", encoding)
    (root / "modelnet40_test.txt").write_text("night_stand_3\n", encoding)
    import_data(root, points=4)
    suite = Suite("resampled")
    assert (suite.info.class_names, suite.info.train_size) == (("bed", "night_stand"), 3)
    np.testing.assert_allclose(load_clouds("resampled"), [POINTS / 1.5])
