"""The training loop."""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.fx.proxy import TraceError

from jsnorm.core.errors import DivergenceError
from jsnorm.core.plugin_names import is_plugin
from jsnorm.core.progress import ProgressCallback
from jsnorm.core.registries.extensions import list_extension_code
from jsnorm.core.registries.models import get_model
from jsnorm.kernels.self_check import record_fallback
from jsnorm.layers.penalty import ShrinkagePenalty
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.layers.readings import read_layers
from jsnorm.layers.recalibration import recalibrate
from jsnorm.layers.records import LayerRecord
from jsnorm.models.base import TaskModel
from jsnorm.schemas.records import EpochRecord
from jsnorm.spec.plan import RunPlan
from jsnorm.tasks.base import Task
from jsnorm.training.cpu_fusion import fuse_cpu_layers
from jsnorm.training.cpu_layers import use_fast_cpu_layers
from jsnorm.training.cuda_graphs import GraphedStep, verify_replay
from jsnorm.training.device import copy_to_device, seed_generators
from jsnorm.training.gpu_layers import fuse_for_training, trace_for_training
from jsnorm.training.optimizer import Optimizer, compute_learning_rates
from jsnorm.training.resume import ResumeStore
from jsnorm.training.sampler import BatchSampler
from jsnorm.training.stepping import SteppedTraining, Steps

MIN_STEPS_FOR_AUTOTUNING = 500
DIVERGENCE_LOSS_FACTOR = 50
"""Training has diverged if the last epoch's loss exceeds this multiple of the chance-level loss."""


def _create_divergence_error(reason: str) -> DivergenceError:
    return DivergenceError(f"training diverged: {reason}. Lower train.lr or raise train.warmup")


def derive_stream_seed(seed: int, stream: int) -> int:
    """Stream 0 determines the initial weights, and stream n the dropout of epoch n."""
    return int(np.random.SeedSequence([seed, stream, 1]).generate_state(1)[0])


def seed_everything(seed: int, stream: int, device: torch.device) -> None:
    """Seed all global generators. Each epoch does, so resume points need no generator state."""
    stream_seed = derive_stream_seed(seed, stream)
    seed_generators(stream_seed, device)
    # A user's model may use these.
    random.seed(stream_seed)
    np.random.seed(stream_seed)


