"""Process images at their own size, although they are stored padded to a common one.

`sizes` has the height and width of each image, or is None if no image is padded.
"""

from collections.abc import Callable, Iterable

import numpy as np

from jsnorm.data.arrays import Images, Labels, Samples

type ImageSizes = Labels | None


def split_by_size(batches: Iterable[Labels], sizes: ImageSizes) -> list[Labels]:
    """Split each batch of indices into parts of one size, in the order of first appearance."""
    if sizes is None:
        return list(batches)
    return [
        indices[(sizes[indices] == size).all(1)]
        for indices in batches
        for size in dict.fromkeys(map(tuple, sizes[indices]))
    ]


def select_unpadded(array: Samples, indices: Labels, sizes: ImageSizes) -> Samples:
    """Copy images or masks of one size, without their padding."""
    if sizes is None:
        return array[indices]
    height, width = sizes[indices[0]]
    return array[indices, :height, :width]


def map_unpadded(function: Callable[..., Images], sizes: ImageSizes, *arrays: Images) -> Images:
    """Call `function(*arrays)` for each size. The result has the padding of the first array."""
    if sizes is None:
        return function(*arrays)
    output = np.array(arrays[0])
    for indices in split_by_size([np.arange(len(output))], sizes):
        result = function(*(select_unpadded(array, indices, sizes) for array in arrays))
        output[indices, : result.shape[1], : result.shape[2]] = result
    return output
