"""Execute one run: reuse what is stored, and train and score the rest."""

import platform
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from importlib.metadata import version
from time import perf_counter

import safetensors.torch
import torch

from jsnorm.checkpoints.weights import serialize_state_dict
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import DataMissingError, DivergenceError
from jsnorm.core.progress import ProgressCallback, StagedProgress
from jsnorm.core.settings import Settings
from jsnorm.data.previews import write_preview
from jsnorm.data.suite import Suite
from jsnorm.data.validation import ValidationSuite
from jsnorm.kernels.self_check import collect_fallbacks, get_fallbacks
from jsnorm.layers.readings import read_layers
from jsnorm.layers.replacement import SwapReport
from jsnorm.models.base import TaskModel
from jsnorm.runs import identity
from jsnorm.runs.assembly import (
    build_initial_model,
    build_sampler,
    describe_weights,
)
from jsnorm.runs.checkpoint_loading import load_checkpoint
from jsnorm.runs.plugins import import_plugin
from jsnorm.runs.scoring import RunScorer
from jsnorm.schemas.records import (
    CLEAN,
    CellResult,
    EpochRecord,
    RunOutcome,
    RunRecord,
    StoredTraining,
)
from jsnorm.spec.further_datasets import check_further_dataset
from jsnorm.spec.plan import RunPlan
from jsnorm.tasks.base import Indices, create_task
from jsnorm.training.device import (
    describe_device,
    get_float32_memory_format,
)
from jsnorm.training.resume import ResumeStore
from jsnorm.training.trainer import Trainer

STEPS_PER_TURN = 16
TRAINING_COST = 4
"""The approximate time for a training sample, in unadapted forward passes."""
MODEL_DETAIL_KEYS = {"mean": "input_mean", "std": "input_std", "input_size": "input_size"}
"""The keys of `Task.describe_model` that a run's details repeat, and their names there."""


type Turns[T] = Generator[int | None, None, T]
"""Yields the number of training steps that a turn queued, or None after other work."""


class DivergedRunError(DivergenceError):
    """Carries the record of the epochs that finished."""

    def __init__(self, message: str, record: RunRecord) -> None:
        super().__init__(message)
        self.record = record


@dataclass
class RunContext:
    settings: Settings
    device: str
    key_prefix: str
    """The prefix of this attempt's artifacts."""
    earlier_key_prefixes: list[str]
    """The prefixes of earlier attempts, newest first."""
    progress: ProgressCallback
    pin_provenance: Callable[[identity.Provenance], None]
    """Raises if the job's other runs have another provenance."""
    find_training: Callable[[str, int, identity.Provenance], StoredTraining | None]
    """Takes a variant key, a seed and a provenance."""
    find_results: Callable[[Sequence[str]], dict[str, CellResult]]
    """Takes cell keys."""
    clock: Callable[[], float] = perf_counter


def iterate_run(plan: RunPlan, context: RunContext) -> Turns[RunOutcome]:
    """Execute a run in short turns, between which the process may advance other runs."""
    with collect_fallbacks():
        return (yield from _RunExecutor(plan, context).compute_outcome())


