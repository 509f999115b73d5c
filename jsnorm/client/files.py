"""Output files: the format that an extension selects, and atomic writes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from uuid import uuid4

from jsnorm.core.errors import InvalidInputError


def select_format[Format](
    path: str | Path, formats: Mapping[str, Format], hint: str = ""
) -> Format:
    """Return the entry of `formats` for the extension of `path`, in any letter case."""
    if (suffix := Path(path).suffix.lower()) not in formats:
        cause = f"has the extension {suffix}" if suffix else "has no extension"
        raise InvalidInputError(f"{path} {cause}; expected {' or '.join(formats)}{hint}")
    return formats[suffix]


@contextmanager
def write_atomically(path: str | Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` unless the block raises."""
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise InvalidInputError(f"cannot write {path}: the directory {path.parent} does not exist")
    partial_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
