"""The one definition of "the same work", for reuse, pooling and duplicate detection.

Two runs are the same work if they have the same variant key and seed, and no conflict in their
provenance. The variant key covers what a plan states. The provenance covers what a plan only
names, such as code and images; a worker pins it when the run starts. Plans are passed in their
stored form, so that a plan stored by any version has a key.
"""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from jsnorm.core.plugin_names import (
    ADAPTER_GROUP,
    MODEL_GROUP,
    NORM_GROUP,
    is_plugin,
    list_installed_plugins,
)
from jsnorm.core.registries.adapters import get_adapter_name
from jsnorm.core.registries.extensions import list_extension_code
from jsnorm.core.registries.norms import find_norm
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.runs.plugins import compute_source_digest
from jsnorm.schemas.records import CLEAN, Checkpoint, DataIdentity
from jsnorm.spec import adaptation
from jsnorm.spec.adaptation import StreamSpec
from jsnorm.spec.norm import NormSpec
from jsnorm.spec.train import TrainSpec

if TYPE_CHECKING:
    from jsnorm.data.suite import Suite

type StoredPlan = Mapping[str, Any]
type Provenance = dict[str, str]
"""Digests and versions, under keys of the form `COMPONENT` or `COMPONENT:SCOPE`."""

_COMPONENT_TITLES = {
    "numerics": "the numerics version",
    "code": "the code of {}",
    "library": "the version of {}",
    "training_data": "the training images",
    "initial_weights": "the initial weights",
    "test_data": "the test images",
}
_ADAPTER_CODE = "code:adapter "
_VARIANT_COMPONENTS = ("numerics", "initial_weights")
"""These may differ between the variants of one job."""


def _get_norm_kind(plan: StoredPlan) -> str | None:
    kind: str | None = (plan.get("checkpoint") or {}).get("norm")
    return kind or (plan.get("norm") or {}).get("kind")


def _has_plugin(plan: StoredPlan) -> bool:
    return is_plugin(plan["model"]) or is_plugin(_get_norm_kind(plan))


def _list_extension_code(plan: StoredPlan, adapters: Iterable[str] = ()) -> dict[str, str]:
    task = plan.get("task", DEFAULT_TASK)
    return list_extension_code(task, plan["model"], _get_norm_kind(plan), adapters)


def has_user_model(plan: StoredPlan) -> bool:
    """Return whether a plugin or an extension takes part in building the model."""
    return _has_plugin(plan) or bool(_list_extension_code(plan))


def _resizes_or_uses_third_party_code(plan: StoredPlan) -> bool:
    source = plan.get("checkpoint") or plan["train"]
    return bool(source.get("input_size")) or "/" in plan["model"] or _has_plugin(plan)


NUMERICS_CHANGES: dict[int, Callable[[StoredPlan], bool]] = {
    1: lambda plan: True,
    2: _resizes_or_uses_third_party_code,
}
"""For each numerics version, which plans it changed beyond rounding.

Add a version with any change that fails `tests/runs/test_numerics.py`. Stored runs of the plans
that it does not affect are still reused and pooled.
"""


def get_numerics_version(plan: StoredPlan) -> int:
    return max(number for number, affects in NUMERICS_CHANGES.items() if affects(plan))


def compute_digest(value: Any) -> str:
    return sha256(json.dumps(to_jsonable_python(value), sort_keys=True).encode()).hexdigest()


def get_training_settings(plan: StoredPlan) -> dict[str, Any]:
    """Return the settings that all norms of a job share, by spec key.

    Values at their default are omitted, so a new key with its default changes no identity.
    """
    if plan.get("checkpoint"):
        return {}
    train = plan["train"] | {"corruptions": sorted(plan["train"]["corruptions"])}
    settings = {"model": plan["model"]} | ({"pretrained": True} if plan["pretrained"] else {})
    return settings | {f"train.{k}": v for k, v in _omit_defaults(train, TrainSpec).items()}


def compute_variant_key(plan: StoredPlan) -> str:
    """Return a digest of all that `plan` states about the weights, except the seed."""
    if group := plan.get("group"):
        entry_plans = {seed: {**plan, "group": None, "checkpoint": c} for seed, c in group.items()}
        return compute_digest({seed: compute_variant_key(p) for seed, p in entry_plans.items()})[
            :24
        ]
    if checkpoint := plan.get("checkpoint"):
        source = _omit_defaults(checkpoint | {"name": None, "weights_key": None}, Checkpoint)
    else:
        source = _omit_defaults(plan["norm"], NormSpec)
        if norm := find_norm(source["kind"]):
            source = _omit_defaults(source, norm.options)
    validation = [plan["validation"]] if plan.get("validation") else []
    return compute_digest([plan["dataset"], get_training_settings(plan), source, *validation])[:24]


def get_adaptation_settings(plan: StoredPlan, adapt: str) -> Hashable:
    """Return what, with the weights, `adapt` and the seed, determines the score on any cell."""
    return _get_cell_settings(plan, adapt), get_history(plan, adapt)


def get_history(plan: StoredPlan, adapt: str) -> Hashable:
    """Return the sequence of cells over which `adapt` keeps its state, or None."""
    evaluate = plan["evaluate"]
    is_continual = evaluate.get("stream", {}).get("reset") == "never"
    if is_continual and adaptation.keeps_state(adapt, has_user_model(plan)):
        return tuple(evaluate["corruptions"]), tuple(evaluate["severities"])
    return None


