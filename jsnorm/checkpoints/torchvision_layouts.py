"""Adapt torchvision's published weight files, and infer the options that they were made for."""

import math
import re

from jsnorm.checkpoints.weights import StateDict
from jsnorm.core.input_statistics import InputStatistics
from jsnorm.core.registries.models import ModelDefinition

_AUXILIARY_HEAD = re.compile(r"(^|\.)(aux1|aux2|AuxLogits)\.")
_IMAGENET_CLASS_COUNT = 1000


def upgrade_keys(model: ModelDefinition, state: StateDict) -> StateDict:
    """Rename legacy keys, and drop the auxiliary heads, which only training uses."""
    for pattern, replacement in model.legacy_key_patterns:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    if model.has_transform_input:
        return {key: value for key, value in state.items() if not _AUXILIARY_HEAD.search(key)}
    return state


def infer_transform_input(
    model: ModelDefinition, state: StateDict, statistics: InputStatistics
) -> bool:
    """Return whether `state` has the layout of the published weights, or of a fine-tuned copy."""
    # `transform_input` converts ImageNet's statistics to these, so it must not be applied twice.
    if statistics == ((0.5,) * 3,) * 2:
        return False
    head_sizes = [len(v) for k, v in state.items() if _AUXILIARY_HEAD.search(k) and v.ndim == 2]
    if model.pretrained_drops_auxiliary_heads:  # A fine-tuned copy then has none.
        return _IMAGENET_CLASS_COUNT in head_sizes
    return bool(head_sizes)


def infer_input_size(model: ModelDefinition, state: StateDict) -> int | None:
    """Return the image size of a ViT's position embedding, unless it is the native one."""
    if model.patch_size:
        for key, value in state.items():
            if key.endswith("encoder.pos_embedding") and value.ndim == 3 and value.shape[1]:
                input_size = math.isqrt(value.shape[1] - 1) * model.patch_size
                return None if input_size == model.native_size else input_size
    return None
