"""One of the norms that a job compares."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from jsnorm.core.errors import create_choice_error
from jsnorm.core.registries.norms import find_norm, get_norm, list_norms
from jsnorm.schemas.validation import SINGLE_LINE_PATTERN, SpecModel, convert_validation_errors

DEFAULT_STRENGTH = 0.01
_Identifier = Annotated[str, StringConstraints(pattern=r"^\w{1,50}$")]
Label = Annotated[
    str,
    StringConstraints(
        strip_whitespace=True, min_length=1, max_length=100, pattern=SINGLE_LINE_PATTERN
    ),
]
_PLUGIN_OPTIONS: TypeAdapter[dict[str, Any]] = TypeAdapter(
    Annotated[dict[_Identifier, bool | int | float | _Identifier], Field(max_length=20)],
    config=ConfigDict(allow_inf_nan=False),
)


class NormSpec(SpecModel):
    """A kind of norm with that kind's own options. A name alone means the default options."""

    model_config = ConfigDict(extra="allow")

    kind: str = Field(pattern=r"^[\w./ -]{1,100}$")
    penalty: Literal["none", "ridge", "lasso"] = "none"
    strength: float = Field(DEFAULT_STRENGTH, ge=0, le=100, description="Of the penalty.")
    label: Label | None = Field(
        None,
        description="The method's name in results, in place of its kind and options.",
        exclude_if=lambda label: label is None,
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            _check_kind(value)
            return {"kind": value}
        return value

    @model_validator(mode="after")
    def _fill_options(self) -> Self:
        _check_kind(self.kind)
        try:
            self.__pydantic_extra__ = self._validate_options()
        except ValidationError as error:
            raise convert_validation_errors(error.errors()) from None
        return self

    def _validate_options(self) -> dict[str, Any]:
        if (definition := get_norm(self.kind)).is_plugin:
            return _PLUGIN_OPTIONS.validate_python(self.options)
        model = definition.options
        valid_keys = [*model.model_fields, *type(self).model_fields]
        for key in self.options:
            if key not in valid_keys:
                raise create_choice_error(
                    key[:100], f"{self.kind} has no such option", key, valid_keys
                )
        return model.model_validate(self.options).model_dump(exclude_none=True)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [{"type": "string", "examples": _list_kinds()}, handler(schema)]}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the layer's builder."""
        return dict(self.model_extra or {})


def _list_kinds() -> list[str]:
    return [definition.name for definition in list_norms()]


def _check_kind(kind: str) -> None:
    # Plugins are installed on the workers, so only a worker can tell whether one exists.
    if find_norm(kind) is None:
        raise create_choice_error("kind", f"unknown norm {kind[:100]!r}", kind, _list_kinds())
