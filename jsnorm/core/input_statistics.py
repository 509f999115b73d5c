"""The per-channel mean and std that standardize a model's input."""

import math
from collections.abc import Iterable

from jsnorm.core.errors import InvalidInputError, Problem

type ChannelValues = tuple[float, float, float]
type InputStatistics = tuple[ChannelValues, ChannelValues]
type ChannelValuesLike = str | float | Iterable[float]

IDENTITY_STATISTICS: InputStatistics = ((0, 0, 0), (1, 1, 1))
IMAGENET_STATISTICS: InputStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def parse_input_statistics(mean: ChannelValuesLike, std: ChannelValuesLike) -> InputStatistics:
    """Parse `mean` and `std`, each as R,G,B, as one number for all three, or as `none`."""
    means, stds = _parse_channel_values("mean", mean, 0), _parse_channel_values("std", std, 1)
    if min(stds) <= 0:
        raise _create_field_error("std", "must be above 0")
    if max(means) > 1 or max(stds) > 10:
        raise _create_field_error(
            "mean" if max(means) > 1 else "std",
            "is for pixels in [0, 1]; divide one for pixels in [0, 255] by 255",
        )
    return means, stds


def _parse_channel_values(field: str, value: ChannelValuesLike, default: float) -> ChannelValues:
    items: Iterable[str | float]
    if isinstance(value, str):
        text = value.strip(" ()[]").lower()
        items = [default] if text == "none" else text.replace(",", " ").split()
    else:
        items = value if isinstance(value, Iterable) else [value]
    try:
        numbers = [float(item) for item in items]
    except TypeError, ValueError:
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise _create_field_error(
            field, f"is R,G,B, one number for all three, or none; not {value!r:.100}"
        )
    red, green, blue = numbers * (3 // len(numbers))
    return red, green, blue


def _create_field_error(field: str, reason: str) -> InvalidInputError:
    message = f"{field} {reason}"
    return InvalidInputError(message, [Problem(field=field, message=message)])
