"""Score a run's model on each test set: reuse the stored episodes, and compute the others."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import median

import torch

from jsnorm.adaptation.isolation import DependentCopyError, create_copy
from jsnorm.core.progress import StagedProgress
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.data.suite import Suite
from jsnorm.evaluation.episodes import get_relative_cost, list_episodes
from jsnorm.evaluation.scorer import Scorer
from jsnorm.evaluation.traces import count_stream_events, list_stream_warnings
from jsnorm.layers.state import isolate_global_state, probe_model
from jsnorm.models.base import TaskModel
from jsnorm.runs import identity
from jsnorm.schemas.records import CellResult, RunRecord
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.spec.plan import RunPlan
from jsnorm.tasks.base import Task
from jsnorm.training.device import get_float32_memory_format


@dataclass
class RunScorer:
    plan: RunPlan
    task: Task
    suite: Suite
    further_suites: Sequence[Suite]
    provenance: identity.Provenance
    stages: StagedProgress
    get_model: Callable[[], TaskModel]
    """Returns the trained model. It is not called if the stored results suffice."""
    find_results: Callable[[Sequence[str]], dict[str, CellResult]]

    @cached_property
    def scorer(self) -> Scorer:
        """The scorer of the job's own dataset."""
        return self._create_scorer(self.suite, self.plan.evaluate)

    def estimate_cost(self) -> float:
        """Return the approximate time to score every cell, in unadapted forward passes."""
        return sum(_estimate_cost(suite, spec) for suite, spec in self._list_test_sets())

    def check_adapters(self, initial_model: TaskModel, device: torch.device) -> None:
        """Raise `InvalidInputError` before training if an adapter cannot work on the model."""
        if self.plan.evaluate.adapt == [NO_ADAPTATION]:
            return
        with (
            isolate_global_state([device]),
            probe_model(initial_model, [], lambda *_: None),
            suppress(DependentCopyError),  # Scoring raises it, unless no adapter applies.
        ):
            model = create_copy(initial_model)
            model.move_to_device(device, get_float32_memory_format(device))
            Scorer(model, self.task, self.suite, self.plan.evaluate).check_adapters()

    def score_model(
        self, record: RunRecord, training_key: str
    ) -> Generator[None, None, list[CellResult]]:
        """Return every cell's result, and describe the evaluation in `record`.

        Yields after each computed cell.
        """
        plan = self.plan
        # The API cannot inspect a plugin or published weights, so it resolved no adaptations.
        is_unresolved = plan.has_plugin or (plan.checkpoint and plan.checkpoint.published)
        adaptations = self.scorer.list_adaptations() if is_unresolved else plan.evaluate.adapt
        cells: list[CellResult] = []
        computed_count, cost = 0, 0.0
        stages, total_cost = StagedProgress(self.stages.start_stage(1)), self.estimate_cost()
        for suite, spec in self._list_test_sets():
            compute_keys = partial(
                identity.compute_cell_keys,
                plan.model_copy(update={"evaluate": spec}).model_dump(mode="json"),
                training_key,
                record.details["weights_sha256"],
                provenance=self.provenance,
                suite=suite,
            )
            keys = {
                episode: compute_keys([(c, suite.get_identity(c.corruption)) for c in episode])
                for episode in list_episodes(spec, suite.info, adaptations, plan.has_user_model)
            }
            all_keys = [*episode_keys for episode_keys in keys.values()]
            results = dict(self.find_results(all_keys))
            cost += _estimate_cost(suite, spec)
            progress_callback = stages.start_stage(cost / total_cost)
            if missing := [episode for episode in keys if set(keys[episode]) - results.keys()]:
                scorer = self.scorer if suite is self.suite else self._create_scorer(suite, spec)
                computed = scorer.score_episodes(missing, progress_callback)
                for key, result in zip([*keys[e] for e in missing], computed, strict=True):
                    results[key] = result.model_copy(update={"key": key})
                    computed_count += 1
                    yield None
            cells += [results[key] for key in all_keys]
        self._describe_evaluation(record, cells, computed_count, set(adaptations) - {NO_ADAPTATION})
        return cells

    def _list_test_sets(self) -> list[tuple[Suite, EvaluateSpec]]:
        spec = self.plan.evaluate
        return [(self.suite, spec)] + [
            (s, spec.model_copy(update={"corruptions": [], "images": (0, s.info.test_size)}))
            for s in self.further_suites
        ]

    def _create_scorer(self, suite: Suite, spec: EvaluateSpec) -> Scorer:
        model, plan = self.get_model(), self.plan
        return Scorer(model, self.task, suite, spec, checks_inputs=not plan.train, seed=plan.seed)

    def _describe_evaluation(
        self, record: RunRecord, cells: list[CellResult], computed_count: int, adapters: set[str]
    ) -> None:
        if self.plan.checkpoint or record.adapted_layers.keys() != adapters:
            record.adapted_layers = self.scorer.adapted_layers
        # A reused record may have the warning about another batch size.
        has_mixed_sizes = self.suite.get_image_sizes("test") is not None
        if self.plan.checkpoint or computed_count or has_mixed_sizes:
            record.warnings = self.scorer.warnings
        if computed_count:
            # The median ignores the compilation that the first cell may include.
            for adapt, seconds in self.scorer.cell_seconds.items():
                record.seconds_per_sample[adapt] = median(seconds) / (cells[0].images or 1)
        record.details["cells_computed"] = computed_count
        record.details["cells_reused"] = len(cells) - computed_count
        record.adaptation_warnings = list_stream_warnings(cells)
        record.details.pop("adaptation_events", None)
        if events := count_stream_events(cells):
            record.details["adaptation_events"] = events
        record.details.pop("adapt_batch_size", None)
        if adapters:
            batch_size = min(self.plan.evaluate.adapt_batch_size, cells[0].images or 0)
            record.details["adapt_batch_size"] = batch_size


def _estimate_cost(suite: Suite, spec: EvaluateSpec) -> float:
    start, stop = spec.images or (0, suite.info.test_size)
    return (stop - start) * len(spec.cells) * sum(map(get_relative_cost, spec.adapt))