class _RunExecutor:
    def __init__(self, plan: RunPlan, context: RunContext) -> None:
        self.start_time = context.clock()
        self.plan, self.context, self.device = plan, context, torch.device(context.device)
        self.artifacts, self.stages = Artifacts(context.settings), StagedProgress(context.progress)
        self.weights_key = f"{context.key_prefix}/weights.safetensors"
        self.suite = Suite(
            plan.dataset,
            plan.data.origin,
            plan.data.constants,
            plan.data.seed,
            context.settings,
            self.stages.report_data_progress,
        )
        self.scored_suite = self.suite
        self.training_indices: Indices | None = None
        if plan.validation:
            self._hold_out_validation_split()
        self.scored_suite.ensure_corruptions(
            plan.evaluate.corruptions, "test", plan.evaluate.severities
        )
        self.further_suites = [
            Suite(name, settings=context.settings, progress=self.stages.report_data_progress)
            for name in plan.evaluate.datasets
        ]
        for further_suite in self.further_suites:
            further_suite.ensure_corruptions([CLEAN])
            check_further_dataset(self.suite.info, further_suite.info)
        self.stored_plan = stored_plan = plan.model_dump(mode="json")
        if plan.train:
            corruptions = identity.list_training_corruptions(stored_plan["train"])
            self.suite.ensure_corruptions(corruptions, plan.train.split, plan.train.severities)
        self.provenance = identity.compute_provenance(stored_plan, self.suite)
        if not plan.validation:
            self.provenance["test_data"] = identity.compute_test_data_digest(
                stored_plan, self.suite
            )
        for further_suite in self.further_suites:
            digests = [self.provenance["test_data"], further_suite.get_identity(CLEAN)]
            self.provenance["test_data"] = identity.compute_digest(digests)[:16]
        for key, entry in identity.get_code_entries(stored_plan).items():
            if entry:  # Otherwise building the model reports that it is not installed.
                import_plugin(entry, self.provenance[key])
        self.task = create_task(self.suite.info)
        self.has_user_model = identity.has_user_model(stored_plan)
        self.checkpoint = plan.checkpoint and load_checkpoint(
            plan.checkpoint, self.task, self.suite.info, context.settings, context.progress
        )
        if self.checkpoint:
            self.provenance |= self.checkpoint.provenance
        self.can_reuse = self._record_initial_weights() and plan.reuse
        context.pin_provenance(self.provenance)
        self.training_key = identity.compute_training_key(stored_plan, self.provenance)
        self.resume_store = ResumeStore(
            self.artifacts,
            context.key_prefix,
            context.earlier_key_prefixes,
            self.training_key,
            context.clock,
        )
        self.reused_training: StoredTraining | None = None
        self.curves: list[EpochRecord] = []

    def _hold_out_validation_split(self) -> None:
        train, evaluate = self.plan.train, self.plan.evaluate
        assert train
        assert train.images
        assert self.plan.validation
        suite = ValidationSuite(self.suite, train.split, train.images, self.plan.validation)
        self.scored_suite, self.training_indices = suite, suite.training_indices
        for corruption in list(evaluate.corruptions):
            try:
                suite.ensure_corruptions([corruption])
            except DataMissingError:
                # Published test files need no frost images. Without either, this raises.
                self.suite.ensure_corruptions([corruption])
                evaluate.corruptions = [c for c in evaluate.corruptions if c != corruption]

    @cached_property
    def model_and_report(self) -> tuple[TaskModel, SwapReport]:
        """Built on first use, so that a completely cached run builds nothing."""
        if self.checkpoint:
            return self.checkpoint.model, self.checkpoint.report
        return build_initial_model(self.plan, self.task, self.context.settings)

    @cached_property
    def trained_model(self) -> TaskModel:
        model, _ = self.model_and_report
        if self.reused_training:
            state = safetensors.torch.load(self.artifacts.read(self.weights_key))
            model.network.load_state_dict(state)
        model.move_to_device(self.device, get_float32_memory_format(self.device))
        return model

    def _record_initial_weights(self) -> bool:
        """Add their digest to the provenance, and return whether the seed determines them.

        Pretrained weights can change under the same name, and user code may load any file.
        """
        if not (self.plan.train and (self.plan.pretrained or self.has_user_model)):
            return True
        plan, digests = self.plan.model_copy(update={"seed": 0}), set()
        for _ in range(2 if self.has_user_model else 1):
            model, _ = build_initial_model(plan, self.task, self.context.settings)
            digests.add(sha256(serialize_state_dict(model.state_dict())).hexdigest()[:16])
        if is_deterministic := len(digests) == 1:
            self.provenance["initial_weights"] = digests.pop()
        return is_deterministic

    def compute_outcome(self) -> Turns[RunOutcome]:
        try:
            return (yield from self._train_and_score())
        except DivergenceError as error:
            record = RunRecord(
                curves=self.curves,
                device=describe_device(self.context.device),
                versions=_get_library_versions(),
                provenance=self.provenance,
            )
            if not self.plan.validation:
                raise DivergedRunError(str(error), record) from error
            self.resume_store.delete_state()
            record.warnings = [str(error)]
            return RunOutcome(cells=[], record=record, training_key=self.training_key, weights=None)

    def _train_and_score(self) -> Turns[RunOutcome]:
        # Not an attribute, since a reference cycle would keep the model on its device.
        run_scorer = RunScorer(
            self.plan,
            self.task,
            self.scored_suite,
            self.further_suites,
            self.provenance,
            self.stages,
            lambda: self.trained_model,
            self.context.find_results if self.can_reuse else lambda _: {},
        )
        reused = self.reused_training = self._reuse_training()
        if reused:
            self.training_key = reused.training_key
            record = reused.record.model_copy(deep=True)
            record.provenance = record.provenance | self.provenance  # An adapter's code may differ.
            self.curves = record.curves
        elif self.plan.train:
            run_scorer.check_adapters(self.model_and_report[0], self.device)
            record = yield from self._train_model(run_scorer.estimate_cost())
        else:
            record = self._describe_checkpoint()
        scoring_start_time = self.context.clock()
        cells = yield from run_scorer.score_model(record, self.training_key)
        record.seconds["evaluate"] = self.context.clock() - scoring_start_time
        if self.task.has_masks and not self.plan.validation:
            preview = run_scorer.scorer.create_preview()
            write_preview(self.artifacts, self.context.key_prefix, preview)
        if fallbacks := record.details.get("disabled_fast_paths", {}) | get_fallbacks(self.device):
            record.details["disabled_fast_paths"] = fallbacks
        self.resume_store.delete_state()
        record.seconds["total"] = self.context.clock() - self.start_time
        return RunOutcome(
            cells=cells,
            record=record,
            training_key=self.training_key,
            weights=self.weights_key if self.plan.train else None,
            reused_from=reused.run_id if reused else None,
        )

    def _reuse_training(self) -> StoredTraining | None:
        if not (self.can_reuse and self.plan.train):
            return None
        variant_key = identity.compute_variant_key(self.stored_plan)
        if training := self.context.find_training(variant_key, self.plan.seed, self.provenance):
            try:
                self.artifacts.copy(training.weights, self.weights_key)
            except FileNotFoundError:  # Its job was deleted after the lookup.
                return None
        return training

    def _train_model(self, scoring_cost: float) -> Turns[RunRecord]:
        plan, task = self.plan, self.task
        assert plan.train
        model, _ = self.model_and_report
        sampler = build_sampler(plan, task, self.suite, self.training_indices)
        step_count = plan.train.epochs * sampler.steps_per_epoch
        training_cost = TRAINING_COST * step_count * sampler.batch_size
        training_fraction = training_cost / (training_cost + scoring_cost)
        trainer = Trainer(model, sampler, plan, task, self.device)
        progress_callback = self.stages.start_stage(training_fraction)
        try:
            with closing(trainer.start_training(self.resume_store, progress_callback)) as training:
                reported_count = 0
                while training.run_steps(STEPS_PER_TURN):
                    yield training.step_count - reported_count
                    reported_count = training.step_count
        finally:
            self.curves = trainer.curves
        metadata = describe_weights(plan, task, model)
        content = serialize_state_dict(model.network.state_dict(), metadata)
        self.artifacts.write(self.weights_key, content)
        record = self._create_record(sha256(content).hexdigest())
        record.curves, record.layers = self.curves, trainer.read_layers()
        record.seconds["train"] = self.resume_store.elapsed_seconds
        settings = task.describe_model(model)
        record.details |= {
            "precision": "bfloat16" if trainer.uses_bfloat16 else "float32",
            "batch_size": sampler.batch_size,
            "steps": step_count,
            **{name: settings[key] for key, name in MODEL_DETAIL_KEYS.items() if key in settings},
        }
        if self.resume_store.resumed_after_epoch:
            record.details["resumed_after_epoch"] = self.resume_store.resumed_after_epoch
        return record

    def _describe_checkpoint(self) -> RunRecord:
        assert self.checkpoint
        record = self._create_record(self.checkpoint.digest)
        record.details |= self.checkpoint.details
        record.layers = read_layers(self.model_and_report[0].network)
        return record

    def _create_record(self, weights_digest: str) -> RunRecord:
        model, report = self.model_and_report
        return RunRecord(
            swapped=report.swapped,
            kept=report.left,
            device=describe_device(self.context.device),
            versions=_get_library_versions(),
            provenance=self.provenance,
            details={
                "weights_sha256": weights_digest,
                "parameters": sum(parameter.numel() for parameter in model.parameters()),
                "threads": torch.get_num_threads(),
            },
        )


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version(name) for name in ("jsnorm", "numpy", "numba")}
    return versions | ({"cuda": str(torch.version.cuda)} if torch.cuda.is_initialized() else {})
