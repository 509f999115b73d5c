"""Add, list and remove users' checkpoints."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jsnorm.client.base import BaseClient
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.checkpoint import CheckpointSpec

# Only these load PyTorch.
lazy from jsnorm.checkpoints.conversion import convert_checkpoint
lazy from jsnorm.checkpoints.file_sets import convert_checkpoints


class CheckpointRequests(BaseClient):
    def add_checkpoint(
        self,
        name: str,
        file: str | Path,
        model: str | None = None,
        mean: str | float | Iterable[float] | None = None,
        std: str | float | Iterable[float] | None = None,
        *,
        norm: str | Mapping[str, Any] | None = None,
        classes: int | None = None,
        input_size: int | None = None,
        replace: bool = False,
        weights_key: str | None = None,
        drop_unused_keys: bool = False,
        transform_input: bool | None = None,
        up_axis: str | None = None,
        class_names: str | Iterable[str] | None = None,
    ) -> Checkpoint:
        """Validate a checkpoint against its model locally, and upload it as safetensors.

        `model` is required, with `mean` and `std` for images or `up_axis` for point clouds, except
        for the weights of a jsnorm run.

        Args:
            name: The name that specs use under `checkpoints`.
            file: A safetensors or PyTorch file.
            model: The model's name, such as `resnet20` or `timm/NAME`.
            mean: The input's mean for pixels in [0, 1], or `none`.
            std: The input's standard deviation, likewise.
            norm: The norm that replaced the model's own, if any.
            classes: The number of classes. By default inferred from the weights.
            input_size: The size to which images are resized.
            replace: Whether to overwrite a checkpoint of this name.
            weights_key: The file's entry to load. By default the EMA weights, if any.
            drop_unused_keys: Whether to ignore tensors that the model lacks.
            transform_input: torchvision's option of googlenet and inception_v3. By default
                inferred from the file's layout.
            up_axis: For point clouds, the axis that is up in the model's input: `x`, `y` or `z`.
            class_names: For point clouds, the name of each output, or `modelnet40`, `modelnet10`
                or `scanobjectnn`. A dataset's classes are then matched by name.

        Returns:
            The stored checkpoint.

        Raises:
            InvalidInputError: The file is unreadable, or does not match the model.
        """
        options = {
            "name": name,
            "model": model,
            "mean": mean,
            "std": std,
            "norm": norm,
            "classes": classes,
            "input_size": input_size,
            "replace": replace,
            "weights_key": weights_key,
            "drop_unused_keys": drop_unused_keys,
            "transform_input": transform_input,
            "up_axis": up_axis,
            "class_names": class_names,
        }
        return self._upload_checkpoint(*convert_checkpoint(Path(file).expanduser(), options))

    def add_checkpoints(
        self, files: Iterable[str | Path], name: str | None = None, **options: Any
    ) -> list[Checkpoint]:
        """Validate several files, and upload them only if all are valid.

        Args:
            files: Safetensors or PyTorch files, such as one for each seed.
            name: Names the checkpoints `NAME0`, `NAME1` and so on. By default, each gets the name
                of its file without the suffix.
            **options: The arguments of `add_checkpoint` from `model` on, for all files.

        Returns:
            The stored checkpoints, in the order of `files`.

        Raises:
            InvalidInputError: A file is unreadable, does not match the model, or repeats another.
            ConflictError: A name is in use for other weights, and `replace` is false.
        """
        files = [files] if isinstance(files, str | Path) else files
        paths = [Path(file).expanduser() for file in files]
        converted = convert_checkpoints(paths, name, options, self.checkpoints())
        return [self._upload_checkpoint(spec, content) for spec, content in converted]

    def _upload_checkpoint(self, spec: CheckpointSpec, content: bytes) -> Checkpoint:
        params = spec.model_dump(exclude_defaults=True)
        response = self.request("POST", "/checkpoints", params=params, content=content)
        return Checkpoint.model_validate(response.json())

    def checkpoints(self) -> list[Checkpoint]:
        """Return the stored checkpoints."""
        rows = self.request("GET", "/checkpoints").json()
        return [Checkpoint.model_validate(row) for row in rows]

    def remove_checkpoint(self, name: str) -> None:
        """Remove the checkpoint `name`. The results of its jobs remain.

        Raises:
            NotFoundError: There is no such checkpoint.
        """
        self.request("DELETE", f"/checkpoints/{quote(name, safe='')}")