class Trainer:
    def __init__(
        self,
        model: TaskModel,
        sampler: BatchSampler,
        plan: RunPlan,
        task: Task,
        device: torch.device,
    ) -> None:
        assert plan.train
        assert plan.train.optimizer
        assert plan.norm
        self.model, self._sampler, self._task, self._device = model, sampler, task, device
        self._spec, self._norm, self._seed = plan.train, plan.norm, plan.seed
        model.move_to_device(device, torch.channels_last)
        lambdas = (layer.noise_lambda for layer in model.modules() if isinstance(layer, RLayerNorm))
        self._optimizer = Optimizer(
            model.parameters(),
            plan.train.optimizer,
            plan.train.weight_decay or 0,
            plan.train.momentum,
            dict.fromkeys(lambdas, plan.train.lambda_lr_scale or 1),
        )
        self._add_penalty: Callable[[Tensor], Tensor] = lambda loss: loss
        self._loss_sum, self._correct_count = torch.zeros(2, device=device)
        self._has_accuracy = False
        on_cuda = device.type == "cuda"
        self.uses_bfloat16 = (
            on_cuda and plan.train.mixed_precision and torch.cuda.is_bf16_supported(False)
        )
        extensions = list_extension_code(plan.task, plan.model, plan.norm_name)
        has_user_code = plan.has_plugin or bool(extensions)
        # User code may keep state or branch in Python, which a CUDA graph would freeze.
        self._uses_graph = on_cuda and not has_user_code and verify_replay(device)
        self._is_built_in = not (get_model(plan.model).is_third_party or has_user_code)
        self._uses_fast_cpu_layers = not (on_cuda or is_plugin(plan.model) or extensions)
        self._forward: Callable[[Tensor], object] = model
        self.curves: list[EpochRecord] = []

    def start_training(
        self, resume_store: ResumeStore, progress_callback: ProgressCallback
    ) -> SteppedTraining:
        """Return the training from the latest resume point. The caller steps and closes it."""
        step_count = self._spec.epochs * self._sampler.steps_per_epoch
        return SteppedTraining(
            self._iterate_steps(resume_store, progress_callback),
            self._device,
            self._is_built_in,
            tune_convolutions=step_count >= MIN_STEPS_FOR_AUTOTUNING,
        )

    def read_layers(self) -> list[LayerRecord]:
        samples = next(self._sampler.iterate_epoch(0, self._device)).samples
        inputs = self.model.preprocess_inputs(self._prepare_inputs(samples))
        return read_layers(self.model.network, inputs)

    def _iterate_steps(
        self, resume_store: ResumeStore, progress_callback: ProgressCallback
    ) -> Steps:
        spec, step_count = self._spec, self._sampler.steps_per_epoch
        curves = self.curves = resume_store.restore_state(self._get_state())
        schedule = compute_learning_rates(spec, self._sampler.batch_size, spec.epochs * step_count)
        schedule = schedule.reshape(-1, step_count)
        run_step = GraphedStep(self._run_step) if self._uses_graph else self._run_step
        draw_parameters = partial(self._task.draw_parameters, spec=spec)
        self.model.train()
        with ExitStack() as contexts:
            self._prepare_model(contexts)
            if spec.epochs - len(curves) > 1:
                contexts.enter_context(self._sampler.keep_on_device(self._device))
            for epoch in range(len(curves) + 1, spec.epochs + 1):
                seed_everything(self._seed, epoch, self._device)
                phase = f"Epoch {epoch} of {spec.epochs}"
                learning_rates = copy_to_device(schedule[epoch - 1], self._device)
                batches = self._sampler.iterate_epoch(epoch, self._device, draw_parameters)
                for index, batch in enumerate(batches):
                    progress_callback((epoch - 1 + index / step_count) / spec.epochs, phase)
                    run_step(*batch, learning_rates[index])
                    yield None
                if self._device.type == "cuda":
                    yield torch.cuda.current_stream().record_event()
                curves.append(self._finish_epoch(epoch, float(schedule[epoch - 1].mean())))
                resume_store.save_if_due(self._get_state, curves, is_last=epoch == spec.epochs)
        self._check_divergence(curves[-1])
        if spec.recalibrate:
            progress_callback(1, "Recalibrating")
            batches = self._sampler.iterate_epoch(0, self._device)
            recalibrate(self.model, (self._prepare_inputs(batch.samples) for batch in batches))

    def _prepare_model(self, contexts: ExitStack) -> None:
        if self._uses_fast_cpu_layers:
            contexts.enter_context(use_fast_cpu_layers(self.model))
        if self._norm.penalty != "none":
            penalty = ShrinkagePenalty(self.model, self._norm.penalty, self._norm.strength)
            self._add_penalty = contexts.enter_context(penalty)
        elif self._device.type in ("cpu", "cuda") and self._is_built_in:
            try:
                network = self._fuse_network()
            except TraceError as error:
                record_fallback("fused_training", error)
            else:
                self._forward = lambda x: network(self.model.preprocess_inputs(x))

    def _fuse_network(self) -> torch.nn.Module:
        if self._device.type == "cpu":
            return fuse_cpu_layers(trace_for_training(self.model.network))
        return fuse_for_training(self.model.network, self._device, self.uses_bfloat16)

    def _get_state(self) -> dict[str, Tensor]:
        # Unlike `state_dict`, these include the non-persistent buffers.
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return tensors | self._optimizer.state_dict()

    def _prepare_inputs(self, samples: Tensor) -> Tensor:
        inputs = self._task.preprocess_inputs(samples)
        return inputs.contiguous(memory_format=self.model.memory_format)

    def _run_step(
        self, samples: Tensor, targets: Tensor, random_values: Tensor, learning_rate: Tensor
    ) -> None:
        samples, targets = self._task.augment_batch(samples, targets, random_values, self._spec)
        x = self._prepare_inputs(samples)
        with torch.autocast(x.device.type, torch.bfloat16, self.uses_bfloat16, cache_enabled=False):
            output = self._forward(x)
        logits = self._task.extract_logits(output, len(x)).float()
        loss = self._task.compute_loss(logits, targets, self._spec)
        correct_count = self._task.count_correct(logits, targets)
        self._add_penalty(loss).backward()
        self._optimizer.step(learning_rate if learning_rate.is_cuda else learning_rate.item())
        self._loss_sum += loss.detach()
        if correct_count is not None:
            self._has_accuracy = True
            self._correct_count += correct_count

    def _finish_epoch(self, epoch: int, learning_rate: float) -> EpochRecord:
        loss = self._loss_sum.item() / self._sampler.steps_per_epoch
        sample_count = self._sampler.steps_per_epoch * self._sampler.batch_size
        accuracy = self._correct_count.item() / sample_count if self._has_accuracy else None
        if not math.isfinite(loss):
            raise _create_divergence_error(f"the loss became {loss} in epoch {epoch}")
        self._loss_sum.zero_()
        self._correct_count.zero_()
        return EpochRecord(epoch=epoch, loss=loss, accuracy=accuracy, lr=learning_rate)

    def _check_divergence(self, last_epoch: EpochRecord) -> None:
        chance_level = self._task.chance_level_loss
        if chance_level is not None and last_epoch.loss > DIVERGENCE_LOSS_FACTOR * chance_level:
            raise _create_divergence_error(f"the last epoch's mean loss was {last_epoch.loss:.3g}")
        magnitudes = [weight.detach().abs().max() for weight in self.model.parameters()]
        if not torch.stack(magnitudes).isfinite().all():
            raise _create_divergence_error("the weights are not finite after the last step")
