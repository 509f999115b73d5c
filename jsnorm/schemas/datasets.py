"""Dataset manifests and descriptions. A manifest is written after the files that it names."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from jsnorm.core.registries.tasks import DEFAULT_TASK

Split = Literal["train", "test"]
ClassOrder = Literal["numeric", "text"]
UpAxis = Literal["x", "y", "z"]


class SplitFiles(BaseModel):
    size: int
    digest: str
    """The digest of the samples and targets, in their stored order."""
    labels: str
    """The artifact key of the targets."""
    images: str | None
    """The artifact key of the samples, or None if only corrupted samples were imported."""
    sizes: str | None = Field(default=None, exclude_if=lambda key: key is None)
    """The artifact key of each image's own height and width, if any image is padded."""


class Preparation(BaseModel):
    """The preprocessing steps of an import. A field is None if that step was not needed."""

    shuffle_seed: int | None = None
    keeps_test_order: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether only the training split was shuffled."""
    test_fraction: float | None = None
    resized: str | None = None
    bit_depth: int | None = None
    up_axis: UpAxis | None = Field(default=None, exclude_if=lambda axis: axis is None)
    """The axis that is up in the imported point clouds. They are stored with y up."""


class Manifest(BaseModel):
    name: str
    task: str = DEFAULT_TASK
    class_names: tuple[str, ...]
    height: int | None
    width: int | None
    """Both are None unless the samples are images."""
    sample_shape: tuple[int, ...] = Field(
        default_factory=lambda fields: (fields["height"], fields["width"], 3)
    )
    splits: dict[Split, SplitFiles]
    preparation: Preparation = Preparation()
    listing: str | None = None
    """A digest of the test images' file names, which ImageNet-C's directories must match."""


class PrecomputedCell(BaseModel):
    key: str
    digest: str
    offsets: str | None = None
    """The key of the byte offsets, if `key` has concatenated image files instead of an array."""


class PrecomputedCorruption(BaseModel):
    """One corruption of a test split that was imported, not generated."""

    corruption: str
    origin: Literal["published", "external"]
    verified: bool = False
    """Whether the file matched its published checksum."""
    labels: str | None = None
    """The artifact key of the labels that were imported with it."""
    cells: dict[int, PrecomputedCell]


class DatasetInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    task: str = DEFAULT_TASK
    classes: int
    """0 if the targets are not classes."""
    class_names: tuple[str, ...]
    train_size: int
    test_size: int
    height: int | None
    width: int | None
    """Both are None unless the samples are images."""
    sample_shape: tuple[int, ...] = Field(
        default_factory=lambda fields: (fields["height"], fields["width"], 3)
    )
    """`(height, width, 3)` for images."""
    installed: bool
    """Whether the clean samples are available without a download or an import."""
    published: tuple[str, ...]
    """The corruptions that are installed as precomputed files."""
    preparation: Preparation = Preparation()
