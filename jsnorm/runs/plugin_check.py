"""Run a plugin file on small inputs. `add_plugin` does this in a process of its own."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from jsnorm.adaptation.plugin import check_adapter
from jsnorm.checkpoints.weights import serialize_state_dict
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.plugin_files import describe_error, execute_source
from jsnorm.core.plugin_names import ADAPTER_GROUP, MODEL_GROUP, NORM_GROUP, load_plugin
from jsnorm.core.plugin_registration import PLUGIN_KINDS, Registrations, collect_registrations
from jsnorm.layers.factory import make_norm
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.runs.plugin_installation import CheckResult
from jsnorm.tasks.classification import unwrap_logits

type Trials = Mapping[str, Callable[[], None]]
"""By a description of the input, the checks of which a plugin must pass one."""

_BATCH_SIZE, _CHANNEL_COUNT, _CLASS_COUNT = 4, 64, 10


def _list_norm_trials(name: str) -> Trials:
    # The sizes differ, so that broadcasting along the wrong axis fails.
    shapes = [(_BATCH_SIZE, _CHANNEL_COUNT, *positions) for positions in ((6, 10), (12,))]
    return {f"input of shape {shape}": partial(_check_norm, name, shape) for shape in shapes}


def _list_model_trials(name: str) -> Trials:
    images = {f"images of {n} x {n}": (3, n, n) for n in (32, 64, 224)}
    shapes = images | {"clouds of 1,024 points": (1024, 3)}
    return {inputs: partial(_check_model, name, shape) for inputs, shape in shapes.items()}


def _list_adapter_trials(name: str) -> Trials:
    return {"a small network": partial(check_adapter, name, load_plugin(ADAPTER_GROUP, name))}


_TRIAL_FACTORIES = {
    NORM_GROUP: _list_norm_trials,
    MODEL_GROUP: _list_model_trials,
    ADAPTER_GROUP: _list_adapter_trials,
}


def _check_norm(name: str, shape: tuple[int, ...]) -> None:
    layer = make_norm(name, _CHANNEL_COUNT, spatial_dims=len(shape) - 2)

    def run_layer(module: nn.Module, x: Tensor) -> Tensor:
        output = module(x)
        if not isinstance(output, Tensor) or output.shape != shape:
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InvalidInputError(f"the output must have the input's shape, not {actual}")
        return output

    _check_module(layer, run_layer, torch.randn(shape))


def _check_model(name: str, sample_shape: tuple[int, ...]) -> None:
    size = sample_shape[-1] if len(sample_shape) == 3 else 32
    model = build_model(name, ModelOptions(_CLASS_COUNT, (size, size)))
    has_class_argument = bool(inspect.signature(load_plugin(MODEL_GROUP, name)).parameters)

    def run_model(module: nn.Module, x: Tensor) -> Tensor:
        output = module(x)
        # torchvision's segmentation models return their logits under this key.
        logits = unwrap_logits(output.get("out", output) if isinstance(output, dict) else output)
        expected = len(x), _CLASS_COUNT if has_class_argument else logits.shape[1]
        if logits.shape[:2] != expected or logits.ndim not in (2, 4):
            raise InvalidInputError(
                f"with {_CLASS_COUNT} classes, the logits must have shape {expected}, or that and "
                f"a height and width, not {tuple(logits.shape)}"
            )
        return logits

    _check_module(model, run_model, torch.rand(2, *sample_shape))


def _check_module(module: nn.Module, run: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> None:
    """Do what a run does: two training steps, then save, copy and evaluate."""
    # The second step fails if running statistics have kept the graph of the first.
    for _ in range(2):
        inputs = x.clone().requires_grad_()
        # As after a convolution, the input is not a leaf, which in-place operations require.
        output = run(module.train(), inputs.clone())
        _check_finite(output, "the output in training mode")
        if not output.requires_grad:
            raise InvalidInputError("the output has no gradient: it is detached from the input")
        output.backward(torch.randn_like(output))
        for name, tensor in [("the input", inputs), *module.named_parameters()]:
            if tensor.grad is not None:
                _check_finite(tensor.grad, f"the gradient of {name}")
    for name, buffer in module.named_buffers():
        if buffer.requires_grad:
            raise InvalidInputError(
                f"the buffer {name} keeps the graph of every step; update it under torch.no_grad()"
            )
    serialize_state_dict(module.state_dict())
    with torch.no_grad():
        _check_finite(run(module.eval(), x.clone()), "the output in evaluation mode")
    copy.deepcopy(module)


def _check_finite(tensor: Tensor, description: str) -> None:
    if not tensor.isfinite().all():
        raise InvalidInputError(f"{description} has NaN or infinite values")


def check_plugin_file(path: Path, display_name: str) -> CheckResult:
    """Run the file, and each plugin that it registers."""
    with collect_registrations() as registrations:
        try:
            execute_source(path.read_bytes(), path)
        except (Exception, SystemExit) as error:
            return CheckResult(
                error=describe_error(error, path, display_name) + _suggest_fix(error)
            )
        if not registrations:
            return CheckResult(
                error=f'{display_name} registers nothing; put @jsnorm.register_norm("NAME"), '
                "register_model or register_adapter above a class or function"
            )
        return _check_registrations(dict(registrations), path, display_name)


def _suggest_fix(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return "; only this file is stored, so what it imports must be installed on the workers"
    if isinstance(error, SystemExit):
        return '; put script code under `if __name__ == "__main__":`'
    return ""


def _check_registrations(
    registrations: Registrations, path: Path, display_name: str
) -> CheckResult:
    result = CheckResult()
    for (group, name), registration in registrations.items():
        failures = []
        for inputs, run_trial in _TRIAL_FACTORIES[group](name).items():
            try:
                torch.manual_seed(0)
                run_trial()
            except (Exception, SystemExit) as error:
                location = describe_error(error, path, display_name, registration.line_number)
                failures.append(f"{location} ({name} on {inputs})")
            else:
                result.notes += [f"{name} takes {inputs}, but: {first}" for first in failures[:1]]
                break
        else:
            return CheckResult(error=failures[0])
        result.plugins.setdefault(PLUGIN_KINDS[group], []).append(name)
    return result


if __name__ == "__main__":
    outcome = check_plugin_file(Path(sys.argv[1]), sys.argv[2])
    Path(sys.argv[3]).write_text(outcome.model_dump_json(), "utf-8")
