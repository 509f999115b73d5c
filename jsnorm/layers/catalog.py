"""Registers the built-in norms. Importing this does not load PyTorch."""

from pydantic import Field

from jsnorm.core.registries.norms import NormDefinition, NormOptions, register_norm


class VarianceOptions(NormOptions):
    eps: float | None = Field(default=None, ge=1e-12, le=1)


class BatchOptions(VarianceOptions):
    momentum: float | None = Field(default=None, gt=0, le=1)


class RLayerOptions(VarianceOptions):
    lambda_init: float = Field(default=0.01, ge=-10, le=10)


class GroupOptions(VarianceOptions):
    groups: int | None = Field(default=None, ge=1, le=4096)


class TanhOptions(NormOptions):
    alpha_init: float = Field(default=0.5, gt=0, le=100)


_DEFINITIONS = (
    NormDefinition(
        "batch",
        "BatchNorm: batch statistics in training, running ones in evaluation",
        "jsnorm.layers.standard:build_batch_norm",
        BatchOptions,
        uses_batch_statistics=True,
    ),
    NormDefinition(
        "js_batch",
        "JSNorm: BatchNorm with James-Stein shrinkage of the means and the variances",
        "jsnorm.layers.js_batch:build_js_batch_norm",
        BatchOptions,
        uses_batch_statistics=True,
    ),
    NormDefinition(
        "js_layer",
        "JSNorm per sample: statistics over the positions, shrunk across the channels",
        "jsnorm.layers.js_layer:build_js_layer_norm",
        VarianceOptions,
        is_per_sample=True,
    ),
    NormDefinition(
        "r_layer",
        "R-LayerNorm: InstanceNorm that damps the positions where local noise is high",
        "jsnorm.layers.r_layer:build_r_layer_norm",
        RLayerOptions,
        is_per_sample=True,
    ),
    NormDefinition(
        "instance",
        "Affine InstanceNorm, which equals R-LayerNorm at lambda = 0",
        "jsnorm.layers.standard:build_instance_norm",
        VarianceOptions,
        is_per_sample=True,
    ),
    NormDefinition(
        "group",
        "GroupNorm, by default with 8 groups",
        "jsnorm.layers.standard:build_group_norm",
        GroupOptions,
    ),
    NormDefinition(
        "layer",
        "LayerNorm; on feature maps, GroupNorm with one group",
        "jsnorm.layers.standard:build_layer_norm",
        VarianceOptions,
    ),
    NormDefinition(
        "dyt",
        "Dynamic Tanh: a learned elementwise tanh, with no statistics",
        "jsnorm.layers.dyt:build_dynamic_tanh",
        TanhOptions,
    ),
)
for _definition in _DEFINITIONS:
    register_norm(_definition)
