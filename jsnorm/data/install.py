"""Install registered datasets, on request or on first use, and remove installed ones."""

from jsnorm.core.errors import DataMissingError, NotFoundError, create_unknown_name_error
from jsnorm.core.progress import ProgressCallback, ignore_progress
from jsnorm.core.registries.corruptions import list_corruptions
from jsnorm.core.registries.datasets import Download, find_dataset
from jsnorm.core.settings import Settings
from jsnorm.data.cache import Cache
from jsnorm.data.catalog import FROST_DOWNLOAD_NAME, list_download_names
from jsnorm.data.download import download_file
from jsnorm.data.frost import load_frost_images
from jsnorm.data.generation import ensure_generated_dataset
from jsnorm.data.store import DataStore
from jsnorm.schemas.datasets import Manifest, PrecomputedCorruption
lazy from jsnorm.data.importers.cifar_c import CIFAR10_C_MD5
lazy from jsnorm.data.importers.detection import import_path
lazy from jsnorm.data.importers.installation import ImportRequest


def download_data(
    name: str,
    settings: Settings | None = None,
    progress_callback: ProgressCallback = ignore_progress,
) -> None:
    """Install a registered dataset, its published corruptions (`NAME-c`), or the frost images."""
    valid_names = list_download_names()
    if name not in valid_names:
        name = name.lower().replace("cifar-", "cifar")
    if name not in valid_names:
        raise create_unknown_name_error("download", name, valid_names)
    store = DataStore(settings)
    if name == FROST_DOWNLOAD_NAME:
        load_frost_images(store.settings, progress_callback)
    elif find_dataset(name):
        ensure_clean_dataset(store, name, progress_callback)
    else:
        # Extensions may register image corruptions that the published archives do not have.
        for corruption in list_corruptions(lambda d: d.name in CIFAR10_C_MD5):
            ensure_published_corruption(
                store, name.removesuffix("-c"), corruption.name, progress_callback
            )


def remove_data(name: str, settings: Settings | None = None) -> None:
    store = DataStore(settings)
    if name not in store.list_dataset_names() and not (
        find_dataset(name) and store.list_precomputed_corruptions(name)
    ):
        raise NotFoundError(f"No dataset named {name!r} is installed; see `jsnorm data list`")
    with store.create_lock(f"import-{name}"):
        store.remove_dataset(name)
    Cache(store).clear(name)


def ensure_clean_dataset(
    store: DataStore, name: str, progress_callback: ProgressCallback
) -> Manifest:
    """Return the manifest of dataset `name`, which is generated or downloaded if necessary."""
    if manifest := store.get_manifest(name):
        return manifest
    definition = find_dataset(name)
    if definition and definition.generator:
        return ensure_generated_dataset(store, definition)
    if definition and definition.archive:
        with store.create_lock(f"install-{name}"):
            if not store.get_manifest(name):
                _install_archive(store, name, name, definition.archive, progress_callback)
    if manifest := store.get_manifest(name):
        return manifest
    raise DataMissingError(f"{name} is not installed. Run `jsnorm data import PATH --name {name}`.")


def ensure_published_corruption(
    store: DataStore, name: str, corruption: str, progress_callback: ProgressCallback
) -> PrecomputedCorruption:
    """Return the precomputed `corruption` of dataset `name`, which is downloaded if necessary."""
    definition = find_dataset(name)
    archive = definition.corrupted_archive if definition else None

    def find_installed() -> PrecomputedCorruption | None:
        record = store.get_precomputed(name, corruption)
        return record if record and (record.origin == "published" or not archive) else None

    if archive and not find_installed() and corruption in CIFAR10_C_MD5:
        with store.create_lock(f"install-{name}-c"):
            if not find_installed():
                _install_archive(store, name, f"{name}-c", archive, progress_callback)
    if record := find_installed():
        return record
    raise DataMissingError(
        f"{name} has no published {corruption}. Run `jsnorm data import PATH --name {name}` on "
        "the corrupted files, or set origin to generated."
    )


def _install_archive(
    store: DataStore,
    name: str,
    download_name: str,
    archive: Download,
    progress_callback: ProgressCallback,
) -> None:
    with store.create_temporary_directory() as directory:
        file = download_file(download_name, archive, directory, store.settings, progress_callback)
        import_path(ImportRequest(store, progress_callback, name, replace=True), file)
