"""A few images of a run with their true and predicted masks, stored for the dashboard."""

from io import BytesIO
from typing import NamedTuple

import numpy as np

from jsnorm.core.artifacts import Artifacts
from jsnorm.data.arrays import Images

PREVIEW_IMAGE_COUNT = 3
MAX_PREVIEW_SIZE = 320


class Preview(NamedTuple):
    """Axis 0 of each array is the cell, and axis 1 the image."""

    cell_names: list[str]
    images: Images
    targets: Images
    predictions: Images


def subsample_preview(array: Images) -> Images:
    """Reduce (N, H, W, ...) by skipping pixels, which keeps labels and the strength of noise."""
    step = -(-max(array.shape[1:3]) // MAX_PREVIEW_SIZE)
    return array[:, ::step, ::step].astype(np.uint8)


def write_preview(artifacts: Artifacts, key_prefix: str, preview: Preview) -> None:
    content = BytesIO()
    np.savez_compressed(content, **preview._asdict())
    artifacts.write(_get_key(key_prefix), content.getvalue())


def read_preview(artifacts: Artifacts, key_prefix: str) -> Preview | None:
    if not artifacts.exists(key := _get_key(key_prefix)):
        return None
    with np.load(BytesIO(artifacts.read(key))) as arrays:
        return Preview(arrays["cell_names"].tolist(), *(arrays[n] for n in Preview._fields[1:]))


def _get_key(key_prefix: str) -> str:
    return f"{key_prefix}/preview.npz"
