"""The records that a run produces and that storage persists."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from jsnorm.layers.records import LayerRecord
from jsnorm.schemas.datasets import UpAxis

CLEAN = "clean"
"""The corruption of the uncorrupted cell, whose severity is 0."""


class DataIdentity(BaseModel):
    """Identifies a cell's samples. Results are comparable only where this is equal."""

    model_config = ConfigDict(frozen=True)

    dataset: str
    source: str
    """A digest of the uncorrupted samples and their targets."""
    origin: Literal["clean", "published", "generated", "external"]
    constants: Literal["cifar", "imagenet"] | None = None
    generator_version: int | None = None
    seed: int | None = None


class CalibrationBins(BaseModel):
    """Equal-width bins of confidence: each one's sample count, mean confidence and accuracy."""

    counts: list[int]
    confidence: list[float]
    accuracy: list[float]


class StreamTrace(BaseModel):
    """How an adapter fared along one cell's stream."""

    scores: list[float | None]
    """The primary metric in equal consecutive segments of the stream."""
    reset_count: int = 0
    non_finite_count: int = 0


class CellResult(BaseModel):
    """One model's score on one cell."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    adapt: str = "none"
    corruption: str
    severity: int
    data: DataIdentity
    first_image: int = 0
    images: int | None
    metrics: dict[str, float]
    """By the name of each stored metric."""
    bins: CalibrationBins | None = None
    correct: bytes | None = None
    """Each sample's correctness, packed by `numpy.packbits`. None if the task has none."""
    trace: StreamTrace | None = None
    key: str | None = None
    """The cache key: a digest of all that determines this result."""


class EpochRecord(BaseModel):
    epoch: int
    loss: float
    accuracy: float | None = None
    """None for a task without a training accuracy."""
    lr: float


class RunRecord(BaseModel):
    """A run's training history, layer statistics and environment."""

    curves: list[EpochRecord] = []
    layers: list[LayerRecord] = []
    swapped: list[str] = []
    kept: dict[str, str] = {}
    """The model's own norm layers that could not be swapped, with the reasons."""
    adapted_layers: dict[str, list[str]] = {}
    """For each adaptation, the layers that it changes."""
    warnings: list[str] = []
    """Evidence that the scores misrepresent the model. Comparisons show it."""
    adaptation_warnings: dict[str, list[str]] = {}
    """By adaptation, the warnings that concern only that method."""
    seconds: dict[str, float] = {}
    seconds_per_sample: dict[str, float] = {}
    """By adaptation, the time to score one sample, when it was last measured."""
    device: str = ""
    versions: dict[str, str] = {}
    provenance: dict[str, str] = {}
    """The numerics version, and digests of the code and data that the plan only names."""
    details: dict[str, Any] = {}
    """Further facts, such as the precision and the number of threads."""


class Checkpoint(BaseModel):
    """A user's weights, with the settings that rebuild their model."""

    name: str
    model: str
    norm: str | None = None
    """The kind swapped into the model before the weights load, if any."""
    norm_options: dict[str, bool | int | float | str] = {}
    input_size: int | None = None
    """The height and width that images are resized to first, if any."""
    classes: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    batch_statistics: bool
    digest: str
    """The SHA-256 of the safetensors file."""
    weights_key: str | None = None
    """The entry of the original file that had the weights. It does not affect identity."""
    model_options: dict[str, bool | float] = {}
    """The fields of `ModelOptions` that differ from their defaults, such as `transform_input`."""
    drop_unused_keys: bool = False
    """Whether the worker ignores tensors that the model lacks."""
    up_axis: UpAxis | None = Field(default=None, exclude_if=lambda axis: axis is None)
    """The axis that is up in a point-cloud model's input. None for any other model."""
    class_names: tuple[str, ...] | None = Field(default=None, exclude_if=lambda names: not names)
    """The name of each output, if a dataset's classes are matched by name."""
    published: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The name of a library's weights. `digest` is then empty, and a worker takes the classes,
    input size, mean, std and `batch_statistics` from the library instead of from these fields."""

    @property
    def artifact(self) -> str:
        return f"checkpoints/{self.digest}.safetensors"


class StoredTraining(BaseModel):
    """Weights that an earlier run trained."""

    run_id: int
    weights: str
    """The artifact's key."""
    training_key: str
    record: RunRecord


class RunOutcome(BaseModel):
    """The results of a finished run, which are stored in one transaction."""

    cells: list[CellResult]
    """Empty for a tuning run that diverged."""
    record: RunRecord
    training_key: str
    """The key under which the cells are cached."""
    weights: str | None
    """The artifact's key, under this attempt's prefix. None for a checkpoint."""
    reused_from: int | None = None
