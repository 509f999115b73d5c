"""The scoring loop, which the workers and `jsnorm.evaluate` share."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache
from time import perf_counter

import numpy as np
from torch import Tensor

from jsnorm.adaptation.base import Adapter, SourceModel, create_adapter
from jsnorm.adaptation.cuda_graph import use_cuda_graph
from jsnorm.adaptation.inspection import create_probe_input
from jsnorm.core.errors import DivergenceError
from jsnorm.core.progress import ProgressCallback, StagedProgress
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.tasks import get_task
from jsnorm.data.arrays import Samples, Targets, release_pages
from jsnorm.data.image_sizes import map_unpadded, select_unpadded, split_by_size
from jsnorm.data.previews import PREVIEW_IMAGE_COUNT, Preview, subsample_preview
from jsnorm.data.suite import Suite
from jsnorm.evaluation.cell_pairs import CellPairs
from jsnorm.evaluation.episodes import Episode, EpisodeCell, get_relative_cost
from jsnorm.evaluation.predictor import Predictor
from jsnorm.evaluation.stream_runner import LogitChunks, StreamRunner
from jsnorm.evaluation.traces import SegmentScorer
from jsnorm.kernels._compat import use_ieee_float32
from jsnorm.layers.state import StateSnapshot, has_user_code, isolate_global_state
from jsnorm.models.base import TaskModel
from jsnorm.schemas.records import CLEAN, CellResult, StreamTrace
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.spec.plan import resolve_adaptations
from jsnorm.tasks.base import Task, compute_metrics
from jsnorm.training.device import seed_generators

MAX_CHUNK_ELEMENTS = 2**24
"""The number of logits in memory at once, unless one batch has more."""
MAX_CHUNK_SAMPLE_ELEMENTS = 2**28
"""Likewise for the memory-mapped samples, whose pages are released after each chunk."""


class _StateChangedError(Exception):
    """The model updated itself while the predictor, which repeats samples, was running it."""


class Scorer:
    """Scores `model`, which is on its device already, in evaluation mode.

    `checks_inputs` enables `Task.check_model_inputs`, for weights that were trained elsewhere.
    `seed` determines the order of a random stream.
    """

    def __init__(
        self,
        model: TaskModel,
        task: Task,
        suite: Suite,
        spec: EvaluateSpec,
        *,
        checks_inputs: bool = True,
        seed: int = 0,
    ) -> None:
        self._model, self._task, self._suite, self._spec = model.eval(), task, suite, spec
        self._sample_range = spec.images or (0, suite.info.test_size)
        self._targets = suite.map_targets("test", CLEAN, 0, *self._sample_range)
        self._sizes = suite.get_image_sizes("test", *self._sample_range)
        max_sample_count = MAX_CHUNK_SAMPLE_ELEMENTS // math.prod(task.sample_shape)
        max_logit_rows = MAX_CHUNK_ELEMENTS // math.prod(task.logits_shape)
        self._chunk_size = max(1, min(max_sample_count, max_logit_rows))
        self._checks_inputs = checks_inputs
        layout = self._sample_range, self._targets, self._sizes, self._chunk_size
        self._runner = StreamRunner(task, suite, spec, *layout, seed)
        self._predictor = Predictor(model, task, spec.adapt_batch_size)
        self._snapshot = StateSnapshot(model) if has_user_code(model) else None
        if self._snapshot:
            # If the model fails on every input, scoring raises that error.
            with isolate_global_state([model.device]), suppress(Exception):
                model(create_probe_input(model))
        self._source = SourceModel(model, task, is_stateful=self._undo_state_change())
        self._adapters: dict[str, Adapter] = {}
        self.cell_seconds: dict[str, list[float]] = defaultdict(list)
        """By adaptation, the time of each scored cell, without loading or corrupting it."""

    @property
    def is_stateful(self) -> bool:
        """Whether the model has been seen to update itself in `forward`."""
        return self._source.is_stateful

    def list_adaptations(self) -> list[str]:
        """Return the requested adaptations, with those that have no effect merged into `none`.

        That depends only on the model's layers, not on the seed or the training.
        """
        if self._spec.adapt == [NO_ADAPTATION]:
            return self._spec.adapt
        has_batch_statistics = any(layer.uses_batch_statistics for layer in self._source.layers)
        return resolve_adaptations(self._spec.adapt, has_batch_statistics)

    @cached_property
    def adapted_layers(self) -> dict[str, list[str]]:
        """The names of the layers that each adapter changes."""
        return {adapter.name: adapter.list_adapted_layers() for adapter in self._list_adapters()}

    @cached_property
    def warnings(self) -> list[str]:
        """Evidence that the scores misrepresent the model."""
        messages = []
        if self._sizes is not None and self._list_adapters():
            messages += self._runner.list_batch_warnings(EpisodeCell(CLEAN, 0, NO_ADAPTATION))
        if self._checks_inputs and self._suite.info.installed:
            clean_samples = self._suite.images("test", CLEAN, 0)
            messages += self._task.check_model_inputs(self._model, clean_samples)
        return messages + [*adapter.warnings for adapter in self._list_adapters()]

    def check_adapters(self) -> None:
        """Verify each adapter and run it on one batch of noise. The model may be untrained."""
        inputs = create_probe_input(self._model)[: min(2, self._spec.adapt_batch_size)]
        for name in self.list_adaptations():
            if name != NO_ADAPTATION:
                adapter = create_adapter(name, self._source, self._spec, uses_fast_path=False)
                adapter.reset_state()
                adapter.predict_and_update(inputs.clone())

    def score_episodes(
        self, episodes: Sequence[Episode], progress_callback: ProgressCallback
    ) -> Iterator[CellResult]:
        """Yield the result of each cell, in order."""

        @lru_cache(maxsize=2)
        def load_cell(corruption: str, severity: int) -> tuple[Samples, Targets]:
            arguments = "test", corruption, severity, *self._sample_range
            return self._suite.images(*arguments), self._suite.map_targets(*arguments)

        stages, cost = StagedProgress(progress_callback), 0.0
        total_cost = sum(get_relative_cost(cell.adapt) for episode in episodes for cell in episode)
        with use_ieee_float32():
            pairs = CellPairs(self._runner, episodes, self._get_adapter)
        for episode in episodes:
            for index, cell in enumerate(episode):
                cost += get_relative_cost(cell.adapt)
                samples, targets = load_cell(cell.corruption, cell.severity)
                stage, adapted = stages.start_stage(cost / total_cost), pairs.pop_result(cell)
                with use_ieee_float32(), ExitStack() as stack:
                    if partner := pairs.partners.get(cell):
                        partner_samples, _ = load_cell(partner.corruption, partner.severity)
                        stack.enter_context(pairs.adapt_concurrently(partner, partner_samples))
                    start_time = perf_counter()
                    if adapted:
                        result = self._evaluate_adapted(cell, targets, *adapted)
                    else:
                        result = self._score_cell(cell, samples, targets, index == 0, stage)
                if not adapted:
                    seconds = perf_counter() - start_time
                    self.cell_seconds[cell.adapt] += [seconds / 2] * 2 if partner else [seconds]
                yield result

    @use_ieee_float32()
    def create_preview(self) -> Preview:
        """Predict a few masks without adaptation: clean, and at the first corruption's worst."""
        start, stop = self._sample_range
        stop = min(stop, start + PREVIEW_IMAGE_COUNT)
        cells = [(CLEAN, 0), *((c, max(self._spec.severities)) for c in self._spec.corruptions[:1])]
        sizes = self._suite.get_image_sizes("test", start, stop)
        images, targets, predictions = [], [], []
        for cell in cells:
            samples = self._suite.generate_samples("test", *cell, start, stop)
            masks = self._suite.generate_targets("test", *cell, start, stop)
            predicted = map_unpadded(self._predict_masks, sizes, masks, samples)
            images.append(subsample_preview(samples))
            targets.append(subsample_preview(masks))
            predictions.append(subsample_preview(predicted))
        names = [str(EpisodeCell(*cell, NO_ADAPTATION)) for cell in cells]
        return Preview(names, np.stack(images), np.stack(targets), np.stack(predictions))

    def _predict_masks(self, masks: Targets, samples: Samples) -> Targets:
        predictions = []
        for sample in samples:
            logits = self._predictor.predict_logits(sample[None])
            self._undo_state_change()
            predictions.append(self._task.predict_masks(logits, masks.shape[1:]).numpy())
        return np.concatenate(predictions)

    def _get_adapter(self, name: str) -> Adapter:
        if name not in self._adapters:
            self._adapters[name] = use_cuda_graph(create_adapter(name, self._source, self._spec))
        return self._adapters[name]

    def _list_adapters(self) -> list[Adapter]:
        return [self._get_adapter(n) for n in self.list_adaptations() if n != NO_ADAPTATION]

    def _score_cell(
        self,
        cell: EpisodeCell,
        samples: Samples,
        targets: Targets,
        resets_state: bool,
        progress_callback: ProgressCallback,
    ) -> CellResult:
        def report_progress(fraction: float, _: str) -> None:
            progress_callback(fraction, f"Evaluating {cell}")

        if cell.adapt == NO_ADAPTATION and not self._source.is_stateful:
            try:
                chunks = self._predict_chunks(samples, report_progress)
                return self._evaluate_logits(cell, chunks, targets)
            except _StateChangedError:
                self._source.is_stateful = resets_state = True
        adapter = self._get_adapter(cell.adapt)
        seed_generators(0, self._model.device)
        if resets_state:
            adapter.reset_state()
        trace = StreamTrace(scores=[])
        chunks = self._runner.adapt_chunks(adapter, cell, samples, trace, report_progress)
        return self._evaluate_adapted(cell, targets, chunks, trace)

    def _evaluate_adapted(
        self, cell: EpisodeCell, targets: Targets, chunks: LogitChunks, trace: StreamTrace
    ) -> CellResult:
        # A task without classes has no uniform prediction.
        if cell.adapt != NO_ADAPTATION and self._task.class_count:
            chunks = self._replace_collapsed(chunks, trace)
        return self._evaluate_logits(cell, chunks, targets, trace)

    def _replace_collapsed(self, chunks: LogitChunks, trace: StreamTrace) -> LogitChunks:
        """Replace each output that is not finite by a uniform prediction, and count it."""
        for indices, logits in chunks:
            is_collapsed = _find_non_finite(logits)
            if is_collapsed.any() and self._has_finite_source:
                trace.non_finite_count += int(is_collapsed.sum())
                logits[is_collapsed] = 1 / logits.shape[1]  # Also as a probability.
            yield indices, logits

    @cached_property
    def _has_finite_source(self) -> bool:
        """If the model fails without any adaptation, it has diverged, not collapsed."""
        adapter = Adapter(NO_ADAPTATION, self._source, self._spec)
        with isolate_global_state([self._model.device]):
            adapter.reset_state()
            return bool(
                adapter.predict_and_update(create_probe_input(self._model)).isfinite().all()
            )

    def _predict_chunks(self, samples: Samples, progress_callback: ProgressCallback) -> LogitChunks:
        seed_generators(0, self._model.device)
        stages = StagedProgress(progress_callback)
        bounds, done_count = range(self._chunk_size, len(samples), self._chunk_size), 0
        for indices in split_by_size(np.split(np.arange(len(samples)), bounds), self._sizes):
            done_count += len(indices)
            chunk = samples[indices[0] : indices[-1] + 1]
            if self._sizes is not None:
                chunk = select_unpadded(samples, indices, self._sizes)
            stage = stages.start_stage(done_count / len(samples))
            logits = self._predictor.predict_logits(chunk, stage)
            if self._undo_state_change():
                raise _StateChangedError
            release_pages(samples)
            yield indices, logits

    def _evaluate_logits(
        self,
        cell: EpisodeCell,
        chunks: LogitChunks,
        targets: Targets,
        trace: StreamTrace | None = None,
    ) -> CellResult:
        evaluator, chunk_indices, non_finite_count = self._task.create_evaluator(), [], 0
        definition = get_task(self._suite.info.task)
        segments = trace and SegmentScorer(self._task, definition, len(targets))
        for indices, logits in chunks:
            non_finite_count += int(_find_non_finite(logits).sum())
            if not non_finite_count:
                chunk_targets = select_unpadded(targets, indices, self._sizes)
                evaluator.update(logits, chunk_targets)
                if segments:
                    segments.update(logits, chunk_targets)
                release_pages(targets)
                chunk_indices.append(indices)
        if non_finite_count:
            raise DivergenceError(
                f"the model diverged: its output is not finite for {non_finite_count:,} samples "
                f"of {cell}"
            )
        statistics, bins, correct = evaluator.compute()
        if trace and segments:
            trace.scores = segments.compute_scores(correct)
        if correct is not None:
            correct = correct[np.concatenate(chunk_indices).argsort()]
        return CellResult(
            **cell._asdict(),
            data=self._suite.get_identity(cell.corruption),
            first_image=self._sample_range[0],
            images=len(self._targets),
            metrics=compute_metrics(self._suite.info.task, statistics),
            bins=bins,
            correct=None if correct is None else np.packbits(correct).tobytes(),
            trace=trace,
        )

    def _undo_state_change(self) -> bool:
        """Restore the model if running it has changed it, and return whether it had."""
        if self._snapshot is None or not self._snapshot.has_changed():
            return False
        self._snapshot.restore()
        return True


def _find_non_finite(logits: Tensor) -> Tensor:
    return ~logits.isfinite().reshape(len(logits), -1).all(1)
