"""Determine what a layer of unknown type computes, by running a copy on synthetic input.

The copy gets fixed synthetic weights, so the result is the same however the layer was trained.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from jsnorm.kernels._compat import DropoutBase, tree_leaves, tree_map_only
from jsnorm.layers.copying import copy_model
from jsnorm.layers.state import StateSnapshot

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a call."""


@dataclass(frozen=True)
class RunningStatistics:
    """The names of the buffers in which a layer tracks the statistics of its input."""

    mean_name: str = "running_mean"
    variance_name: str = "running_var"
    channel_axis: int = 1


@dataclass(frozen=True)
class LayerBehavior:
    normalizes: bool = False
    uses_batch_statistics: bool = False
    """Whether training mode replaces stored statistics by those of the input."""
    is_random: bool = False
    updates_buffers: bool = False
    running_statistics: RunningStatistics | None = None


_behavior_cache: WeakKeyDictionary[type, dict[str, LayerBehavior]] = WeakKeyDictionary()


def get_own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(recurse=False)) | get_own_buffers(layer)


def get_own_buffers(layer: nn.Module) -> dict[str, Tensor]:
    """Return the buffers, and the tensor attributes that user code often has instead."""
    attributes = {name: value for name, value in vars(layer).items() if isinstance(value, Tensor)}
    return dict(layer.named_buffers(recurse=False)) | attributes


