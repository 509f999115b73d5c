"""Evaluate any module in this process, with no service."""

import json
import warnings
from base64 import b64encode
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain
from numbers import Integral
from typing import Any, Literal

import pandas as pd
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from jsnorm.adaptation.exported import wrap_exported_modules
from jsnorm.adaptation.inspection import create_probe_input
from jsnorm.adaptation.isolation import (
    DependentCopyError,
    create_copy,
    forbid_access,
    list_read_only_weights,
    register_captured_modules,
)
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import parse_input_statistics
from jsnorm.core.progress import ProgressCallback, StagedProgress, ignore_progress
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.tasks import get_task
from jsnorm.data.suite import Origin, Suite
from jsnorm.evaluation.episodes import EpisodeCell, list_episodes
from jsnorm.evaluation.local_datasets import DatasetSource, open_dataset
from jsnorm.evaluation.scorer import Scorer
from jsnorm.evaluation.traces import list_stream_warnings
from jsnorm.layers.state import has_user_code, isolate_global_state, probe_model
from jsnorm.models.base import TaskModel
from jsnorm.schemas.datasets import UpAxis
from jsnorm.schemas.records import CellResult
from jsnorm.schemas.validation import MAX_ID, validate_model
from jsnorm.spec.adaptation import SEEDED_ORDERS
from jsnorm.spec.evaluate import EvaluateSpec, expand_corruptions
from jsnorm.tasks.base import create_task
from jsnorm.training.device import select_device

type _Adaptation = str | Mapping[str, Any]


