"""Detect a wrong input `mean` or `std` from the running statistics of the first norm layer."""

from collections.abc import Callable
from contextlib import suppress
from math import prod

import torch
from torch import Tensor, nn

from jsnorm.data.arrays import Images, release_pages
from jsnorm.kernels.reference import compute_shrinkage_factor
from jsnorm.layers.inspection import get_running_statistics, iter_norm_layers
from jsnorm.layers.js_batch import JSBatchNorm
from jsnorm.layers.recalibration import MomentAccumulator
from jsnorm.layers.state import probe_model
from jsnorm.layers.statistics import compute_channel_moments
from jsnorm.models.classifier import Classifier

IMAGE_COUNT = 64
BATCH_SIZE = 32
MAX_BATCH_PIXELS = 2**18
MAX_MEAN_SHIFT = 0.5
"""The root mean square over channels, in units of the stored standard deviation."""
MAX_STD_RATIO = 1.7
"""The median over channels. Training augmentation and near-equal constants account for 1.4."""


class _FirstNormReachedError(Exception):
    """Ends a forward pass early."""


def check_input_statistics(
    model: Classifier, clean_images: Images, preprocess: Callable[[Tensor], Tensor]
) -> list[str]:
    """Return a warning if the first norm's running statistics disagree with `clean_images`."""
    names = {layer: name for name, layer in iter_norm_layers(model.network)}
    if not any(map(get_running_statistics, names)):
        return []
    layer, moments = _measure_first_norm(model, list(names), clean_images, preprocess)
    if layer is None or moments is None or not (running := get_running_statistics(layer)):
        return []
    stored_mean, stored_variance = (
        getattr(layer, name).detach().flatten().cpu().double()
        for name in (running.mean_name, running.variance_name)
    )
    # Equal variances are initial values; invalid ones make scoring fail.
    if (stored_variance == stored_variance[0]).all() or not (stored_variance >= 0).all():
        return []
    candidates = [(stored_mean, stored_variance)]
    if isinstance(layer, JSBatchNorm):
        # Undo the shrinkage, whose factor is scale-invariant. The weights may also be BatchNorm's.
        candidates.append(
            (
                stored_mean / compute_shrinkage_factor(stored_mean),
                stored_variance / compute_shrinkage_factor(stored_variance),
            )
        )
    differences = [_compare_statistics(moments, *candidate) for candidate in candidates]
    if any(s <= MAX_MEAN_SHIFT and 1 / MAX_STD_RATIO <= r <= MAX_STD_RATIO for s, r in differences):
        return []
    shift, ratio = min(differences)
    input_mean, input_std = (",".join(f"{v:g}" for v in values) for values in model.statistics)
    return [
        f"The running statistics of the first norm layer, {names[layer]}, disagree with the clean "
        f"images: its input has {ratio:.2f} times the stored standard deviation, and its means are "
        f"off by {shift:.2f} standard deviations. The scores may be too low. Check that mean "
        f"({input_mean}) and std ({input_std}) are those that the model was trained with; "
        "training on other or corrupted images has the same effect."
    ]


def _compare_statistics(
    moments: MomentAccumulator, mean: Tensor, variance: Tensor
) -> tuple[float, float]:
    """Return the shift of the means and the ratio of the standard deviations."""
    # Weight decay leaves dead channels, whose statistics are rounding errors.
    active = variance > 1e-3 * variance.mean()
    shift = ((moments.mean - mean).square() / variance)[active].mean().sqrt()
    ratio = (moments.deviations / moments.count / variance)[active].median().sqrt()
    return shift.item(), ratio.item()


def _measure_first_norm(
    model: Classifier,
    layers: list[nn.Module],
    images: Images,
    preprocess: Callable[[Tensor], Tensor],
) -> tuple[nn.Module | None, MomentAccumulator | None]:
    accumulators: dict[nn.Module, MomentAccumulator] = {}

    def record_input(layer: nn.Module, x: Tensor) -> None:
        if running := get_running_statistics(layer):
            mean, variance = compute_channel_moments(layer, x, running.channel_axis)
            zeros = torch.zeros(2, len(mean), dtype=torch.float64, device="cpu")
            accumulator = accumulators.setdefault(layer, MomentAccumulator(*zeros))
            accumulator.add_batch(mean.cpu(), variance.cpu(), x.numel() // len(mean))
            raise _FirstNormReachedError

    # Evenly spaced, since a dataset may be sorted by class.
    sample = images[:: max(1, len(images) // IMAGE_COUNT)][:IMAGE_COUNT]
    batch_size = max(1, min(BATCH_SIZE, MAX_BATCH_PIXELS // prod(model.image_size)))
    with probe_model(model, layers, record_input):
        for start in range(0, len(sample), batch_size):
            batch = torch.tensor(sample[start : start + batch_size], device=model.device)
            release_pages(images)
            with suppress(_FirstNormReachedError):
                model(preprocess(batch).contiguous())
    return next(iter(accumulators.items()), (None, None))
