"""A method's stream, and its scores along it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Order = Literal["auto", "shuffled", "dataset", "by_class", "dirichlet"]
Reset = Literal["cell", "never"]


class Stream(BaseModel):
    """How an adapter received the samples."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    order: Order
    concentration: float | None = Field(None, exclude_if=lambda value: value is None)
    chunks: int | None = Field(None, exclude_if=lambda value: value is None)
    reset: Reset
    batch_size: int


class StreamCurve(BaseModel):
    method: str
    stream: Stream | None = Field(description="Null without adaptation.")
    seeds: int
    scores: list[list[float | None]] = Field(
        description="For each cell, the mean over seeds in equal consecutive segments."
    )


class StreamCurves(BaseModel):
    """The task's primary metric along the stream."""

    cells: list[str] = Field(description="In the order of the stream.")
    methods: list[StreamCurve]
