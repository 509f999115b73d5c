"""Models from torchvision, from timm and from plugins."""

import inspect
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy import timm
lazy from huggingface_hub import try_to_load_from_cache
lazy from timm.models import get_pretrained_cfg
lazy from torchvision import models
lazy from torchvision.models.vision_transformer import interpolate_embeddings
lazy from torchvision.ops import StochasticDepth

from jsnorm.core.errors import (
    DataMissingError,
    InvalidInputError,
    NotInstalledError,
    create_unknown_name_error,
)
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.core.plugin_names import MODEL_GROUP, load_plugin
from jsnorm.core.registries.models import ModelDefinition
from jsnorm.models.options import InputDefaults, ModelOptions
from jsnorm.models.residual import compute_drop_rates

# The attributes in which timm's layers keep a rate, besides `nn.Dropout.p`.
_TIMM_DROPOUT_ATTRIBUTES = ("drop_rate",)
_TIMM_STOCHASTIC_DEPTH_ATTRIBUTES = ("drop_prob", "drop")


def build_torchvision_model(options: ModelOptions, definition: ModelDefinition) -> nn.Module:
    name, patch_size = definition.architecture, definition.patch_size
    arguments: dict[str, Any] = {"num_classes": options.class_count}
    if definition.has_transform_input:
        arguments |= {
            "aux_logits": False,
            "init_weights": True,
            "transform_input": options.pretrained or options.transform_input,
        }
    if patch_size:
        image_size = options.input_size or definition.native_size
        assert image_size is not None
        if image_size % patch_size:
            raise InvalidInputError(
                f"input_size {image_size} is not a multiple of torchvision/{name}'s "
                f"patch size {patch_size}"
            )
        arguments["image_size"] = image_size
    model: nn.Module = models.get_model(name, **arguments)
    if options.pretrained:
        weights = get_torchvision_weights(name, options.offline)
        pretrained_state = models.get_model(name, weights=weights).state_dict()
        if patch_size:
            pretrained_state = interpolate_embeddings(
                image_size, patch_size, OrderedDict(pretrained_state)
            )
        state = model.state_dict()
        for key, tensor in state.items():
            # The head's shape depends on class_count; if it differs, the head keeps its own values.
            if pretrained_state[key].shape == tensor.shape:
                state[key] = pretrained_state[key]
        model.load_state_dict(state)
    _set_dropout(model, options.dropout)
    _set_stochastic_depth(model, name, options.stochastic_depth)
    return model


def get_torchvision_weights(name: str, offline: bool, tag: str = "DEFAULT") -> Any:
    """Return the `WeightsEnum` member `tag`. If `offline`, its file must be downloaded."""
    members = models.get_model_weights(name).__members__
    if (weights := members.get(tag)) is None:
        raise NotInstalledError(
            f"torchvision/{name} has no weights {tag}; it has {', '.join(members)}"
        )
    cached_path = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    if offline and not cached_path.exists():
        raise _create_offline_error(f"torchvision/{name}", f"save {weights.url} as {cached_path}")
    return weights


def get_torchvision_input_defaults(
    definition: ModelDefinition, network: nn.Module, options: ModelOptions
) -> InputDefaults:
    """A pretrained model gets the mean and std that its weights were trained with."""
    if not options.pretrained:
        return InputDefaults(IMAGENET_STATISTICS, definition.native_size)
    transforms = models.get_model_weights(definition.architecture).DEFAULT.transforms()
    return InputDefaults((tuple(transforms.mean), tuple(transforms.std)), definition.native_size)


def _set_dropout(model: nn.Module, rate: float) -> None:
    layers = [module for module in model.modules() if isinstance(module, nn.Dropout)]
    for layer in layers:
        layer.p = rate
    if rate and not layers:
        *_, head = (module for module in model.modules() if isinstance(module, nn.Linear))
        head.register_forward_pre_hook(lambda m, x: nn.functional.dropout(x[0], rate, m.training))


def _set_stochastic_depth(model: nn.Module, name: str, rate: float) -> None:
    layers = [module for module in model.modules() if isinstance(module, StochasticDepth)]
    if rate and not layers:
        raise InvalidInputError(f"torchvision/{name} has no stochastic depth; most timm/ models do")
    for layer, probability in zip(layers, compute_drop_rates(rate, len(layers)), strict=True):
        layer.p = probability


