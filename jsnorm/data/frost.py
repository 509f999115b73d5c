"""Install and load the five images that the frost corruption overlays."""

from functools import lru_cache
from pathlib import Path

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.progress import ProgressCallback, ignore_progress
from jsnorm.core.registries.datasets import Download
from jsnorm.core.settings import Settings
from jsnorm.data.arrays import compute_file_digest
from jsnorm.data.catalog import FROST_DOWNLOAD_NAME
from jsnorm.data.download import download_file
from jsnorm.data.store import DataStore

_BASE_URL = (
    "https://raw.githubusercontent.com/hendrycks/robustness/"
    "8190fe329f5f072a06e3a2aea02bb5dda69aed9f/ImageNet-C/create_c/"
)
FROST_IMAGE_DIGESTS = {
    "frost1.png": "ff9f907860bd7a835d459e32f9d588062b7f61ee267343cc7222b56753a14755",
    "frost2.png": "fe211a89b336999c207a852ce05818d4545d0b57c5beadd824b4cc9d9a9b6137",
    "frost3.png": "2d0d50b4a9bb213f38b024ef7768731bb83cc08d2f26b5766bbc167cdfa0e504",
    "frost4.jpg": "3f8b91ca1a9fa7167b09e773da53f5ae60d0a1fd88f02a783f6e328a72887f6e",
    "frost5.jpg": "5fc6a19df4a429ba68abdcc8f8a4278d4c9f81c9ccafd2c92ab0c8cf8992ebd2",
}
_RELATED_FILES_HINT = f" and the related files (all five: {', '.join(FROST_IMAGE_DIGESTS)})"

_paths_by_store: dict[tuple[str, Path], tuple[Path, ...]] = {}
"""A transform loads the images on every call, which must not send requests to a remote store."""


def is_frost_installed(settings: Settings | None = None) -> bool:
    artifacts = DataStore(settings).artifacts
    return all(artifacts.exists(_get_artifact_key(name)) for name in FROST_IMAGE_DIGESTS)


def load_frost_images(
    settings: Settings | None = None, progress_callback: ProgressCallback = ignore_progress
) -> tuple[bytes, ...]:
    """Return the contents of the image files, which are downloaded if necessary."""
    store = DataStore(settings)
    store_key = (store.settings.artifact_url, store.settings.home)
    paths = _paths_by_store.get(store_key)
    if paths is None or not all(path.exists() for path in paths):
        if not is_frost_installed(store.settings):
            _download_frost_images(store, progress_callback)
        paths = _paths_by_store[store_key] = tuple(
            store.artifacts.get_local_path(_get_artifact_key(name)) for name in FROST_IMAGE_DIGESTS
        )
    return _read_files(paths)


def contains_frost_images(directory: Path) -> bool:
    """Compare digests, since a user's dataset may have a class named frost."""
    return any(
        (directory / name).is_file() and compute_file_digest(directory / name, "sha256") == digest
        for name, digest in FROST_IMAGE_DIGESTS.items()
    )


def install_frost(store: DataStore, directory: Path) -> None:
    for name, digest in FROST_IMAGE_DIGESTS.items():
        if not (directory / name).is_file():
            raise InvalidInputError(
                f"{directory} lacks {name}; frost requires {', '.join(FROST_IMAGE_DIGESTS)}"
            )
        if compute_file_digest(directory / name, "sha256") != digest:
            raise InvalidInputError(f"{directory / name} does not match its published checksum")
    for name in FROST_IMAGE_DIGESTS:
        store.artifacts.write(_get_artifact_key(name), directory / name)


def copy_frost_images(source: DataStore, target: DataStore) -> None:
    """Install the images in `target` if only `source` has them."""
    if is_frost_installed(source.settings) and not is_frost_installed(target.settings):
        for key in map(_get_artifact_key, FROST_IMAGE_DIGESTS):
            target.artifacts.write(key, source.artifacts.get_local_path(key))


def _download_frost_images(store: DataStore, progress_callback: ProgressCallback) -> None:
    with store.create_lock(FROST_DOWNLOAD_NAME), store.create_temporary_directory() as directory:
        if is_frost_installed(store.settings):
            return
        for name, digest in FROST_IMAGE_DIGESTS.items():
            download = Download(_BASE_URL + name, f"sha256:{digest}", _RELATED_FILES_HINT)
            download_file(
                FROST_DOWNLOAD_NAME, download, directory, store.settings, progress_callback
            )
        install_frost(store, directory)


@lru_cache(maxsize=1)
def _read_files(paths: tuple[Path, ...]) -> tuple[bytes, ...]:
    return tuple(path.read_bytes() for path in paths)


def _get_artifact_key(file_name: str) -> str:
    return f"datasets/_frost/{FROST_IMAGE_DIGESTS[file_name][:16]}-{file_name}"
