"""Adapt to two cells at once on a CPU. With small batches, one cell leaves threads idle."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import batched
from math import prod

import torch

from jsnorm.adaptation.base import Adapter, create_adapter
from jsnorm.adaptation.batch_stats import BatchStatsAdapter
from jsnorm.core.progress import ProgressCallback
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.data.arrays import Samples
from jsnorm.evaluation.episodes import Episode, EpisodeCell
from jsnorm.evaluation.stream_runner import LogitChunks, StreamRunner
from jsnorm.evaluation.threads import run_concurrently
from jsnorm.schemas.records import StreamTrace

# A pair takes twice the memory, which these limit.
MAX_BATCH_ELEMENTS = 64 * 3 * 32 * 32
MAX_PARAMETERS = 2**24
MIN_SAMPLE_COUNT = 1000
"""Of all paired cells of an adapter. With fewer, building a second adapter costs the gain."""

type AdaptedCell = tuple[LogitChunks, StreamTrace]


class CellPairs:
    """Computes the logits of a pair's second cell in a thread, while the first cell is scored."""

    def __init__(
        self,
        runner: StreamRunner,
        episodes: Sequence[Episode],
        get_adapter: Callable[[str], Adapter],
    ) -> None:
        self._runner, cells = runner, defaultdict[str, list[EpisodeCell]](list)
        self._adapters: dict[str, Adapter] = {}
        self._futures: dict[EpisodeCell, Future[AdaptedCell]] = {}
        self.partners: dict[EpisodeCell, EpisodeCell] = {}
        """The second cell of each pair, by the first."""
        for cell, *later_cells in episodes:
            if cell.adapt != NO_ADAPTATION and not later_cells:
                cells[cell.adapt].append(cell)
        for name, adapted_cells in cells.items():
            pairs = [pair for pair in batched(adapted_cells, 2, strict=False) if len(pair) == 2]
            if self._is_worthwhile(2 * len(pairs)) and _can_duplicate(adapter := get_adapter(name)):
                self._adapters[name] = create_adapter(name, adapter.source, adapter.spec)
                self.partners |= dict(pairs)

    @contextmanager
    def adapt_concurrently(self, cell: EpisodeCell, samples: Samples) -> Iterator[None]:
        adapter, trace = self._adapters[cell.adapt], StreamTrace(scores=[])

        def adapt_to_cell(progress_callback: ProgressCallback) -> AdaptedCell:
            chunks = self._runner.adapt_chunks(adapter, cell, samples, trace, progress_callback)
            return iter(list(chunks)), trace

        adapter.reset_state()
        with run_concurrently(adapt_to_cell) as self._futures[cell]:
            yield

    def pop_result(self, cell: EpisodeCell) -> AdaptedCell | None:
        """Return or raise the outcome of `adapt_concurrently`, if it received `cell`."""
        return self._futures.pop(cell).result() if cell in self._futures else None

    def _is_worthwhile(self, cell_count: int) -> bool:
        runner, sample_count = self._runner, len(self._runner.clean_targets)
        return (
            torch.get_num_threads() % 2 == 0
            and runner.sizes is None
            and cell_count * sample_count >= MIN_SAMPLE_COUNT
            and sample_count <= runner.chunk_size
            and runner.spec.adapt_batch_size * prod(runner.task.sample_shape) <= MAX_BATCH_ELEMENTS
        )


def _can_duplicate(adapter: Adapter) -> bool:
    parameter_count = sum(parameter.numel() for parameter in adapter.source.model.parameters())
    is_isolated = isinstance(adapter, BatchStatsAdapter) and adapter.runs_only_library_code()
    return is_isolated and parameter_count <= MAX_PARAMETERS