def _get_cell_settings(plan: StoredPlan, adapt: str) -> tuple[Hashable, ...]:
    """Return `adapt_batch_size` and `tent_lr`, None where unused, and any order but `auto`."""
    evaluate, uses_stream = plan["evaluate"], adaptation.uses_stream(adapt, has_user_model(plan))
    settings = (
        evaluate["adapt_batch_size"] if uses_stream else None,
        evaluate["tent_lr"] if adaptation.uses_tent_lr(adapt) else None,
    )
    if not uses_stream or evaluate.get("stream", {}).get("order", "auto") == "auto":
        return settings
    return *settings, *StreamSpec(**evaluate["stream"]).get_order_settings().items()


def _omit_defaults(values: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    defaults = _get_defaults(model)
    return {
        key: float(value) if key in defaults and type(value) is int else value
        for key, value in values.items()
        if key not in defaults or value != defaults[key]
    }


@cache
def _get_defaults(model: type[BaseModel]) -> dict[str, Any]:
    return {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
        if not field.is_required()
    }


def list_training_corruptions(train: Mapping[str, Any]) -> list[str]:
    includes_clean = train["include_clean"] or not train["corruptions"]
    return [CLEAN] * includes_clean + sorted(train["corruptions"])


def get_training_data_key(train: Mapping[str, Any]) -> str:
    """Return the provenance key of the images that `train` selects."""
    return f"training_data:{train['split']} {' '.join(list_training_corruptions(train))}"


def get_code_entries(plan: StoredPlan) -> dict[str, str | None]:
    """Map the provenance key of each plugin and extension to its `module:attribute`, if any."""
    adapters = [a if isinstance(a, str) else a["kind"] for a in plan["evaluate"]["adapt"]]
    extensions = _list_extension_code(plan, adapters)
    entries: dict[str, str | None] = {f"code:{role}": entry for role, entry in extensions.items()}
    for role, group, name in (
        ("model", MODEL_GROUP, plan["model"]),
        ("norm", NORM_GROUP, _get_norm_kind(plan)),
        *(("adapter", ADAPTER_GROUP, name) for name in adapters),
    ):
        if name and is_plugin(name):
            entry = list_installed_plugins(group).get(name)
            entries[f"code:{role} {name}"] = entry.value if entry else None
    return entries


def compute_provenance(plan: StoredPlan, suite: Suite) -> Provenance:
    """Return what can be known about the weights on this host without building the model."""
    provenance = {"numerics": str(get_numerics_version(plan))}
    for key, entry in get_code_entries(plan).items():
        provenance[key] = compute_source_digest(entry) if entry else "not installed"
    library, _, name = plan["model"].partition("/")
    if name and not is_plugin(plan["model"]):
        with suppress(PackageNotFoundError):  # Building the model says how to install it.
            provenance[f"library:{library}"] = version(library)
    if train := plan.get("train"):
        identities = {
            c: suite.get_identity(c, train["split"]) for c in list_training_corruptions(train)
        }
        provenance[get_training_data_key(train)] = compute_digest(identities)[:16]
    return provenance


def compute_test_data_digest(plan: StoredPlan, suite: Suite) -> str:
    corruptions = [CLEAN, *plan["evaluate"]["corruptions"]]
    return compute_digest([suite.get_identity(corruption) for corruption in corruptions])[:16]


def find_conflicts(first: Provenance, second: Provenance, same_variant: bool = True) -> list[str]:
    """Return the keys that both have with different values."""
    return [
        key
        for key, value in first.items()
        if second.get(key, value) != value and (same_variant or key not in _VARIANT_COMPONENTS)
    ]


def omit_test_data(provenance: Provenance) -> Provenance:
    """Return the part that identifies a method. Each cell records its own test images."""
    return {key: value for key, value in provenance.items() if key != "test_data"}


def _omit_evaluation(provenance: Provenance) -> Provenance:
    """Return the part that determines the weights. Cell keys cover the code of an adapter."""
    return {k: v for k, v in omit_test_data(provenance).items() if not k.startswith(_ADAPTER_CODE)}


def is_reusable(stored: Provenance, expected: Provenance) -> bool:
    """Return whether weights with the `stored` provenance are known to match `expected`."""
    return _omit_evaluation(expected).items() <= stored.items()


def describe_component(key: str) -> str:
    component, _, scope = key.partition(":")
    return _COMPONENT_TITLES[component].format(scope)


def compute_training_key(plan: StoredPlan, provenance: Provenance) -> str:
    """Return the key under which a run's resume points and cells are cached."""
    return compute_digest([compute_variant_key(plan), plan["seed"], _omit_evaluation(provenance)])


def compute_cell_keys(
    plan: StoredPlan,
    training_key: str,
    weights_digest: str,
    episode: Iterable[tuple[tuple[str, int, str], DataIdentity]],
    provenance: Provenance | None = None,
    suite: Suite | None = None,
) -> list[str]:
    """Return the key of each (corruption, severity, adaptation) cell of an episode.

    A key includes that of the preceding cell, whose adapter state the cell starts from. It includes
    `weights_digest` because training on a GPU is not bit-reproducible.
    """
    keys: list[str] = []
    for cell, data in episode:
        settings = [plan["evaluate"]["images"], *_get_cell_settings(plan, cell[2])]
        if code := (provenance or {}).get(_ADAPTER_CODE + get_adapter_name(cell[2])):
            settings.append(code)
        if suite and ("order", "dataset") in settings:
            # Files in another order can give the same stored samples.
            positions = suite.get_source_positions(*plan["evaluate"]["images"])
            settings.append(sha256(positions.tobytes()).hexdigest())
        keys.append(
            compute_digest([training_key, weights_digest, cell, data, *settings, *keys[-1:]])
        )
    return keys
