"""The decorators that give a class or function the name `plugin/NAME`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from jsnorm.core.errors import InvalidInputError

PLUGIN_PREFIX = "plugin/"
PLUGIN_KINDS = {"jsnorm.models": "model", "jsnorm.norms": "norm", "jsnorm.adapters": "adapter"}
"""By entry point group."""

_NAME_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class Registration(NamedTuple):
    builder: Callable[..., Any]
    line_number: int
    """Of the decorator."""


type Registrations = dict[tuple[str, str], Registration]
"""By entry point group and `plugin/NAME`."""

_process_registrations: Registrations = {}
_collected_registrations = ContextVar[Registrations | None]("registrations", default=None)


def register_norm[B: Callable[..., Any]](name: str) -> Callable[[B], B]:
    """Return a decorator that names a norm layer `plugin/NAME`.

    The name works in this process at once, and in jobs after `jsnorm plugins add FILE`.

    Args:
        name: Up to 64 letters, digits, underscores, dots and hyphens.

    Returns:
        A decorator for a class or function. That is called with the number of channels and the
        spec's options, and returns an `nn.Module` for input of shape (N, C, ...).

    Raises:
        InvalidInputError: If `name` is invalid.
    """
    return _create_decorator("jsnorm.norms", name)


def register_model[B: Callable[..., Any]](name: str) -> Callable[[B], B]:
    """Return a decorator that names a model `plugin/NAME`, for `jsnorm plugins add FILE`.

    Args:
        name: Up to 64 letters, digits, underscores, dots and hyphens.

    Returns:
        A decorator for a class or function. That is called with the number of classes, and with
        `dropout`, `stochastic_depth`, `pretrained` and `image_size` if it has those arguments. It
        returns an `nn.Module` that takes images in [0, 1], or point clouds.

    Raises:
        InvalidInputError: If `name` is invalid.
    """
    return _create_decorator("jsnorm.models", name)


def register_adapter[B: Callable[..., Any]](name: str) -> Callable[[B], B]:
    """Return a decorator that names a test-time adapter `plugin/NAME`.

    The name works in this process at once, and in jobs after `jsnorm plugins add FILE`.

    Args:
        name: Up to 64 letters, digits, underscores, dots and hyphens.

    Returns:
        A decorator for a class or function. That is called with a copy of the model and the
        spec's options, and returns a callable or an object with `predict_and_update(inputs)`.

    Raises:
        InvalidInputError: If `name` is invalid.
    """
    return _create_decorator("jsnorm.adapters", name)


def _create_decorator[B: Callable[..., Any]](group: str, name: str) -> Callable[[B], B]:
    """Return the decorator for `group`. A notebook may repeat a name, but a file may not."""
    kind = PLUGIN_KINDS[group]
    if not isinstance(name, str):
        raise InvalidInputError(f'register_{kind} takes a name: @jsnorm.register_{kind}("NAME")')
    if not _NAME_PATTERN.fullmatch(name.removeprefix(PLUGIN_PREFIX)):
        raise InvalidInputError(
            f"the {kind} name {name[:100]!r} must be 1 to 64 ASCII letters, digits, underscores, "
            "dots or hyphens, and begin with a letter, digit or underscore"
        )
    key = group, PLUGIN_PREFIX + name.removeprefix(PLUGIN_PREFIX)

    def register_builder(builder: B) -> B:
        collected = _collected_registrations.get()
        if collected and key in collected:
            raise InvalidInputError(
                f"the {kind} {key[1]} is already registered on line {collected[key].line_number}"
            )
        registrations = _process_registrations if collected is None else collected
        registrations[key] = Registration(builder, sys._getframe(1).f_lineno)
        return builder

    return register_builder


def get_registrations() -> Registrations:
    """Return the registrations of this process, or those of the enclosing collection."""
    return _collected_registrations.get() or _process_registrations


@contextmanager
def collect_registrations() -> Iterator[Registrations]:
    """Confine registrations to the block, so that a name does not outlive its plugin's removal."""
    registrations: Registrations = {}
    with _collected_registrations.set(registrations):
        yield registrations
