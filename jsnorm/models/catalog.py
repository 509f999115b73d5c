"""Registers the built-in and third-party models. Importing this does not load PyTorch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jsnorm.core.registries.models import WILDCARD, ModelDefinition, register_model

_THIRD_PARTY_LEARNING_RATE = 1e-3

# Listed here so that a misspelled name is rejected without PyTorch. A test compares the list with
# the installed torchvision's.
_TORCHVISION_VARIANTS = {
    "": "alexnet googlenet inception_v3 maxvit_t",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnet": "18 34 50 101 152",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_x": "0_5 1_0 1_5 2_0",
    "squeezenet": "1_0 1_1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 13 16 19 11_bn 13_bn 16_bn 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
}
_TORCHVISION_OVERRIDES: dict[str, dict[str, Any]] = {
    "googlenet": {"has_transform_input": True, "pretrained_drops_auxiliary_heads": True},
    "inception_v3": {"has_transform_input": True, "native_size": 299},
}
_TORCHVISION_WEIGHT_TAGS = (
    "DEFAULT",
    *(f"IMAGENET1K_{version}" for version in ("V1", "V2", "SWAG_E2E_V1", "SWAG_LINEAR_V1")),
)
_LEGACY_KEY_PATTERNS = {
    "densenet": ((r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),),
    "vit_": ((r"\.mlp\.linear_1\.", ".mlp.0."), (r"\.mlp\.linear_2\.", ".mlp.3.")),
}


def _iter_built_in_models() -> Iterator[ModelDefinition]:
    yield ModelDefinition(
        "simple_cnn",
        "The R-LayerNorm paper's two convolutions",
        "jsnorm.models.simple_cnn:SimpleCNN",
        optimizer="adam",
        adaptive_learning_rate=1e-3,
        standardize=False,
        image_size_getter="jsnorm.models.simple_cnn:infer_image_size",
    )
    yield ModelDefinition(
        "resnet18",
        "ResNet-18 with a 3x3 stem, for 32-pixel images",
        "jsnorm.models.resnet:build_resnet18",
    )
    for depth in 20, 32, 44, 56, 110:
        yield ModelDefinition(
            f"resnet{depth}",
            f"He et al.'s CIFAR ResNet, {depth} layers",
            "jsnorm.models.resnet:build_cifar_resnet",
            arguments=(depth,),
        )
    for depth, width_factor in (16, 4), (16, 8), (28, 2), (28, 10), (40, 2):
        yield ModelDefinition(
            f"wrn{depth}_{width_factor}",
            f"Wide ResNet, {depth} layers, {width_factor} times as wide",
            "jsnorm.models.wide_resnet:WideResNet",
            arguments=(depth, width_factor),
        )


def _iter_third_party_models() -> Iterator[ModelDefinition]:
    for family, variants in _TORCHVISION_VARIANTS.items():
        for variant in variants.split():
            architecture = family + variant
            definition = ModelDefinition(
                f"torchvision/{architecture}",
                f"torchvision's {architecture}",
                "jsnorm.models.third_party:build_torchvision_model",
                adaptive_learning_rate=_THIRD_PARTY_LEARNING_RATE,
                native_size=224,
                patch_size=int(variant.rpartition("_")[2]) if family == "vit_" else None,
                legacy_key_patterns=_LEGACY_KEY_PATTERNS.get(family, ()),
                input_defaults_getter="jsnorm.models.third_party:get_torchvision_input_defaults",
                published_loader="jsnorm.models.published:load_torchvision_model",
                weight_tags=_TORCHVISION_WEIGHT_TAGS,
            )
            yield replace(definition, **_TORCHVISION_OVERRIDES.get(architecture, {}))
    yield ModelDefinition(
        f"timm/{WILDCARD}",
        "A model of timm",
        "jsnorm.models.third_party:build_timm_model",
        adaptive_learning_rate=_THIRD_PARTY_LEARNING_RATE,
        input_defaults_getter="jsnorm.models.third_party:get_timm_input_defaults",
        published_loader="jsnorm.models.published:load_timm_model",
    )
    yield ModelDefinition(
        f"plugin/{WILDCARD}",
        "Your own model",
        "jsnorm.models.third_party:build_plugin_model",
        task=None,
        adaptive_learning_rate=_THIRD_PARTY_LEARNING_RATE,
        standardize=False,
        is_plugin=True,
    )


for _definition in *_iter_built_in_models(), *_iter_third_party_models():
    register_model(_definition)
