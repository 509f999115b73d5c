"""Match a state dict to a model, and serialize it as safetensors."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError

StateDict = dict[str, Tensor]

_WRAPPER_NAMES = ("module", "_orig_mod")
# Counters that no prediction depends on.
_OPTIONAL_SUFFIXES = ("num_batches_tracked", "total_ops", "total_params")


def serialize_state_dict(state: Mapping[str, Tensor], description: str | None = None) -> bytes:
    # Copy, since the format rejects tensors that share memory.
    tensors = {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in state.items()
    }
    return safetensors.torch.save(tensors, None if description is None else {"jsnorm": description})


def compute_state_digest(state: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of the keys and values, without a copy of all of them in memory."""
    digest = sha256()
    for key in sorted(state):
        digest.update(serialize_state_dict({key: state[key]}))
    return digest.hexdigest()


def _strip_wrappers(key: str) -> str:
    return ".".join(name for name in key.split(".") if name not in _WRAPPER_NAMES)


def match_model_keys(model: nn.Module, state: Mapping[str, Tensor]) -> StateDict:
    """Rename the keys of `state` to the model's, removing the prefixes that wrappers added."""
    model_keys = {_strip_wrappers(key): key for key in model.state_dict()}
    stripped = {_strip_wrappers(key): value for key, value in state.items()}
    if len(stripped) < len(state):
        return dict(state)
    prefix_counts = Counter(
        key[:start]
        for key in stripped
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in model_keys
    )
    prefix = max(prefix_counts, key=prefix_counts.__getitem__, default="")
    renamed = {
        key: model_keys.get(key.removeprefix(prefix), key)
        for key in stripped
        if key.startswith(prefix)
    }
    # A tensor outside the prefix must not overwrite one inside it that has the same name.
    used_keys = set(renamed.values())
    return {
        renamed.get(key, f"{key} (outside {prefix})" if key in used_keys else key): value
        for key, value in stripped.items()
    }


def load_weights_strictly(
    model: nn.Module, state: Mapping[str, Tensor], name: str, drop_unused_keys: bool = False
) -> StateDict:
    """Load every weight of the model, or raise an error that names the mismatched keys.

    Return the tensors that were loaded, under the model's keys.
    """
    targets, state = model.state_dict(keep_vars=True), match_model_keys(model, state)
    unused = [key for key in state if key not in targets and not key.endswith(_OPTIONAL_SUFFIXES)]
    if drop_unused_keys:
        state, unused = {key: value for key, value in state.items() if key in targets}, []
    # Safetensors files hold a tied weight under only one of its names.
    loaded = {id(targets[key]): value for key, value in state.items() if key in targets}
    mismatches = {
        "missing": [
            key
            for key in targets
            if id(targets[key]) not in loaded and not key.endswith(_OPTIONAL_SUFFIXES)
        ],
        "not in the model": unused,
        "with a different shape": [
            f"{key} {tuple(value.shape)} for {tuple(targets[key].shape)}"
            for key, value in state.items()
            if key in targets and value.shape != targets[key].shape
        ],
        "containing NaN": [key for key, value in state.items() if value.isnan().any()],
    }
    if messages := [
        f"{category}: {format_keys(keys)}" for category, keys in mismatches.items() if keys
    ]:
        if unused and not mismatches["missing"]:
            messages.append(
                "if the model is correct and does not use these keys, add the checkpoint "
                "with --drop-unused-keys (drop_unused_keys=True)"
            )
        raise InvalidInputError(f"the weights do not fit {name}; " + "; ".join(messages))
    with torch.no_grad():
        for target in targets.values():
            target.copy_(loaded.get(id(target), target))
    return state


def format_keys(keys: Collection[Any], max_count: int = 5) -> str:
    text = ", ".join(str(key) for key in list(keys)[:max_count]) or "none"
    return text if len(keys) <= max_count else f"{text} and {len(keys) - max_count} more"
