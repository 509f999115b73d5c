"""The pooling of point-cloud networks, which the CPU's fusion pass recognizes."""

from torch import Tensor
from torch.nn import functional


def pool_neighbors(maps: Tensor) -> Tensor:
    """Take the maximum of (N, C, P, K) over K, and return (N, P, C)."""
    return functional.max_pool2d(maps, (1, maps.shape[3])).squeeze(3).mT
