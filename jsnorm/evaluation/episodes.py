"""The units of evaluation: cells, and the episodes that group them."""

from collections.abc import Sequence
from typing import NamedTuple

from jsnorm.core.registries.adapters import NO_ADAPTATION, get_adapter
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import CLEAN
from jsnorm.spec.adaptation import keeps_state
from jsnorm.spec.evaluate import EvaluateSpec


class EpisodeCell(NamedTuple):
    corruption: str
    severity: int
    adapt: str

    def __str__(self) -> str:
        name = CLEAN if self.corruption == CLEAN else f"{self.corruption} {self.severity}"
        return name if self.adapt == NO_ADAPTATION else f"{name} with {self.adapt}"


type Episode = tuple[EpisodeCell, ...]
"""The cells that one adapter processes between two resets.

It is the unit of caching: each cell depends on the state that the preceding ones left, so an
episode is either reused or computed entirely.
"""


def list_episodes(
    spec: EvaluateSpec,
    dataset: DatasetInfo,
    adaptations: Sequence[str],
    has_user_model: bool = False,
) -> list[Episode]:
    """The clean cell is always its own episode. Precomputed corruptions may come without it."""
    continual = [
        adapt
        for adapt in adaptations
        if spec.stream.reset == "never" and keeps_state(adapt, has_user_model)
    ]
    clean, *corrupted = spec.cells
    episodes: list[Episode] = [
        (EpisodeCell(*cell, adapt),)
        for cell in [clean] * dataset.installed + corrupted
        for adapt in adaptations
        if cell == clean or adapt not in continual
    ]
    return episodes + [
        tuple(EpisodeCell(*cell, adapt) for cell in corrupted) for adapt in continual if corrupted
    ]


def get_relative_cost(adapt: str) -> float:
    """Return the approximate time for a sample, in unadapted forward passes."""
    return 1 if adapt == NO_ADAPTATION else get_adapter(adapt).relative_cost
