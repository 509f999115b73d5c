"""Give `evaluate` a torch `Dataset` or a directory as a dataset in a temporary store."""

import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset

from jsnorm.core.errors import InvalidInputError, NotFoundError
from jsnorm.core.progress import DataProgressCallback, convert_data_callback
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.core.settings import Settings
from jsnorm.data import arrays
from jsnorm.data.arrays import Images, iterate_blocks
from jsnorm.data.catalog import list_download_names
from jsnorm.data.frost import copy_frost_images
from jsnorm.data.images import convert_to_rgb
from jsnorm.data.importers.detection import import_path
from jsnorm.data.importers.installation import ImportRequest, derive_dataset_name
from jsnorm.data.resizing import ImageSize, choose_size, resize_and_crop
from jsnorm.data.store import DATASET_NAME_PATTERN, DataStore, compute_split_digest, write_samples
from jsnorm.layers.state import probe_model
from jsnorm.models.classifier import Classifier
from jsnorm.schemas.datasets import Manifest, SplitFiles
from jsnorm.tasks.classification import unwrap_logits

type DatasetSource = str | os.PathLike[str] | Dataset[Any]

_SIZE_SAMPLE_COUNT = 32
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")
_RANGE_TOLERANCE = 1e-3


@contextmanager
def open_dataset(
    source: DatasetSource, model: nn.Module, progress: DataProgressCallback | None = None
) -> Iterator[tuple[str, Settings]]:
    """Provide the name and the settings with which a `Suite` reads `source` during the block."""
    store = DataStore()
    if isinstance(source, str) and not _is_path(source, store):
        yield source, store.settings
        return
    with store.create_temporary_directory() as directory:
        settings = store.settings.model_copy(update={"artifact_url": str(directory)})
        request = ImportRequest(
            DataStore(settings), convert_data_callback(progress), test_only=True
        )
        if isinstance(source, str | os.PathLike):
            name = _store_files(request, Path(source).expanduser())
        else:
            name = _store_items(request, source, model)
        copy_frost_images(store, request.store)
        yield name, settings
        copy_frost_images(request.store, store)  # So that they are downloaded only once.


def _is_path(source: str, store: DataStore) -> bool:
    """A dataset's name takes precedence over a directory of that name."""
    if find_dataset(source) or store.get_manifest(source):
        return False
    return os.sep in source or (bool(source) and Path(source).expanduser().exists())


def _choose_name(file_name: str) -> str:
    """Avoid a built-in name, since the samples may not be that dataset's."""
    name = derive_dataset_name(file_name)
    is_usable = DATASET_NAME_PATTERN.fullmatch(name) and name not in list_download_names()
    return name if is_usable else f"local-{name}".strip("-")


def _store_files(request: ImportRequest, path: Path) -> str:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    file_name = path.resolve().name if path.is_dir() else path.stem
    if (name := _choose_name(file_name)) != derive_dataset_name(file_name):
        request = replace(request, name=name)
    import_path(request, path)
    names = request.store.list_dataset_names()
    if len(names) != 1:
        raise InvalidInputError(
            f"dataset must be the path of one dataset, and {path} has {', '.join(names) or 'none'}"
        )
    manifest = request.store.get_manifest(names[0])
    # The other tasks' importers hold out a fraction of data that has no split.
    if manifest and manifest.preparation.test_fraction not in (None, 1):
        import_path(replace(request, test_fraction=1, replace=True), path)
    return names[0]


def _store_items(request: ImportRequest, dataset: Any, model: nn.Module) -> str:
    """Store the items in their order, a block at a time."""
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, IterableDataset):
        raise InvalidInputError(
            "dataset must be a name, a path, or a Dataset with a length and indexed items, not "
            f"{type(dataset).__name__}; for a DataLoader, pass its .dataset"
        )
    if not (count := len(dataset)):
        raise InvalidInputError("dataset has no items")
    name = _choose_name(type(_unwrap_subsets(dataset)).__name__)
    size, sampled_items = _sample_items(dataset)
    labels = np.empty(count, np.int64)

    def read_blocks() -> Iterator[Images]:
        for start, stop in iterate_blocks(0, count, (*size, 3)):
            block = np.empty((stop - start, *size, 3), np.uint8)
            for index in range(start, stop):
                item = sampled_items.pop(index, None)
                pixels, labels[index] = item or _read_item(dataset, index)
                if pixels.shape[:2] != size:
                    pixels = np.asarray(resize_and_crop(Image.fromarray(pixels), size))
                block[index - start] = pixels
            request.progress_callback(stop / count, f"Reading {name}")
            yield block

    store = request.store
    # The store is temporary, so the copy and the fsync of `put_samples` are unnecessary.
    images_key = "images.npy"
    file = store.artifacts.get_local_path(images_key)
    images_digest = write_samples(file, (count, *size, 3), read_blocks())
    labels_key, labels_digest = store.put_integers(name, labels)
    digest = compute_split_digest(images_digest, labels_digest)
    files = SplitFiles(size=count, digest=digest, labels=labels_key, images=images_key)
    class_names = _get_class_names(dataset)
    if len(class_names) <= (max_label := int(labels.max())):
        # The labels may omit the last classes.
        class_names = list(map(str, range(max(max_label + 1, _count_outputs(model, size)))))
    store.put_manifest(
        Manifest(
            name=name,
            class_names=tuple(class_names),
            height=size[0],
            width=size[1],
            splits={"test": files},
        )
    )
    return name