def evaluate(
    model: nn.Module,
    dataset: DatasetSource = "cifar10",
    corruptions: str | Iterable[str] = "benchmark",
    severities: int | Iterable[int] = (1, 2, 3, 4, 5),
    *,
    images: tuple[int, int] | None = None,
    adapt: _Adaptation | Iterable[_Adaptation] = NO_ADAPTATION,
    stream: str | Mapping[str, Any] | None = None,
    adapt_batch_size: int | None = None,
    tent_lr: float | None = None,
    mean: float | Iterable[float] = 0,
    std: float | Iterable[float] = 1,
    name: str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    origin: Origin = "auto",
    constants: Literal["auto", "cifar", "imagenet"] = "auto",
    data_seed: int = 0,
    up_axis: UpAxis | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Score a model on the clean test samples and on each corruption and severity.

    Args:
        model: Maps (N, 3, H, W) in [0, 1] to logits or probabilities; in segmentation, to
            logits of shape (N, classes, height, width). It is left unchanged.
        dataset: The name of a built-in or imported dataset; a directory or file in a layout
            that `import_data` reads; or a torch `Dataset` of images and labels.
        corruptions: Names or groups. The clean cell is always scored; `"clean"` selects it alone.
        severities: Each from 1 to 5.
        images: The half-open range of test images. By default, all of them.
        adapt: `"none"`, or test-time adapters, each a name such as `"tent"` or a mapping such as
            `{"kind": "batch_stats", "prior": 16}`.
        stream: How adapters receive the samples, such as `{"order": "by_class", "reset": "never"}`.
        adapt_batch_size: The batch size of the adapters. By default, 200.
        tent_lr: Tent's learning rate. By default, 0.001.
        mean: Subtracted from the input: one value, or one for each channel.
        std: Divides the input after `mean` is subtracted.
        name: The `method` label of the rows. By default, the model's class name.
        seed: The `seed` label of the rows. It also determines a random stream order.
        device: Where a copy of the model runs. By default, the device of its weights.
        origin: Whether corrupted images are `"published"` files or `"generated"`.
        constants: The set of corruption parameters. `"auto"` selects it by image size.
        data_seed: The seed of generated corruptions.
        up_axis: For point clouds, the axis that is up in the model's input. By default, that of
            the imported files.
        progress: Called with the finished fraction and a description of the current phase.

    Returns:
        A table with one row for each cell and adaptation, which `Client.import_results` accepts.
        `attrs["adapted_layers"]` names the layers that each adapter changed, `attrs["traces"]` has
        each adapted cell's scores along its stream, and `attrs["warnings"]` lists the warnings
        that were issued.

    Raises:
        InvalidInputError: An argument is invalid, or the model does not fit the dataset or adapter.
        DataMissingError: The dataset or a corruption's files are not installed.
        JsnormError: The model's output is not finite.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"the model must be an nn.Module, not a {type(model).__name__}")
    if any(map(is_lazy, chain(model.parameters(), model.buffers()))):
        raise InvalidInputError(
            "the model has an uninitialized lazy module; load its weights first"
        )
    name, model = name or type(model).__name__, register_captured_modules(model)
    spec = _parse_spec(
        corruptions=corruptions,
        severities=severities,
        images=images,
        adapt=adapt,
        adapt_batch_size=adapt_batch_size,
        tent_lr=tent_lr,
        stream=stream,
    )
    stream_seed = _parse_seed(seed) if spec.stream.order in SEEDED_ORDERS else 0
    statistics = parse_input_statistics(mean, std)
    source_device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    target_device = source_device if device is None else torch.device(select_device(str(device)))
    stages = StagedProgress(progress or ignore_progress)
    # Override the caller's modes: adapters may need gradients, and scores need full precision.
    with (
        torch.inference_mode(False),
        torch.autocast(target_device.type, enabled=False),
        isolate_global_state([source_device, target_device]),
        ExitStack() as stack,
        open_dataset(dataset, model, stages.report_data_progress) as (dataset_name, settings),
    ):
        suite = Suite(
            dataset_name, origin, constants, data_seed, settings, stages.report_data_progress
        )
        spec.corruptions = expand_corruptions(
            "corruptions", spec.corruptions, get_task(suite.info.task)
        )
        spec.stream.check_order("stream.order", get_task(suite.info.task))
        spec.stream.check_unused_keys("stream")
        suite.ensure_corruptions(spec.corruptions, "test", spec.severities)
        task = create_task(suite.info)
        if up_axis is not None:
            task.set_model_up_axis(up_axis)

        def wrap_network(network: nn.Module) -> TaskModel:
            with target_device:
                return task.wrap_network(network, statistics).eval()

        try:
            network = wrap_exported_modules(create_copy(model, list_read_only_weights(model)))
            wrapped_model = wrap_network(
                network if target_device == source_device else network.to(target_device)
            )
            _verify_copy(model, wrapped_model)
        except DependentCopyError:
            if target_device != source_device:
                raise
            # Unadapted evaluation needs no copy. An adapter raises this error again.
            stack.enter_context(probe_model(model, [], lambda *_: None))
            wrapped_model = wrap_network(model)
        scorer = Scorer(wrapped_model, task, suite, spec, seed=stream_seed)
        adapted_layers = scorer.adapted_layers
        episodes = list_episodes(spec, suite.info, scorer.list_adaptations(), has_user_code(model))
        results = list(scorer.score_episodes(episodes, stages.start_stage(1)))
        messages = scorer.warnings + [
            f"{adapt}: {message}"
            for adapt, stream_messages in list_stream_warnings(results).items()
            for message in stream_messages
        ]
    for message in messages:
        warnings.warn(message, stacklevel=2)
    rows = (_create_row(result, name, seed, spec, scorer.is_stateful) for result in results)
    integer_dtypes = dict.fromkeys(["adapt_batch_size", "generator_version", "data_seed"], "Int64")
    table = pd.DataFrame(rows).astype(integer_dtypes)
    table.attrs = {"adapted_layers": adapted_layers, "warnings": messages}
    table.attrs["traces"] = {
        str(
            EpisodeCell(result.corruption, result.severity, result.adapt)
        ): result.trace.model_dump()
        for result in results
        if result.trace
    }
    return table


def _verify_copy(original: nn.Module, copy: TaskModel) -> None:
    if has_user_code(original):
        with probe_model(copy, [], lambda *_: None), forbid_access(original):
            try:
                copy(create_probe_input(copy))
            except DependentCopyError:
                raise
            except Exception:  # If the model fails on every input, scoring raises that error.
                return


def _parse_spec(**arguments: Any) -> EvaluateSpec:
    values = {key: _convert_to_builtin(value) for key, value in arguments.items()}
    return validate_model(EvaluateSpec, values)


def _parse_seed(seed: int) -> int:
    if not (isinstance(seed, Integral) and 0 <= int(seed) <= MAX_ID):
        raise InvalidInputError(f"seed: a random stream needs an integer from 0 to {MAX_ID}")
    return int(seed)


def _convert_to_builtin(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
    return list(map(_convert_to_builtin, value)) if is_sequence else value


def _create_row(
    result: CellResult, name: str, seed: int, spec: EvaluateSpec, is_stateful: bool
) -> dict[str, Any]:
    stream = spec.describe_stream(result.adapt, is_stateful)
    is_adapted = result.adapt != NO_ADAPTATION
    return {
        "method": f"{name}+{result.adapt}" if is_adapted else name,
        "seed": seed,
        "corruption": result.corruption,
        "severity": result.severity,
        "images": result.images,
        **result.metrics,
        "first_image": result.first_image,
        "adapt": result.adapt,
        "adapt_batch_size": min(spec.adapt_batch_size, result.images or 0) if is_adapted else None,
        **result.data.model_dump(exclude={"seed"}),
        "data_seed": result.data.seed,
        "correct": b64encode(result.correct or b"").decode(),
        "stream": stream and json.dumps(stream),
    }
