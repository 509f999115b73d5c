"""Pass a cell's samples through an adapter, in the order and the batches of its stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from jsnorm.adaptation.base import Adapter
from jsnorm.core.progress import ProgressCallback
from jsnorm.data.arrays import Samples, Targets, release_pages
from jsnorm.data.image_sizes import ImageSizes, select_unpadded
from jsnorm.data.suite import Suite
from jsnorm.evaluation import streams
from jsnorm.evaluation.episodes import EpisodeCell
from jsnorm.schemas.records import StreamTrace
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.base import Indices, Task
from jsnorm.training.device import copy_to_device, get_float32_memory_format

type LogitChunks = Iterator[tuple[Indices, Tensor]]
"""The indices of some samples, and their float32 logits on the CPU."""


@dataclass(frozen=True)
class StreamRunner:
    """Has no mutable state, so threads with their own adapters can share it."""

    task: Task
    suite: Suite
    spec: EvaluateSpec
    sample_range: tuple[int, int]
    clean_targets: Targets
    sizes: ImageSizes
    chunk_size: int
    seed: int

    def list_batches(self, cell: EpisodeCell) -> list[Indices]:
        order, is_sequential = self._compute_order(cell), self.spec.stream.order == "dataset"
        batch_size = self.spec.adapt_batch_size
        return streams.split_into_uniform_batches(order, batch_size, self.sizes, is_sequential)

    def list_batch_warnings(self, cell: EpisodeCell) -> list[str]:
        sample_count, batch_size = len(self.clean_targets), self.spec.adapt_batch_size
        batch_count = len(self.list_batches(cell))
        if batch_count <= math.ceil(sample_count / batch_size):
            return []
        return [
            f"An adapter's batch has images of one size only, so the mean batch size is "
            f"{sample_count / batch_count:.1f}, although adapt_batch_size is {batch_size}."
        ]

    def adapt_chunks(
        self,
        adapter: Adapter,
        cell: EpisodeCell,
        samples: Samples,
        trace: StreamTrace,
        progress_callback: ProgressCallback,
    ) -> LogitChunks:
        """Yield the logits, then set `trace.reset_count`."""
        model, batches = adapter.source.model, self.list_batches(cell)
        device, earlier_reset_count = model.device, adapter.reset_count
        memory_format = model.select_memory_format(get_float32_memory_format(device))
        batches_per_chunk = max(1, self.chunk_size // self.spec.adapt_batch_size)
        # Logits leave the device once for each chunk, since the copy synchronizes.
        for chunk in batched(
            enumerate(batches), batches_per_chunk if self.sizes is None else 1, strict=False
        ):
            logits = []
            for batch_index, indices in chunk:
                progress_callback(batch_index / len(batches), "Adapting")
                batch = select_unpadded(samples, indices, self.sizes)
                inputs = self.task.preprocess_inputs(copy_to_device(batch, device))
                inputs = inputs.contiguous(memory_format=memory_format)
                logits.append(adapter.predict_and_update(inputs))
            release_pages(samples)
            yield np.concatenate([indices for _, indices in chunk]), torch.cat(logits).float().cpu()
        trace.reset_count = adapter.reset_count - earlier_reset_count

    def _compute_order(self, cell: EpisodeCell) -> Indices:
        stream, targets = self.spec.stream, self.clean_targets
        random_state = streams.create_random_state(self.seed, cell.corruption, cell.severity)
        match stream.order:
            case "auto":
                return self.task.compute_stream_order(targets)
            case "shuffled":
                return random_state.permutation(len(targets))
            case "dataset":
                return self.suite.get_source_positions(*self.sample_range).argsort()
            case "by_class":
                return np.argsort(targets, kind="stable")
            case "dirichlet":
                return streams.compute_dirichlet_order(
                    targets, stream.concentration, stream.chunks, random_state
                )
