"""The base model and field types of all validated input, and its error messages."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from jsnorm.core.errors import (
    InvalidInputError,
    Problem,
    create_unknown_name_error,
    find_nearest_choice,
)

MAX_ID = 2**31 - 1
MAX_PROBLEMS = 20
SINGLE_LINE_PATTERN = r"^[^\x00-\x1f]*$"


class SpecModel(BaseModel):
    """Rejects unknown keys, and reads null as the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if cls.model_config["extra"] == "forbid":
            unknown_keys = [str(key) for key in values if key not in cls.model_fields][
                :MAX_PROBLEMS
            ]
            problems = [
                create_unknown_name_error("key", key, cls.model_fields).problems[0]
                | {"field": key[:100]}
                for key in unknown_keys
            ]
            if problems:
                raise InvalidInputError(problems[0]["message"], problems)
        return {key: value for key, value in values.items() if value is not None}

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_true_as_number(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """`warmup: off` means 0, but `warmup: on` does not mean 1."""
        result = handler(value)
        if value is True and type(result) in (int, float):
            raise ValueError("expected a number, not true, yes or on")
        return result


def create_field_error(
    field: str, message: str, nearest: str | float | None = None
) -> InvalidInputError:
    """Build the error that a model's validator raises about one of its fields."""
    problem = Problem(field=field, message=message)
    if nearest is not None:
        problem["nearest"] = nearest
        problem["message"] += f"; the nearest valid value is {nearest!r}"
    return InvalidInputError(problem["message"], [problem])


def ensure_list(value: Any) -> Any:
    """Wrap a single value in a list."""
    return [value] if isinstance(value, str | int | dict) else value


def deduplicate[T](values: list[T]) -> list[T]:
    return list(dict.fromkeys(values))


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _validate_range(bounds: tuple[int, int]) -> tuple[int, int]:
    if bounds[0] >= bounds[1]:
        raise ValueError(
            f"the range {list(bounds)} is empty; in [start, stop), stop must exceed start"
        )
    return bounds


@dataclass(frozen=True)
class RegisteredName:
    """Annotates a string whose valid values come from a registry, which is queried on use."""

    kind: str
    list_names: Callable[[], Iterable[str]]

    def _validate_name(self, name: str) -> str:
        if name not in (names := list(self.list_names())):
            raise create_unknown_name_error(self.kind, name, names)
        return name

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._validate_name, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return handler(schema) | {"enum": list(self.list_names())}


NotBoolean = BeforeValidator(_reject_boolean)
EnsureList = BeforeValidator(ensure_list)
Text = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=200, pattern=SINGLE_LINE_PATTERN)
]
Tag = Annotated[Text, StringConstraints(min_length=1, max_length=50)]
Seed = Annotated[int, Field(ge=0, le=MAX_ID), NotBoolean]
Severities = Annotated[
    list[Annotated[int, Field(ge=1, le=5), NotBoolean]],
    Field(min_length=1, max_length=100),
    EnsureList,
    AfterValidator(lambda severities: sorted(set(severities))),
]
ImageIndex = Annotated[int, Field(ge=0, le=MAX_ID), NotBoolean]
ImageRange = Annotated[tuple[ImageIndex, ImageIndex], AfterValidator(_validate_range)]


def validate_model[Model: BaseModel](model: type[Model], values: Any) -> Model:
    """Validate, or raise `InvalidInputError` with a problem for each invalid field."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise convert_validation_errors(error.errors()) from None


def convert_validation_errors(errors: Sequence[Mapping[str, Any]]) -> InvalidInputError:
    """Build one error from what `ValidationError.errors()` returns."""
    return combine_problems([*_convert_error(error) for error in errors[:MAX_PROBLEMS]])


def combine_problems(problems: Sequence[Problem]) -> InvalidInputError:
    """Build an error whose message has one line for each problem."""
    lines = [f"{p['field']}: {p['message']}" if p["field"] else p["message"] for p in problems]
    return InvalidInputError("\n".join(lines), problems)


def _convert_error(error: Mapping[str, Any]) -> Iterable[Problem]:
    path = [str(step) for step in error["loc"]]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidInputError) and cause.problems:
        # A model's validator names a field inside the model; a field's own is in `loc`.
        is_model_error = isinstance(error["input"], dict)
        for problem in cause.problems:
            field_path = [*path, problem["field"]] if is_model_error else path
            yield problem | {"field": ".".join(field_path)}
        return
    problem = Problem(field=".".join(path), message=str(cause or error["msg"]))
    if error.get("ctx", {}).get("pattern") == SINGLE_LINE_PATTERN:
        problem["message"] = "a line break, tab or other control character is not allowed here"
    if (value := _find_nearest_value(error)) is not None:
        problem["nearest"] = value
        problem["message"] += f"; the nearest valid value is {value!r}"
    yield problem


def _find_nearest_value(error: Mapping[str, Any]) -> str | float | None:
    context = error.get("ctx", {})
    if error["type"] == "literal_error":
        return find_nearest_choice(
            str(error["input"]), re.findall(r"'([^']*)'", context["expected"])
        )
    bound: float | None = context.get("ge", context.get("le"))
    return bound
