"""Find the weights in a checkpoint file as training scripts save it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from jsnorm.checkpoints.torch_format import Placeholder, TorchScriptError, load_torch_file
from jsnorm.checkpoints.weights import StateDict, format_keys
from jsnorm.core.errors import InvalidInputError

_WEIGHT_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "weights",
)
_TIMM_EMA_KEYS = ("state_dict_ema", "model_ema")
_EMA_KEY = re.compile(r"(^|[_-])ema([_-]|$)", re.IGNORECASE)
# The update counters of `AveragedModel`, mmengine, ema-pytorch and `LitEma`.
_EMA_COUNTERS = ("n_averaged", "steps", "step", "initted", "num_updates", "decay")
_SAVE_HINT = "save the weights alone, with torch.save(model.state_dict(), FILE)"


@dataclass(frozen=True)
class SavedWeights:
    state: StateDict
    key: str = ""
    """The dotted path of the entry that holds `state`; empty for the whole file."""
    non_ema_key: str | None = None
    """The path of the raw weights, where EMA weights were preferred to them."""


def read_weights(
    path: Path, weights_key: str | None = None, prefer_ema: bool = True
) -> SavedWeights:
    """Read the entry `weights_key`; by default the EMA weights, if any, or else the raw ones."""
    saved = _load_file(path)
    if weights_key:
        saved = _select_entry(saved, weights_key, path.name)
    return _find_weights(saved, weights_key or "", path.name, prefer_ema)


def read_run_metadata(path: Path) -> dict[str, Any]:
    """Return the model description in a run's weights file; other files have none."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {})["jsnorm"]))
    except OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError:
        return {}


def _load_file(path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            if file.peek()[8:9] == b"{":
                return safetensors.torch.load_file(path)
            return load_torch_file(file)
    except TorchScriptError:
        raise InvalidInputError(f"{path.name} is a TorchScript program; {_SAVE_HINT}") from None
    except Exception:  # A damaged pickle can raise anything.
        raise InvalidInputError(
            f"{path.name} is not a complete safetensors or PyTorch file; "
            "its download may be truncated"
        ) from None


def _select_entry(saved: Any, key: str, file_name: str) -> Any:
    """Follow a dotted path through nested dictionaries and the prefixes of flat keys."""
    entries = _group_entries(saved) if isinstance(saved, Mapping) else {}
    if key in entries:
        return entries[key]
    name, _, remainder = key.partition(".")
    if name not in entries:
        raise InvalidInputError(
            f"--weights-key: {file_name} has no entry {name!r} there; "
            f"the entries are {format_keys(entries, 20)}"
        )
    return _select_entry(entries[name], remainder, file_name)


def _group_entries(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the entries, with the tensors `prefix.name` gathered under `prefix`."""
    groups: dict[str, StateDict] = {}
    entries = {}
    for key, value in saved.items():
        prefix, _, name = str(key).partition(".")
        if name and isinstance(value, Tensor):
            groups.setdefault(prefix, {})[name] = value
        else:
            entries[str(key)] = value
    return entries | groups


def _find_weights(saved: Any, key: str, file_name: str, prefer_ema: bool = True) -> SavedWeights:
    if isinstance(saved, Placeholder) and (saved.is_module or not saved):
        raise InvalidInputError(
            f"{file_name} contains a pickled {type(saved).__module__}.{type(saved).__name__}, "
            f"and loading that would run its code; {_SAVE_HINT}"
        )
    if not isinstance(saved, Mapping):
        raise InvalidInputError(
            f"{file_name} contains a {type(saved).__name__}, not a dictionary of weights"
        )
    entries = _group_entries(saved)
    ema_names = [name for name in entries if prefer_ema and _EMA_KEY.search(name)]
    ema_names.sort(key=lambda name: (*_TIMM_EMA_KEYS, name).index(name))
    other_entries = {k: v for k, v in saved.items() if str(k).partition(".")[0] not in ema_names}
    # An entry with few tensors, such as a smoothed loss, is not a copy of the model.
    min_tensor_count = max(2, _count_model_tensors(other_entries) / 2)
    ema_names = [name for name in ema_names if _count_tensors(entries[name]) >= min_tensor_count]
    # mmengine swaps the two when it saves, so that `state_dict` holds the EMA weights.
    if not ema_names or "message_hub" in saved:
        return _find_raw_weights(saved, key, file_name, prefer_ema)
    if len(ema_names) > 1 and ema_names[0] not in _TIMM_EMA_KEYS:
        raise _create_ambiguity_error(ema_names, file_name)
    ema = _find_weights(entries[ema_names[0]], _join_keys(key, ema_names[0]), file_name)
    state = {name: value for name, value in ema.state.items() if name not in _EMA_COUNTERS}
    raw_entries = _group_entries(other_entries)
    raw_names = [name for name in raw_entries if _count_tensors(raw_entries[name]) > 1]
    raw_name = next((name for name in (*_WEIGHT_KEYS, *raw_names) if name in raw_names), None)
    return SavedWeights(state, ema.key, raw_name and _join_keys(key, raw_name))


def _find_raw_weights(
    saved: Mapping[Any, Any], key: str, file_name: str, prefer_ema: bool
) -> SavedWeights:
    names = _list_weight_entries(saved)
    if len(names) == 1:
        return _find_weights(saved[names[0]], _join_keys(key, str(names[0])), file_name, prefer_ema)
    state = {str(name): value for name, value in saved.items() if isinstance(value, Tensor)}
    if state and not names:
        return SavedWeights(state, key)
    modules = [value for value in saved.values() if getattr(value, "is_module", False)]
    if modules and not names:
        return _find_weights(modules[0], key, file_name)
    raise _create_ambiguity_error(list(saved), file_name)


def _list_weight_entries(saved: Mapping[Any, Any]) -> list[Any]:
    """Return the first conventional key that holds tensors, or else each dictionary of tensors."""
    conventional = [name for name in _WEIGHT_KEYS if _count_tensors(saved.get(name))]
    return conventional[:1] or [
        name
        for name, value in saved.items()
        if _count_tensors(value) and all(isinstance(item, Tensor) for item in value.values())
    ]


def _count_model_tensors(saved: Mapping[Any, Any]) -> int:
    counts = [_count_tensors(saved[name]) for name in _list_weight_entries(saved)]
    return max(counts, default=_count_tensors(saved, 1))


def _count_tensors(value: Any, max_depth: int = 4) -> int:
    """Count the tensors of nested dictionaries. `max_depth` also ends reference cycles."""
    if not (isinstance(value, Mapping) and max_depth):
        return 0
    return sum(
        isinstance(item, Tensor) or _count_tensors(item, max_depth - 1) for item in value.values()
    )


def _join_keys(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _create_ambiguity_error(keys: list[Any], file_name: str) -> InvalidInputError:
    return InvalidInputError(
        f"cannot determine which entry of {file_name} has the weights: "
        f"its keys are {format_keys(keys, 20)}; choose one with --weights-key"
    )