def is_vector(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.numel() == max(tensor.shape, default=1)


def set_training_without_dropout(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        module.training = not isinstance(module, DropoutBase)


def infer_behavior(layer: nn.Module) -> LayerBehavior:
    """Probe a layer whose input is unknown, with the first common input shape that it preserves."""
    shapes = {name: tuple(t.shape) for name, t in get_own_tensors(layer).items() if is_vector(t)}
    options = {k: v for k, v in vars(layer).items() if isinstance(v, int | float | str | tuple)}
    key = repr((shapes, options | {"training": None}, [type(m) for m in layer.modules()]))
    behaviors = {} if "forward" in vars(layer) else _behavior_cache.setdefault(type(layer), {})
    if key not in behaviors:
        channel_count = max((max(shape, default=1) for shape in shapes.values()), default=1)
        channel_count = (
            channel_count if channel_count > 1 else 32
        )  # Without vectors, any count is valid.
        sizes = (6, 8) if channel_count in (5, 7) else (5, 7)
        candidates = [(channel_count, *sizes), (channel_count, sizes[0]), (*sizes, channel_count)]
        candidates += [(sizes[0], channel_count), (channel_count,), (channel_count, *sizes, 2)]
        results = (probe_behavior(layer, ((torch.empty(4, *s),), {})) for s in candidates)
        behaviors[key] = next((r for r in results if r and r.normalizes), LayerBehavior())
    return behaviors[key]


def probe_behavior(
    layer: nn.Module, arguments: Arguments, *, recurse: bool = True
) -> LayerBehavior | None:
    """Probe a layer with arguments of these shapes; return None if it rejects them.

    With `recurse=False` its children stay in evaluation mode.
    """
    gpus = {t.device for t in chain(layer.parameters(), layer.buffers()) if t.is_cuda}
    with torch.random.fork_rng(devices=gpus), torch.inference_mode(False), torch.no_grad():
        try:
            return _BehaviorProbe(layer, arguments, recurse).measure_behavior()
        except Exception:  # User code can raise anything on an input of the wrong shape.
            return None


class _BehaviorProbe:
    def __init__(self, layer: nn.Module, arguments: Arguments, recurse: bool) -> None:
        self._layer, self._recurse = copy_model(layer), recurse
        self._generator = torch.Generator().manual_seed(0)
        tensors = chain(layer.parameters(), layer.buffers(), tree_leaves(arguments))
        self._device = next((t.device for t in tensors if isinstance(t, Tensor)), None)
        if self._device == torch.device("meta"):
            self._device = torch.device("cpu")
            self._layer.to_empty(device=self._device)
        for tensor in (t for m in self._layer.modules() for t in get_own_tensors(m).values()):
            if not tensor.is_floating_point():
                continue
            tensor.data = torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device)
            if is_vector(tensor):
                tensor.fill_(0.5)
            else:
                tensor.copy_(self._draw_normal(tensor) / tensor[0].numel() ** 0.5)
        self._snapshot = StateSnapshot(self._layer)
        (self._input, *self._args), self._kwargs = tree_map_only(
            Tensor, lambda t: self._draw_normal(t) if t.is_floating_point() else t, arguments
        )

    def measure_behavior(self) -> LayerBehavior:
        x = self._input
        expected, eval_output = self._run_forward(x), self._run_forward(x, training=False)
        is_random = not _is_close(self._run_forward(x, seed=1), expected)
        # Different statistics in every sample but the first.
        perturbed = torch.cat([x[:1], 3 * x[1:].flip(-1) + 2])
        is_batch_dependent = not _is_close(self._run_forward(perturbed)[:1], expected[:1])
        buffers = self._get_buffers()
        is_random |= not _is_close(
            self._run_forward(perturbed), self._run_forward(perturbed, seed=1)
        )
        self._snapshot.restore()
        updates_buffers = not all(
            map(_is_close, buffers.values(), self._get_buffers().values(), strict=True)
        )
        uses_batch_statistics = not _is_close(expected, eval_output) and (
            updates_buffers or is_batch_dependent
        )
        normalizes = expected.shape == x.shape and (
            (uses_batch_statistics and (updates_buffers or not is_random))
            or self._has_sample_statistics(expected)
        )
        running = self._find_running_statistics(perturbed, buffers)
        return LayerBehavior(normalizes, uses_batch_statistics, is_random, updates_buffers, running)

    def _has_sample_statistics(self, expected: Tensor) -> bool:
        """Test for scale invariance, or for per-channel weights on a function of many inputs."""
        tensors = get_own_tensors(self._layer)
        if "weight" in tensors and "bias" in tensors and tensors["weight"].numel() > 1:
            # The convention of every norm layer, also of Dynamic Tanh and frozen BatchNorm.
            return True
        changed = self._input.clone()
        changed.view(-1)[0] += 10
        if _is_close(self._run_forward(changed).flatten()[1:], expected.flatten()[1:]):
            return False
        has_weights = any(p.numel() > 1 for p in self._layer.parameters())
        return has_weights or torch.allclose(
            self._run_forward(4 * self._input), expected, 1e-2, 1e-2
        )

    def _find_running_statistics(
        self, x: Tensor, buffers: dict[str, Tensor]
    ) -> RunningStatistics | None:
        """From a constant initial value, a moving average is affine in the statistic."""
        for axis in 1, -1:
            variance, mean = torch.var_mean(x.movedim(axis, 0).flatten(1), 1)
            names = [
                [name for name, buffer in buffers.items() if _is_affine_in(buffer, statistic)]
                for statistic in (mean, variance)
            ]
            if all(len(matches) == 1 for matches in names):
                return RunningStatistics(names[0][0], names[1][0], axis)
            # Frozen statistics, or too few channels to distinguish the buffers.
            sizes = [buffers.get(f"running_{s}", x[:0]).numel() for s in ("mean", "var")]
            if sizes == [len(mean)] * 2 and not (len(mean) > 2 and names[0]):
                return RunningStatistics(channel_axis=axis)
        return None

    def _run_forward(self, x: Tensor, *, training: bool = True, seed: int = 0) -> Tensor:
        self._snapshot.restore()
        for module in self._layer.modules():
            module.training = False
        if training:
            set_training_without_dropout(self._layer.modules() if self._recurse else [self._layer])
        torch.default_generator.manual_seed(seed)
        if x.is_cuda:
            torch.cuda.default_generators[x.device.index].manual_seed(seed)
        # `forward`, since the layer's hooks belong to the user and must not see synthetic input.
        output = self._layer.forward(x.clone(), *self._args, **self._kwargs)
        return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)).clone()

    def _get_buffers(self) -> dict[str, Tensor]:
        buffers = get_own_buffers(self._layer).items()
        return {name: buffer.clone() for name, buffer in buffers if buffer.is_floating_point()}

    def _draw_normal(self, template: Tensor) -> Tensor:
        return torch.randn(template.shape, generator=self._generator, device="cpu").to(self._device)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-4, 1e-5, True)


def _is_affine_in(buffer: Tensor, statistic: Tensor) -> bool:
    if buffer.numel() != len(statistic) or len(statistic) < 3:
        return False
    return bool(torch.corrcoef(torch.stack([buffer.flatten(), statistic]))[0, 1] > 1 - 1e-5)
