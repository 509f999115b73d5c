"""Compute logits with the fastest backend, verified against the unmodified model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, fx, nn

from jsnorm.core.progress import ProgressCallback, ignore_progress
from jsnorm.data.arrays import Samples
from jsnorm.evaluation.discontinuities import has_discontinuity
from jsnorm.evaluation.folding import fold_model
from jsnorm.evaluation.fusion import LargeLinear
from jsnorm.evaluation.quantization import quantize_model
from jsnorm.evaluation.threads import create_parallel_map
from jsnorm.kernels.self_check import record_fallback
from jsnorm.models.base import TaskModel
from jsnorm.tasks.base import Task
from jsnorm.training.device import copy_to_device, get_float32_memory_format, is_out_of_memory

ERROR_BOUNDS = {torch.float32: 2.5e-5, torch.int16: 5e-4, torch.float16: 5e-3}
"""The expected numerical error of a backend's logits, relative to their scale."""
TOLERANCE_FACTOR = 4
"""A backend is disabled when its error exceeds this multiple of the error bound."""
LOW_MARGIN_FACTOR = 4
"""Recompute in float32 when the margin is below this multiple of the error bound."""
BATCH_SIZES = {"cpu": 32, "mps": 256, "cuda": 2048}
"""For inputs of `BASE_INPUT_ELEMENTS`: what fits a core's cache, and what saturates a GPU."""
BASE_INPUT_ELEMENTS = 3 * 32 * 32
MAX_CACHED_PARAMETERS = 2**21
MAX_BATCHED_ELEMENTS = 2**18
MIN_LARGE_MODEL_BATCH_SIZE = 4
"""Weights that exceed the cache are read once for each batch, so several inputs share one."""
MIN_ELEMENTS_PER_OPERATION = 2**18
"""Threads contend for the GIL between operations, so a batch makes the mean output this large."""
MAX_ENLARGED_BATCH_SIZE = 16
MAX_WEIGHTS_PER_ACTIVATION = 16
"""Above it, reading the weights of `LargeLinear` layers dominates, as in AlexNet."""
VERIFICATION_BATCH_DIVISOR = 4
"""The reference backend recomputes in batches that are smaller by this factor."""


@dataclass
class InferenceBackend:
    name: str
    forward: nn.Module
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.channels_last
    is_thread_safe: bool = False
    is_verified: bool = False


