"""Read the learned parameters and the statistics of a model's norm layers."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from jsnorm.kernels.reference import compute_shrinkage_factor
from jsnorm.layers.behavior import RunningStatistics
from jsnorm.layers.inspection import get_norm_info, get_running_statistics, iter_norm_layers
from jsnorm.layers.js_batch import JSBatchNorm
from jsnorm.layers.js_layer import JSLayerNorm
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.layers.records import Histogram, LayerRecord
from jsnorm.layers.state import call_model, probe_model
from jsnorm.layers.statistics import compute_input_moments
from jsnorm.layers.wrappers import get_base_type

_BIN_COUNT = 20


def read_layers(model: nn.Module, batch: Any = None) -> list[LayerRecord]:
    """Describe each norm layer: its lambda, its shrink factors and its running statistics.

    Args:
        model: The model, which is not modified.
        batch: The input of a training pass that yields the shrink factors, which are averaged
            over the samples for `JSLayerNorm`. Without it they are None.

    Returns:
        One record for each norm layer, in the order of `model.named_modules()`.
    """
    records = {
        layer: LayerRecord(
            name=name,
            type=get_base_type(layer).__name__,
            noise_lambda=layer.noise_lambda.item() if isinstance(layer, RLayerNorm) else None,
            **_build_histograms(layer),
        )
        for name, layer in iter_norm_layers(model)
    }

    def record_factors(layer: nn.Module, x: Tensor) -> None:
        factors = (
            compute_shrinkage_factor(t).mean().item() for t in compute_input_moments(layer, x)
        )
        records[layer].mean_shrink, records[layer].var_shrink = factors

    shrinkage_layers = [
        layer
        for layer in records
        if isinstance(layer, JSBatchNorm | JSLayerNorm) and get_norm_info(layer)
    ]
    if shrinkage_layers and batch is not None:
        with probe_model(model, shrinkage_layers, record_factors):
            model.eval()
            for layer in records:
                layer.training = True
            call_model(model, batch)
    return list(records.values())


def _build_histograms(layer: nn.Module) -> dict[str, Any]:
    running = get_running_statistics(layer) or RunningStatistics()
    return {
        "running_mean": _compute_histogram(getattr(layer, running.mean_name, None)),
        "running_var": _compute_histogram(getattr(layer, running.variance_name, None)),
    }


def _compute_histogram(values: Tensor | None) -> Histogram | None:
    if values is None:
        return None
    finite = values[values.isfinite()].detach().cpu().double().numpy()
    minimum, maximum = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    margin = 0.5 * max(1.0, abs(maximum)) if minimum == maximum else 0.0
    counts, edges = np.histogram(finite, _BIN_COUNT, (minimum - margin, maximum + margin))
    return Histogram(edges=edges.tolist(), counts=counts.tolist())