def _sample_items(dataset: Any) -> tuple[ImageSize, dict[int, tuple[Images, int]]]:
    """Choose the image size from a few items. Return them by index, so that each is read once."""
    sizes, items = [], {}
    for index in range(0, len(dataset), max(1, len(dataset) // _SIZE_SAMPLE_COUNT)):
        pixels, label = _read_item(dataset, index)
        sizes.append((pixels.shape[0], pixels.shape[1]))
        if max(sizes[-1]) <= arrays.MAX_STORED_IMAGE_SIZE:
            items[index] = pixels.copy(), label  # The dataset may overwrite its buffer.
    has_one_size = len(set(sizes)) == 1 and max(sizes[0]) <= arrays.MAX_STORED_IMAGE_SIZE
    return sizes[0] if has_one_size else choose_size(sizes, None), items


def _read_item(dataset: Any, index: int) -> tuple[Images, int]:
    """Return (H, W, 3) pixels and a label."""
    item = dataset[index]
    if isinstance(item, Mapping):
        keys = (next((k for k in names if k in item), None) for names in (_IMAGE_KEYS, _LABEL_KEYS))
        item = [item[key] for key in keys if key]
    try:
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InvalidInputError("expected (image, label), or a dict with those keys")
        return _convert_image(item[0]), _convert_label(item[1])
    except InvalidInputError as error:
        raise InvalidInputError(f"dataset[{index}]: {error}") from None


def _convert_image(image: Any) -> Images:
    if isinstance(image, Image.Image):
        return np.asarray(convert_to_rgb(image))
    if isinstance(image, Tensor):
        image = image.float() if image.is_floating_point() else image
        image = image.movedim(0, 2) if image.ndim == 3 and len(image) in (1, 3, 4) else image
        image = image.numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise InvalidInputError(
            "the image must be a PIL image, a (C, H, W) tensor or an (H, W, C) array, with 1, 3 or "
            f"4 channels; it has shape {pixels.shape}"
        )
    if pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        if pixels.dtype.kind != "f" or not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise InvalidInputError(
                f"the image has {pixels.dtype} values from {low:.3g} to {high:.3g}, and "
                "corruptions need uint8, or floats from 0 to 1; remove Normalize from the "
                "transform, and pass its values as mean and std"
            )
        pixels = np.rint(scaled := pixels * 255, out=scaled).astype(np.uint8)
    if pixels.shape[2:] == (3,):
        # Interleaving planes is several times faster than a strided copy.
        return pixels if pixels.flags.c_contiguous else np.stack(np.unstack(pixels, axis=2), 2)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return np.asarray(convert_to_rgb(Image.fromarray(pixels)))


def _convert_label(label: Any) -> int:
    with suppress(TypeError, ValueError, RuntimeError):
        value = operator.index(label.item() if hasattr(label, "item") else label)
        if 0 <= value < arrays.MAX_CLASSES:
            return value
    raise InvalidInputError(
        f"the label must be one integer from 0 to {arrays.MAX_CLASSES - 1:,}, not {label!r:.50}; "
        "for masks or point clouds, pass a directory"
    )


def _unwrap_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _get_class_names(dataset: Any) -> list[str]:
    """Return none unless the labels are indices into the dataset's own list."""
    dataset = _unwrap_subsets(dataset)
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    is_valid = isinstance(names, list | tuple) and not getattr(dataset, "target_transform", None)
    return list(map(str, names or ())) if is_valid else []


def _count_outputs(model: nn.Module, size: ImageSize) -> int:
    """Return 0 if the model cannot be probed. If it fails on every input, scoring reports that."""
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with suppress(Exception), probe_model(model, [], lambda *_: None), torch.no_grad():
        classifier = Classifier(model, size).eval()
        return unwrap_logits(classifier(classifier.create_example_input().to(device))).shape[1]
    return 0
