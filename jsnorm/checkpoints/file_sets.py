"""Name and convert several checkpoint files, so that a mistake in one uploads none."""

import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsnorm.checkpoints.conversion import convert_checkpoint
from jsnorm.core.errors import ConflictError, InvalidInputError, NotFoundError
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.checkpoint import CheckpointSpec


def convert_checkpoints(
    files: Sequence[Path],
    name_prefix: str | None,
    options: Mapping[str, Any],
    stored: Sequence[Checkpoint],
) -> Iterator[tuple[CheckpointSpec, bytes]]:
    """Yield each file's spec and bytes, after all were checked. One file is in memory at a time."""
    stored_digests = {checkpoint.name: checkpoint.digest for checkpoint in stored}
    converted: dict[str, tuple[Path, CheckpointSpec]] = {}
    with TemporaryDirectory() as directory:
        for name, file in _name_files(files, name_prefix).items():
            try:
                spec, content = convert_checkpoint(file, {**options, "name": name})
            except InvalidInputError as error:
                raise InvalidInputError(f"{file}: {error}", error.problems) from error
            digest = sha256(content).hexdigest()
            if digest in converted:
                raise InvalidInputError(f"{file} has the same weights as {converted[digest][0]}")
            if not spec.replace and stored_digests.get(name, digest) != digest:
                raise ConflictError(
                    f"{file}: another checkpoint is named {name!r}; choose a new name, or pass "
                    "--replace"
                )
            Path(directory, digest).write_bytes(content)
            converted[digest] = file, spec
        for digest, (_, spec) in converted.items():
            yield spec, Path(directory, digest).read_bytes()


def _name_files(files: Sequence[Path], name_prefix: str | None) -> dict[str, Path]:
    if not files:
        raise InvalidInputError("files: specify at least one file")
    files_by_name: dict[str, Path] = {}
    for index, file in enumerate(files):
        if not file.exists():
            raise NotFoundError(f"{file} does not exist")
        stem = re.sub(r"[^\w.-]+", "-", file.stem)[:100].strip(".-")
        name = stem if name_prefix is None else f"{name_prefix}{index}"
        if name in files_by_name:
            raise InvalidInputError(
                f"{files_by_name[name]} and {file} would both be named {name!r}; specify a NAME "
                "before the files, to get NAME0, NAME1 and so on"
            )
        files_by_name[name] = file
    return files_by_name
