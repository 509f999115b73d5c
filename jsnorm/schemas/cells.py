"""Cells: the data that a score was measured on."""

from collections.abc import Iterable
from typing import NamedTuple

from jsnorm.core.registries.corruptions import get_corruption_groups, list_corruptions
from jsnorm.schemas.records import CLEAN, CellResult, DataIdentity

UNNAMED_DATASET = "unspecified"


class Cell(NamedTuple):
    """Two scores are comparable only if their cells are equal."""

    corruption: str
    severity: int
    first_image: int
    images: int | None
    dataset: str
    source: str
    origin: str
    constants: str | None
    generator_version: int | None
    data_seed: int | None

    @classmethod
    def from_result(cls, result: CellResult) -> Cell:
        data = result.data
        return cls(
            result.corruption,
            result.severity,
            result.first_image,
            result.images,
            data.dataset,
            data.source,
            data.origin,
            data.constants,
            data.generator_version,
            data.seed,
        )

    @property
    def is_clean(self) -> bool:
        return self.corruption == CLEAN

    @property
    def data(self) -> DataIdentity:
        return DataIdentity.model_validate(self._asdict() | {"seed": self.data_seed})

    def to_comparable(self, source: str) -> Cell:
        """Drop the fields that do not identify the samples.

        An import on a dataset's published files may lack their digest, and gets `source`.
        """
        if self.origin not in ("clean", "published"):
            return self
        return Cell(*self[:5], self.source or source, self.origin, None, None, None)


Layout = tuple[Cell, ...]
CellKey = tuple[str, int]
"""A corruption and a severity."""


def expand_corruptions(names: Iterable[str], modality: str | None = None) -> set[str]:
    """Return `names` and the corruptions of each group among them."""
    groups = get_corruption_groups(modality)
    return {corruption for name in names for corruption in (name, *groups.get(name, ()))}


def format_cell_name(corruption: str, severity: int) -> str:
    return corruption if corruption == CLEAN else f"{corruption} {severity}"


def sort_cell_keys(keys: Iterable[CellKey]) -> list[CellKey]:
    """Sort in order of registration, with clean first and unregistered corruptions last."""
    names = [CLEAN, *(definition.name for definition in list_corruptions())]
    ranks = {name: rank for rank, name in enumerate(names)}
    return sorted(keys, key=lambda key: (ranks.get(key[0], len(ranks)), key))


def describe_difference(first: Cell, second: Cell) -> tuple[str, str]:
    """Describe the first attribute in which the cells differ, for each of them."""
    return next(
        (a, b)
        for a, b in zip(_describe_attributes(first), _describe_attributes(second), strict=True)
        if a != b
    )


def _describe_attributes(cell: Cell) -> list[str]:
    last = cell.first_image + (cell.images or 0) - 1
    return [
        f"dataset {cell.dataset}",
        "data of unstated origin" if cell.origin == "external" else f"{cell.origin} data",
        f"images {cell.first_image} to {last}"
        if cell.images
        else f"an unstated number of images from {cell.first_image}",
        f"the {cell.constants or 'unstated'} constants",
        f"generator version {cell.generator_version}",
        f"data seed {cell.data_seed}",
        f"images with the digest {cell.source or 'unstated'}",
    ]
