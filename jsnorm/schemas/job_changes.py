"""The changes that a stored job accepts."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from jsnorm.schemas.validation import MAX_ID, NotBoolean, SpecModel, Tag, Text

MAX_TAGS = 20
Tags = Annotated[list[Tag], Field(max_length=MAX_TAGS)]


class JobChanges(SpecModel):
    """An omitted field stays unchanged."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"name": "Second try", "add_tags": ["paper", "table-2"]}]}
    )

    name: Text | None = None
    tags: Tags | None = Field(default=None, description="Replaces all tags.")
    add_tags: Tags = []
    remove_tags: Tags = []
    dataset: Text | None = Field(default=None, description="For an import of unknown origin.")
    images: Annotated[int, Field(ge=1, le=MAX_ID), NotBoolean] | None = Field(
        default=None, description="The test image count of an import that has none."
    )
    origin: Literal["published"] | None = Field(
        default=None, description="Asserts that an import used the published corruptions."
    )

    @property
    def describes_data(self) -> bool:
        return bool(self.dataset or self.images or self.origin)
