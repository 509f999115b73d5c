"""Add, look up and delete users' checkpoints. They are safetensors, so nothing is unpickled."""

from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open
from sqlalchemy import Connection

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import ConflictError, InvalidInputError, NotFoundError, create_choice_error
from jsnorm.core.input_statistics import parse_input_statistics
from jsnorm.core.registries.models import get_model
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.checkpoint import CheckpointSpec
from jsnorm.storage import checkpoints
from jsnorm.storage.database import Database
from jsnorm.storage.disk_space import write_with_reserve


def add_checkpoint(
    database: Database, artifacts: Artifacts, spec: CheckpointSpec, path: Path, digest: str
) -> Checkpoint:
    """Store the safetensors file at `path`, whose SHA-256 is `digest`."""
    spec = _complete_from_run(spec, database)
    norm, tensor_names = spec.norm_spec, _read_tensor_names(path)
    mean, std = parse_input_statistics(spec.mean, spec.std)
    checkpoint = Checkpoint(
        **spec.model_dump(include={"name", "model", "classes", "input_size", "up_axis"}),
        class_names=spec.list_class_names(),
        weights_key=spec.weights_key,
        model_options=spec.model_options,
        drop_unused_keys=spec.drop_unused_keys,
        norm=norm.kind if norm else None,
        norm_options=norm.options if norm else {},
        mean=mean,
        std=std,
        # Only a worker can inspect a plugin's layers.
        batch_statistics=bool(spec.plugin_names)
        or any(name.endswith("running_mean") for name in tensor_names),
        digest=digest,
    )
    # Checked before the slow copy, and again under the lock.
    with database.read() as connection:
        _check_name_available(connection, checkpoint, spec.replace)
    _write_if_missing(artifacts, checkpoint.artifact, path)
    with database.write() as connection:
        checkpoints.lock_files(connection)
        _check_name_available(connection, checkpoint, spec.replace)
        # A concurrent deletion may have removed an unreferenced file with this digest.
        _write_if_missing(artifacts, checkpoint.artifact, path)
        replaced = checkpoints.save_checkpoint(connection, checkpoint)
    if replaced:
        remove_unused_files(database, artifacts, [replaced.digest])
    return checkpoint


def get_checkpoint(connection: Connection, name: str) -> Checkpoint:
    stored = checkpoints.list_checkpoints(connection)
    if name not in stored:
        error = create_choice_error("name", f"no checkpoint is named {name!r}", name, stored)
        raise NotFoundError(str(error), error.problems)
    return stored[name]


def delete_checkpoint(database: Database, artifacts: Artifacts, name: str) -> None:
    def remove_row(connection: Connection) -> Checkpoint:
        checkpoint = get_checkpoint(connection, name)
        checkpoints.remove_checkpoint(connection, name)
        return checkpoint

    removed = write_with_reserve(database, remove_row)
    remove_unused_files(database, artifacts, [removed.digest])


def remove_unused_files(database: Database, artifacts: Artifacts, digests: Collection[str]) -> None:
    """Remove the files of `digests` that no checkpoint and no unfinished or retryable run uses.

    Call this after the commit that dropped a reference, so that a rollback loses no file.
    """
    if not digests:
        return
    with database.write() as connection:
        checkpoints.lock_files(connection)
        stored = checkpoints.list_checkpoints(connection).values()
        for digest in set(digests) - {checkpoint.digest for checkpoint in stored}:
            if not checkpoints.has_pending_run(connection, digest):
                unused = Checkpoint.model_construct(digest=digest)  # type: ignore[call-arg]
                artifacts.remove(unused.artifact)


def _check_name_available(connection: Connection, checkpoint: Checkpoint, replace: bool) -> None:
    """Raise `ConflictError` if a different checkpoint has the name and `replace` is false."""
    stored = checkpoints.list_checkpoints(connection).get(checkpoint.name, checkpoint)
    excluded = {"weights_key"}
    if not replace and stored.model_dump(exclude=excluded) != checkpoint.model_dump(
        exclude=excluded
    ):
        raise ConflictError(
            f"another checkpoint is named {checkpoint.name!r}; choose a new name, or pass --replace"
        )


def _complete_from_run(spec: CheckpointSpec, database: Database) -> CheckpointSpec:
    if spec.run_weights_sha256 is None:
        return spec
    with database.read() as connection:
        plan = checkpoints.find_plan_by_weights(connection, spec.model, spec.run_weights_sha256)
    if plan is not None:
        return spec.apply_run_plan(plan)
    if get_model(spec.model).has_transform_input and spec.transform_input is None:
        raise InvalidInputError(
            f"the file does not record whether its {spec.model} was pretrained, and its run is not "
            "stored here; pass --transform-input if the job had `pretrained: true`, "
            "and --no-transform-input otherwise"
        )
    return spec


def _write_if_missing(artifacts: Artifacts, key: str, path: Path) -> None:
    if not artifacts.exists(key):
        artifacts.write(key, path)


def _read_tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "numpy") as file:
            names: list[str] = file.keys()
    except SafetensorError:
        names = []
    if not names:
        raise InvalidInputError(
            "the body is not a whole safetensors file with at least one tensor; "
            "`jsnorm checkpoints add` converts PyTorch files"
        )
    return names
