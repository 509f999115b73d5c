"""Adaptations and their stream.

An adaptation is an adapter with its options. In memory and in results it is a canonical label,
such as `tent(optimizer=sgd, lr=0.00025)`, which omits the options that have their default value.
"""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from jsnorm.core.errors import create_choice_error
from jsnorm.core.plugin_names import is_plugin
from jsnorm.core.registries.adapters import (
    NO_ADAPTATION,
    PLUGIN_NAME_PATTERN,
    find_adapter,
    get_adapter,
    get_adapter_name,
    list_adaptations,
)
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import TaskDefinition
from jsnorm.schemas.streams import Order, Reset
from jsnorm.schemas.validation import (
    EnsureList,
    SpecModel,
    convert_validation_errors,
    create_field_error,
    deduplicate,
    validate_model,
)

MAX_ADAPTATIONS = 100
MAX_LABEL_LENGTH = 200
_LABEL = re.compile(r"([^()]+)\((\w+=[^(),=]+(?:, ?\w+=[^(),=]+)*)\)")
_Identifier = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_]\w{0,49}$")]
_PLUGIN_OPTIONS: TypeAdapter[dict[str, Any]] = TypeAdapter(
    Annotated[dict[_Identifier, bool | int | float | _Identifier], Field(max_length=20)],
    config=ConfigDict(allow_inf_nan=False),
)

SEEDED_ORDERS = ("shuffled", "dirichlet")
CLASS_ORDERS = ("by_class", "dirichlet")


class StreamSpec(SpecModel):
    """The sequence in which an adapter receives the samples. A name alone is the order."""

    order: Order = Field(
        "auto",
        description="`auto` is one mixed order for all seeds; `dataset` is that of your files.",
    )
    reset: Reset = Field(
        "cell", description="With `never`, the state carries over between corrupted cells."
    )
    concentration: float = Field(
        0.1, ge=1e-6, le=1e6, description="For `dirichlet`: lower gives longer runs of one class."
    )
    chunks: int | None = Field(
        None, ge=1, le=10_000, description="For `dirichlet`; by default the number of classes."
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_order(cls, value: Any) -> Any:
        return {"order": value} if isinstance(value, str) else value

    def get_order_settings(self) -> dict[str, Any]:
        """Return the values that determine the order, with the seed."""
        keys = {"order", "concentration", "chunks"} if self.order == "dirichlet" else {"order"}
        return self.model_dump(include=keys, exclude_none=True)

    def check_order(self, field: str, task: TaskDefinition) -> None:
        if self.order in CLASS_ORDERS and not has_class_labels(task):
            message = f"{self.order} needs one class for each sample, which {task.title} lacks"
            choices = [order for order in get_args(Order) if order not in CLASS_ORDERS]
            raise create_choice_error(field, message, self.order, choices)

    def check_unused_keys(self, field: str) -> None:
        if self.order != "dirichlet" and self != StreamSpec(order=self.order, reset=self.reset):
            message = f"concentration and chunks apply to the order dirichlet, not {self.order}"
            raise create_field_error(field, message)


def has_class_labels(task: TaskDefinition) -> bool:
    return get_metric(task.primary_metric).is_mean_correctness


def parse_options(adaptation: str) -> dict[str, Any]:
    """Return the options that a label states."""
    match = _LABEL.fullmatch(adaptation)
    options = dict(item.strip().split("=") for item in match[2].split(",")) if match else {}
    for key, text in options.items():
        with suppress(ValueError):  # An identifier has no quotes.
            options[key] = json.loads(text)
    return options


def resolve_options(adaptation: str) -> dict[str, Any]:
    """Return the options of a label, with the defaults."""
    adapter, options = find_adapter(adaptation), parse_options(adaptation)
    return adapter.options(**options).model_dump() if adapter and adapter.options else options


def create_adaptation(name: str, options: dict[str, Any]) -> str:
    """Validate `options`, and return the canonical label."""
    model = None if name == NO_ADAPTATION else get_adapter(name).options
    if is_plugin(name):
        try:
            options = dict(sorted(_PLUGIN_OPTIONS.validate_python(options).items()))
        except ValidationError as error:
            raise convert_validation_errors(error.errors()[:1]) from None
    else:
        valid_keys = list(model.model_fields) if model else []
        for key in map(str, options):
            if key not in valid_keys:
                raise create_choice_error(key[:100], f"{name} has no such option", key, valid_keys)
        options = validate_model(model, options).model_dump(exclude_defaults=True) if model else {}
    items = [f"{key}={_format_option(value, is_plugin(name))}" for key, value in options.items()]
    label = f"{name}({', '.join(items)})" if items else name
    if len(label) > MAX_LABEL_LENGTH:
        raise ValueError(f"the name and options exceed {MAX_LABEL_LENGTH} characters")
    return label


def _format_option(value: Any, preserves_type: bool) -> str:
    if isinstance(value, str):
        return value
    text = json.dumps(value).replace("e+", "e")  # In a method's label, + precedes the adaptation.
    return text if preserves_type else text.removesuffix(".0")


def _validate_adaptation(value: Any) -> str:
    if isinstance(value, str):
        if not _LABEL.fullmatch(value[: 2 * MAX_LABEL_LENGTH]) and "(" in value:
            raise ValueError("expected a name, or a mapping such as {kind: tent, steps: 2}")
        return create_adaptation(get_adapter_name(value), parse_options(value))
    if not isinstance(value, dict):
        raise ValueError("expected a name, or a mapping such as {kind: tent, steps: 2}")
    options = {key: item for key, item in value.items() if item is not None}
    kind = options.pop("kind", None)
    if kind not in list_adaptations() and not re.fullmatch(PLUGIN_NAME_PATTERN, str(kind)):
        message = f"unknown adaptation {str(kind)[:100]!r}" if kind else "name the adapter"
        raise create_choice_error("kind", message, str(kind or ""), list_adaptations())
    return create_adaptation(kind, options)


def _serialize_adaptation(adaptation: str) -> Any:
    options = parse_options(adaptation)
    return {"kind": get_adapter_name(adaptation), **options} if options else adaptation


class _AdaptationSchema:
    """Queries the registry when the schema is generated."""

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        names = [
            {"type": "string", "enum": list_adaptations()},
            {"type": "string", "pattern": f"^{PLUGIN_NAME_PATTERN}$"},
        ]
        mapping = {"type": "object", "properties": {"kind": {"anyOf": names}}, "required": ["kind"]}
        return {"anyOf": [*names, mapping]}


Adaptations = Annotated[
    list[
        Annotated[
            str,
            BeforeValidator(_validate_adaptation),
            PlainSerializer(_serialize_adaptation),
            _AdaptationSchema(),
        ]
    ],
    Field(min_length=1, max_length=MAX_ADAPTATIONS),
    EnsureList,
    AfterValidator(deduplicate),
]


def uses_tent_lr(adaptation: str) -> bool:
    adapter = find_adapter(adaptation)
    return bool(adapter and "tent_lr" in adapter.setting_keys) and (
        "lr" not in parse_options(adaptation)
    )


def uses_stream(adaptation: str, has_user_model: bool) -> bool:
    """A user's model may depend on its batch, or update itself, even without an adapter."""
    return adaptation != NO_ADAPTATION or has_user_model


def keeps_state(adaptation: str, has_user_model: bool) -> bool:
    """Return whether `StreamSpec.reset` can affect the results."""
    adapter = find_adapter(adaptation)
    return has_user_model or (adapter.is_stateful if adapter else adaptation != NO_ADAPTATION)
