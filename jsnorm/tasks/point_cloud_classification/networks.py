"""PointNet, PointNet++ and DGCNN. Each maps (N, P, 3), for any P, to logits.

Features are (N, P, C), or (N, P, K, C) for K neighbors. Convolutions and norms receive them as
channels-last (N, C, P, K) views. The helpers with `fx.wrap` branch on shapes, so are not traced.
"""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.models.options import ModelOptions
from jsnorm.models.pooling import pool_neighbors

fx.wrap(pool_neighbors)

DGCNN_NEIGHBOR_COUNT = 20
DGCNN_NEGATIVE_SLOPE = 0.2


@fx.wrap
def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Select rows of each cloud: (N, P, C) and (N, Q, K) give (N, Q, K, C)."""
    cloud_count, point_count, channel_count = features.shape
    offsets = torch.arange(cloud_count, device=indices.device).view(-1, 1, 1) * point_count
    rows = features.reshape(-1, channel_count).index_select(0, (indices + offsets).flatten())
    return rows.view(*indices.shape, channel_count)


@fx.wrap
def find_neighbors(
    centers: Tensor, points: Tensor, count: int, radius: float | None = None
) -> Tensor:
    """Return the indices of each center's nearest points. The first replaces any past `radius`."""
    dtype = torch.promote_types(points.dtype, torch.float32)
    # In half precision, rounding would change the neighbors.
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        centers, points = centers.to(dtype), points.to(dtype)
        # The squared distance without the center's squared norm, which changes no rank.
        distances = torch.baddbmm(points.square().sum(2)[:, None], centers, points.mT, alpha=-2)
        distances, indices = distances.topk(min(count, points.shape[1]), largest=False)
        if radius is None:
            return indices
        is_inside = distances + centers.square().sum(2, keepdim=True) <= radius**2
        return indices.where(is_inside, indices[..., :1])


@fx.wrap
def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    """Start at the point farthest from the mean, so that the order of `points` has no effect."""
    if count >= points.shape[1]:
        return points
    with torch.no_grad():
        columns = points.mT.contiguous()
        index = (columns - columns.mean(2, keepdim=True)).square().sum(1).argmax(1)
        distances, indices = torch.full_like(points[..., 0], torch.inf), []
        for _ in range(count):
            indices.append(index)
            selected = columns.take_along_dim(index.view(-1, 1, 1), 2)
            distances = distances.minimum((columns - selected).square().sum(1))
            index = distances.argmax(1)
    return points.take_along_dim(torch.stack(indices, 1)[..., None], 1)


def _view_as_maps(features: Tensor) -> Tensor:
    return features.permute(0, 3, 1, 2)


class _SharedMLP(nn.Sequential):
    """Transforms each point of (N, P, K, C), and pools each group of K into (N, P, C')."""

    def __init__(self, *widths: int) -> None:
        layers: list[nn.Module] = []
        for in_width, out_width in pairwise(widths):
            conv = nn.Conv2d(in_width, out_width, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(out_width), nn.ReLU()]
        super().__init__(*layers[:-1])

    def forward(self, groups: Tensor) -> Tensor:
        maps = _view_as_maps(groups)
        for layer in self:
            maps = layer(maps)
        # The last ReLU commutes with the maximum, which leaves it far fewer values.
        return pool_neighbors(maps).relu()


def _build_head(options: ModelOptions, *widths: int) -> nn.Sequential:
    head = nn.Sequential()
    for in_width, out_width in pairwise(widths):
        linear = nn.Linear(in_width, out_width, bias=False)
        head.extend([linear, nn.BatchNorm1d(out_width), nn.ReLU(), nn.Dropout(options.dropout)])
    return head.append(nn.Linear(widths[-1], options.class_count))


class _PointNetwork(nn.Module):
    unordered_positions = True
    """Read by `replace_norms`."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        if options.stochastic_depth:
            raise InvalidInputError(
                f"{type(self).__name__} has no residual blocks for stochastic depth to drop"
            )


class PointNet(_PointNetwork):
    """Qi et al. (2017), narrower and without the transform networks."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.features = _SharedMLP(3, 64, 128, 256)
        self.head = _build_head(options, 256, 128)

    def forward(self, points: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(points.unsqueeze(1)).flatten(1))
        return logits


