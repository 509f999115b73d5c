"""List plugins. No route adds one, since the API never takes code."""

from fastapi import APIRouter

from jsnorm.runs import plugin_installation
from jsnorm.runs.plugin_installation import PluginInfo
from jsnorm_api.dependencies import SettingsDep

router = APIRouter(prefix="/plugins", tags=["plugins"])


@router.get("")
def list_plugins(settings: SettingsDep) -> list[PluginInfo]:
    """The names that `jsnorm plugins add` has stored, and the entry points of the API's host."""
    return plugin_installation.list_plugins(settings)
