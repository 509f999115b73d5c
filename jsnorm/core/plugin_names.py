"""How a spec names a user's model, norm or adapter, `plugin/NAME`, and where its code is found.

The code is a builder that this process has registered, an entry point, or a stored plugin file.
"""

from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from jsnorm.core.errors import NotInstalledError
from jsnorm.core.plugin_registration import PLUGIN_KINDS, PLUGIN_PREFIX, get_registrations

# A layer needs no settings and no artifact store unless it names a plugin.
lazy from jsnorm.core.plugin_files import PluginFile, PluginStore

MODEL_GROUP, NORM_GROUP, ADAPTER_GROUP = PLUGIN_KINDS


class InstalledPlugin(NamedTuple):
    value: str
    """An entry point's `module:attribute`, or a stored file's artifact key."""
    load: Callable[[], Any]
    """Imports the code, and returns the builder."""


def is_plugin(name: str | None) -> bool:
    return name is not None and name.startswith(PLUGIN_PREFIX)


def list_installed_plugins(group: str) -> dict[str, InstalledPlugin]:
    """Return the stored and the entry-point plugins by `plugin/NAME`, without importing them."""
    store = PluginStore()
    stored = {
        name: InstalledPlugin(file.key, partial(_load_stored_builder, store, file, group, name))
        for file in store.list_files()
        for name in file.plugins.get(PLUGIN_KINDS[group], ())
    }
    return stored | {
        PLUGIN_PREFIX + entry.name: InstalledPlugin(entry.value, entry.load)
        for entry in entry_points(group=group)
    }


def list_plugin_names(group: str) -> list[str]:
    """Return each `plugin/NAME` that `load_plugin` finds in this process."""
    registered = [name for other_group, name in get_registrations() if other_group == group]
    return sorted({*registered, *list_installed_plugins(group)})


def load_plugin(group: str, name: str) -> Callable[..., Any]:
    """Return the class or function of `plugin/NAME`, or raise `NotInstalledError`."""
    if registration := get_registrations().get((group, name)):
        return registration.builder
    if plugin := list_installed_plugins(group).get(name):
        builder: Callable[..., Any] = plugin.load()
        return builder
    raise NotInstalledError(
        f"unknown {PLUGIN_KINDS[group]} {name[:100]!r}: add its file with `jsnorm plugins add`, or "
        f"install a package with that entry point in the group {group!r} "
        f"(installed: {', '.join(list_plugin_names(group)) or 'none'})"
    )


def _load_stored_builder(store: PluginStore, file: PluginFile, group: str, name: str) -> Any:
    if registration := store.import_file(file).get((group, name)):
        return registration.builder
    raise NotInstalledError(f"{file.name} does not register {name} on this host")