class _SetAbstraction(nn.Module):
    def __init__(self, center_count: int, radius: float, group_size: int, *widths: int) -> None:
        super().__init__()
        self.center_count, self.radius, self.group_size = center_count, radius, group_size
        self.mlp = _SharedMLP(*widths)

    def forward(self, points: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        centers = sample_farthest_points(points, self.center_count)
        indices = find_neighbors(centers, points, self.group_size, self.radius)
        groups = gather_points(points, indices) - centers.unsqueeze(2)
        if features is not None:
            groups = torch.cat([groups, gather_points(features, indices)], 3)
        return centers, self.mlp(groups)


class PointNet2(_PointNetwork):
    """PointNet++ (Qi et al., 2017) with single-scale grouping."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.level1 = _SetAbstraction(512, 0.2, 32, 3, 64, 64, 128)
        self.level2 = _SetAbstraction(128, 0.4, 64, 3 + 128, 128, 128, 256)
        self.level3 = _SharedMLP(3 + 256, 256, 512, 1024)
        self.head = _build_head(options, 1024, 512, 256)

    def forward(self, points: Tensor) -> Tensor:
        centers, features = self.level2(*self.level1(points, None))
        group = torch.cat([centers, features], 2).unsqueeze(1)
        logits: Tensor = self.head(self.level3(group).flatten(1))
        return logits


@fx.wrap
def convolve_edges(features: Tensor, weight: Tensor) -> Tensor:
    """Apply `weight` to (neighbor - center, center), and return (N, C', P, K).

    The map is linear, so it is applied once for each point, not for each of its K edges.
    """
    neighbor_weight, center_weight = weight.flatten(1).chunk(2, 1)
    indices = find_neighbors(features, features, DGCNN_NEIGHBOR_COUNT)
    neighbors: Tensor = gather_points(functional.linear(features, neighbor_weight), indices)
    centers = functional.linear(features, center_weight - neighbor_weight)
    return _view_as_maps(neighbors + centers.unsqueeze(2))


def _apply_activation(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, DGCNN_NEGATIVE_SLOPE)


class DGCNN(_PointNetwork):
    """Wang et al. (2019). As in the authors' weights, `bnN` is also named `convN.1`."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.bn1, self.bn2, self.bn3, self.bn4 = map(nn.BatchNorm2d, (64, 64, 128, 256))
        self.bn5 = nn.BatchNorm1d(1024)
        self.conv1 = nn.Sequential(nn.Conv2d(6, 64, 1, bias=False), self.bn1)
        self.conv2 = nn.Sequential(nn.Conv2d(128, 64, 1, bias=False), self.bn2)
        self.conv3 = nn.Sequential(nn.Conv2d(128, 128, 1, bias=False), self.bn3)
        self.conv4 = nn.Sequential(nn.Conv2d(256, 256, 1, bias=False), self.bn4)
        self.conv5 = nn.Sequential(nn.Conv1d(512, 1024, 1, bias=False), self.bn5)
        self.linear1, self.bn6 = nn.Linear(2048, 512, bias=False), nn.BatchNorm1d(512)
        self.linear2, self.bn7 = nn.Linear(512, 256), nn.BatchNorm1d(256)
        self.dropout = nn.Dropout(options.dropout)
        self.linear3 = nn.Linear(256, options.class_count)

    def forward(self, points: Tensor) -> Tensor:
        x, outputs = points, []
        for conv, norm in self.conv1, self.conv2, self.conv3, self.conv4:
            edges = convolve_edges(x, cast(Tensor, conv.weight))
            x = _apply_activation(pool_neighbors(norm(edges)))
            outputs.append(x)
        x = _apply_activation(self.conv5(torch.cat(outputs, 2).mT))
        x = torch.cat([x.amax(2), x.mean(2)], 1)
        x = self.dropout(_apply_activation(self.bn6(self.linear1(x))))
        x = self.dropout(_apply_activation(self.bn7(self.linear2(x))))
        logits: Tensor = self.linear3(x)
        return logits