def check_timm_name(name: str) -> None:
    """Raise `NotInstalledError` unless timm is installed and has `ARCHITECTURE[.TAG]`."""
    if find_spec("timm") is None:
        raise NotInstalledError(f"timm/{name} needs timm: pip install timm")
    if not timm.is_model(name):
        raise _create_unknown_timm_error(name, timm.list_models())
    if "." in name:
        try:
            get_pretrained_cfg(name)
        except RuntimeError:
            architecture = name.partition(".")[0]
            tagged_names = timm.list_pretrained(f"{architecture}.*")
            raise _create_unknown_timm_error(name, [architecture, *tagged_names]) from None


def build_timm_model(options: ModelOptions, definition: ModelDefinition) -> nn.Module:
    name = definition.architecture
    check_timm_name(name)
    rates = {"drop_rate": options.dropout, "drop_path_rate": options.stochastic_depth}
    arguments: dict[str, Any] = {key: rate for key, rate in rates.items() if rate}
    if options.pretrained and options.offline:
        arguments["pretrained_cfg_overlay"] = {"file": get_cached_timm_weights(name)}
    try:
        model: nn.Module = timm.create_model(
            name, options.pretrained, num_classes=options.class_count, **arguments
        )
    except (RuntimeError, TypeError) as error:  # The model lacks one of the arguments.
        raise InvalidInputError(
            f"timm/{name} cannot be built with these options: {error}"
        ) from error
    # Many families have nonzero default rates, and some reject the argument that would clear one.
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p != options.dropout:
            module.p = 0.0
    if not options.dropout:
        _clear_rates(model, _TIMM_DROPOUT_ATTRIBUTES)
    if not options.stochastic_depth:
        _clear_rates(model, _TIMM_STOCHASTIC_DEPTH_ATTRIBUTES)
    return model


def get_timm_input_defaults(
    definition: ModelDefinition, network: Any, options: ModelOptions
) -> InputDefaults:
    config = network.pretrained_cfg
    return InputDefaults((tuple(config["mean"]), tuple(config["std"])), config["input_size"][-1])


def _create_unknown_timm_error(name: str, valid_names: list[str]) -> NotInstalledError:
    error = create_unknown_name_error(
        "model", f"timm/{name}", [f"timm/{valid}" for valid in valid_names]
    )
    return NotInstalledError(str(error), error.problems)


def _clear_rates(model: nn.Module, attributes: tuple[str, ...]) -> None:
    for module in model.modules():
        for attribute in attributes:
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)


def get_cached_timm_weights(name: str) -> str:
    repository = getattr(get_pretrained_cfg(name), "hf_hub_id", None)
    cached_path = repository and try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(cached_path, str):
        remedy = f"run timm.create_model({name!r}, pretrained=True) once while online"
        raise _create_offline_error(f"timm/{name}", remedy)
    return cached_path


def _create_offline_error(model_name: str, remedy: str) -> DataMissingError:
    return DataMissingError(
        f"JSNORM_OFFLINE is set and {model_name}'s weights are not downloaded; {remedy}"
    )


def build_plugin_model(options: ModelOptions, definition: ModelDefinition) -> nn.Module:
    """Call a user's builder with the class count, and by keyword with the options it accepts."""
    name = definition.architecture
    builder = load_plugin(MODEL_GROUP, definition.name)
    parameters = inspect.signature(builder).parameters
    arguments: dict[str, Any] = {}
    for option in "dropout", "stochastic_depth", "pretrained", "image_size":
        if option in parameters:
            arguments[option] = getattr(options, option)
        elif option != "image_size" and getattr(options, option):
            raise InvalidInputError(
                f"plugin/{name} takes no argument {option!r}, which the job sets"
            )
    positional_names = parameters.keys() - arguments.keys()
    model = builder(*[options.class_count] * bool(positional_names), **arguments)
    if not isinstance(model, nn.Module):
        raise InvalidInputError(
            f"plugin/{name} returned a {type(model).__name__}, not an nn.Module"
        )
    return model
