"""The task's importer: recognize a layout of point clouds, and install it."""

from pathlib import Path

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.importers.directories import list_directory
from jsnorm.data.importers.installation import ImportRequest, ImportResult, resolve_dataset_name
from jsnorm.tasks.point_cloud_classification.importers import arrays, modelnet_c
from jsnorm.tasks.point_cloud_classification.importers.class_directories import (
    has_shape_files,
    read_class_directories,
)
from jsnorm.tasks.point_cloud_classification.importers.installation import (
    install_point_clouds,
)

HDF5_SUFFIXES = (".h5", ".hdf5")


def import_point_clouds(
    request: ImportRequest, path: Path, default_name: str
) -> list[ImportResult] | None:
    """Return None unless `path` has point clouds."""
    if files := _find_hdf5_files(path):
        _reject_image_options(request)
        if path.is_dir() and modelnet_c.find_cell_files(files[0].parent):
            return [modelnet_c.import_modelnet_c(request, files[0].parent, default_name)]
        source, published_name = arrays.read_hdf5_files(request, files)
        default_name = published_name or default_name
    elif not path.is_dir():
        return None
    elif pairs := arrays.find_point_arrays(path):
        _reject_image_options(request)
        source = arrays.read_npz(request, path, pairs)
    elif has_shape_files(path):
        _reject_image_options(request)
        source = read_class_directories(request, path, default_name)
    else:
        return None
    name = resolve_dataset_name(request, default_name)
    return [install_point_clouds(request, name, source)]


def _find_hdf5_files(path: Path, depth: int = 3) -> list[Path]:
    """Look in `path`, in its only subdirectory, or in ScanObjectNN's `main_split`."""
    directories, files = list_directory(path) if path.is_dir() else ([], [path])
    directories = [d for d in directories if d.name == "main_split"] or directories
    if not directories:
        return [file for file in files if file.suffix.lower() in HDF5_SUFFIXES]
    # An HDF5 file beside several directories is more likely a model's weights than a dataset.
    return _find_hdf5_files(directories[0], depth - 1) if depth and len(directories) == 1 else []


def _reject_image_options(request: ImportRequest) -> None:
    request.reject_crop_options()
    request.reject_label_file()
    if request.image_size or request.bit_depth or request.merge_subdirectories:
        raise InvalidInputError(
            "--size, --bit-depth and --merge-subdirectories apply to images, not to point clouds"
        )