class Predictor:
    """Uses the fastest backend that agrees with the reference, the unmodified float32 model.

    Folding, channels-last and 16 bits round differently, and tracing may miss behavior. So each
    call recomputes the samples with the lowest margins with the reference. That makes the discrete
    predictions the reference's, and detects a backend whose error exceeds the tolerance. For a
    task without margins, only a backend's first call is verified.
    """

    def __init__(self, model: TaskModel, task: Task, reference_batch_size: int) -> None:
        self._model, self._task, self._device = model, task, model.device
        self._reference = InferenceBackend(
            "reference", model, memory_format=torch.contiguous_format
        )
        self._reference_batch_size = reference_batch_size
        input_elements = model.preprocess_inputs(model.create_example_input())[0].numel()
        self._batch_size = max(
            1, BATCH_SIZES[self._device.type] * BASE_INPUT_ELEMENTS // input_elements
        )
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        if parameter_count > MAX_CACHED_PARAMETERS and input_elements <= MAX_BATCHED_ELEMENTS:
            self._batch_size = max(self._batch_size, MIN_LARGE_MODEL_BATCH_SIZE)
        self._backends: Iterator[InferenceBackend] | None = None
        self.backend: InferenceBackend | None = None

    @torch.no_grad()
    def predict_logits(
        self, samples: Samples, progress_callback: ProgressCallback = ignore_progress
    ) -> Tensor:
        """Return float32 logits on the CPU. The caller limits `samples` so that they fit."""
        if self._backends is None:
            self._backends = self._iterate_backends(len(samples))
            self.backend = next(self._backends)
        while self.backend is not None:
            try:
                logits = self._run_backend(
                    self.backend, samples, self._batch_size, progress_callback
                )
                self._recompute_low_margins(logits, samples, self.backend)
            except Exception as error:  # If the model causes it, the reference raises it again.
                if is_out_of_memory(error) and self._batch_size > 1:
                    self._batch_size //= 2
                    continue
                record_fallback(self.backend.name, error)
                self.backend = next(self._backends, None)
            else:
                return logits
        return self._run_backend(
            self._reference, samples, self._reference_batch_size, progress_callback
        )

    def _iterate_backends(self, sample_count: int) -> Iterator[InferenceBackend]:
        model, on_cuda = self._model, self._device.type == "cuda"
        # On a GPU, folding is faster only in float16, and only for many samples.
        is_worth_folding = not on_cuda or (
            self._task.allows_reduced_precision
            and sample_count >= self._batch_size
            and not has_discontinuity(model, model.create_example_input())
        )
        has_feature_maps = len(model.sample_shape) == 3
        memory_format = torch.channels_last if has_feature_maps else torch.contiguous_format
        has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
        if (has_feature_maps or has_convolutions) and is_worth_folding:
            dtype = torch.float16 if on_cuda else torch.float32
            example = model.create_example_input()
            try:
                folded = fold_model(model, example, dtype)
            except Exception as error:  # Not every model can be traced.
                record_fallback("folded_inference", error)
                backend = InferenceBackend("channels_last_inference", model, dtype, memory_format)
            else:
                # A batch of point clouds can take gigabytes, which each thread would multiply.
                is_thread_safe = self._device.type == "cpu" and has_feature_maps
                if is_thread_safe:
                    min_size = _compute_min_batch_size(folded, len(example))
                    self._batch_size = max(self._batch_size, min_size)
                backend = InferenceBackend(
                    "folded_inference", folded, dtype, memory_format, is_thread_safe
                )
            if self._device.type == "cpu" and self._task.allows_reduced_precision:
                yield from _iterate_quantized_backends(backend, example)
            yield backend
        if has_feature_maps:
            memory_format = get_float32_memory_format(self._device)
        yield InferenceBackend("float32_inference", model, memory_format=memory_format)

    def _run_backend(
        self,
        backend: InferenceBackend,
        samples: Samples,
        batch_size: int,
        progress_callback: ProgressCallback = ignore_progress,
    ) -> Tensor:
        def predict_batch(start: int) -> Tensor:
            batch = copy_to_device(samples[start : start + batch_size], self._device)
            inputs = self._task.preprocess_inputs(batch)
            output = backend.forward(inputs.contiguous(memory_format=backend.memory_format))
            return self._task.extract_logits(output, len(inputs))

        starts = range(0, len(samples), batch_size)
        with (
            torch.autocast(self._device.type, torch.float16, backend.dtype == torch.float16),
            create_parallel_map(len(starts) if backend.is_thread_safe else 1) as parallel_map,
        ):
            for start, logits in zip(starts, parallel_map(predict_batch, starts), strict=True):
                progress_callback(start / len(samples), "Predicting")
                # One allocation, since small tensors that outlive each batch fragment the heap.
                if start == 0:
                    shape = len(samples), *logits.shape[1:]
                    all_logits: Tensor = logits.new_empty(shape, dtype=torch.float32)
                all_logits[start : start + batch_size] = logits
        return all_logits.cpu()

    def _recompute_low_margins(
        self, logits: Tensor, samples: Samples, backend: InferenceBackend
    ) -> None:
        """Overwrite those rows with the reference's. Raise if they differ beyond the tolerance."""
        error_bound = ERROR_BOUNDS[backend.dtype]
        values, tolerance = logits.numpy(), TOLERANCE_FACTOR * error_bound
        if not np.isfinite(values).all():
            raise ArithmeticError("the logits are not finite")
        margins, scales = self._task.compute_margins(values)
        # Without margins, a call may be one large image, which verification would repeat.
        has_margins = bool(np.isfinite(margins).any())
        if backend.is_verified and not has_margins:
            return
        order = margins.argsort()
        batch_size = max(2, self._batch_size // VERIFICATION_BATCH_DIVISOR)
        verified_count = 0
        while verified_count < (
            low_margin_count := max(1, int((margins < LOW_MARGIN_FACTOR * error_bound).sum()))
        ):
            # Full batches, since the libraries plan again for each shape.
            rows = order[verified_count : math.ceil(low_margin_count / batch_size) * batch_size]
            expected = self._run_backend(self._reference, samples[rows], batch_size).numpy()
            errors = np.abs(expected - values[rows]).reshape(len(rows), -1).max(1) / scales[rows]
            if not (max_error := errors.max()) <= tolerance:
                raise ArithmeticError(
                    f"the logits have relative error {max_error:.2g}, above {tolerance:g}"
                )
            if has_margins:  # Otherwise a cell's result would depend on whether it came first.
                values[rows] = expected
            verified_count += len(rows)
            error_bound = max(error_bound, max_error)
        backend.is_verified = True


def _compute_min_batch_size(folded: fx.GraphModule, example_size: int) -> int:
    sizes = [math.prod(node.meta["shape"]) / example_size for node in folded.graph.nodes]
    layers = [layer for layer in folded.modules() if isinstance(layer, LargeLinear)]
    if sum(layer.weight.numel() for layer in layers) > MAX_WEIGHTS_PER_ACTIVATION * sum(sizes):
        return MAX_ENLARGED_BATCH_SIZE
    return min(int(MIN_ELEMENTS_PER_OPERATION / fmean(sizes)), MAX_ENLARGED_BATCH_SIZE)


def _iterate_quantized_backends(
    backend: InferenceBackend, example: Tensor
) -> Iterator[InferenceBackend]:
    try:
        if quantized := quantize_model(backend.forward, example):
            yield replace(backend, name="int16_inference", forward=quantized, dtype=torch.int16)
    except Exception as error:
        record_fallback("int16_inference", error)
