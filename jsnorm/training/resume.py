"""Save the training state periodically, so that the next attempt of a killed run resumes."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from jsnorm.checkpoints.weights import serialize_state_dict
from jsnorm.core.artifacts import Artifacts
from jsnorm.schemas.records import EpochRecord

FILE_NAME = "resume.safetensors"
METADATA_KEY = "jsnorm.note"
INTERVAL_SECONDS = 5.0
MAX_TIME_FRACTION = 0.01
"""The interval grows so that saving takes at most this fraction of the training time."""


class ResumeMetadata(BaseModel):
    training_key: str
    curves: list[EpochRecord]
    seconds: float


class ResumeStore:
    def __init__(
        self,
        artifacts: Artifacts,
        key_prefix: str,
        earlier_key_prefixes: Sequence[str],
        training_key: str,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._clock = clock
        self._artifacts, self._training_key = artifacts, training_key
        self._key = f"{key_prefix}/{FILE_NAME}"
        self._earlier_keys = [f"{prefix}/{FILE_NAME}" for prefix in earlier_key_prefixes]
        self._start_time = self._save_time = self._clock()
        self._interval_seconds = INTERVAL_SECONDS
        self.resumed_after_epoch: int | None = None

    @property
    def elapsed_seconds(self) -> float:
        """The training time of this attempt and of those that it resumes."""
        return self._clock() - self._start_time

    def restore_state(self, state: Mapping[str, Tensor]) -> list[EpochRecord]:
        """Fill `state` from the newest resume point with this training key; return its curves."""
        for key in filter(self._artifacts.exists, self._earlier_keys):
            try:
                saved = safetensors.torch.load(self._artifacts.read(key))
            except OSError, safetensors.SafetensorError:
                continue
            metadata = ResumeMetadata.model_validate_json(saved.pop(METADATA_KEY).numpy().tobytes())
            if metadata.training_key == self._training_key:
                with torch.no_grad():
                    for name, tensor in state.items():
                        tensor.copy_(saved[name])
                self._start_time -= metadata.seconds
                self.resumed_after_epoch = len(metadata.curves)
                return metadata.curves
        return []

    def save_if_due(
        self, get_state: Callable[[], dict[str, Tensor]], curves: list[EpochRecord], is_last: bool
    ) -> None:
        now = self._clock()
        # A long training saves its last epoch too, since it may be killed during evaluation.
        if now - (self._start_time if is_last else self._save_time) < self._interval_seconds:
            return
        metadata = ResumeMetadata(
            training_key=self._training_key, curves=curves, seconds=self.elapsed_seconds
        )
        encoded = torch.frombuffer(
            bytearray(metadata.model_dump_json().encode()), dtype=torch.uint8
        )
        content = serialize_state_dict(get_state() | {METADATA_KEY: encoded})
        self._artifacts.write(self._key, content)
        self._save_time = self._clock()
        self._interval_seconds = max(INTERVAL_SECONDS, (self._save_time - now) / MAX_TIME_FRACTION)

    def delete_state(self) -> None:
        self._artifacts.remove(self._key)
