"""`jsnorm plugins`: your own norm, model or adapter, from one Python file."""

from pathlib import Path
from typing import Annotated

import typer

from jsnorm.cli.output import JsonFlag, print_message, show_json, show_table
lazy from jsnorm.core.settings import load_settings
lazy from jsnorm.runs.plugin_installation import add_plugin, list_plugins, remove_plugin

app = typer.Typer(help="Add, list and remove your own norms, models and adapters.")

_SPEC_TEMPLATES = {
    "norm": "norms: [batch, {}]",
    "model": "model: {}",
    "adapter": "evaluate: {{adapt: [none, {}]}}",
}


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        show_plugins(as_json)


@app.command("add")
def add_plugin_file(
    file: Annotated[Path, typer.Argument(help="A .py file that registers one or more plugins.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Remove stored files that it conflicts with.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a file on small inputs, and store it for the workers. Add it again after an edit."""
    plugins = add_plugin(file, replace=replace)
    if as_json:
        show_json(plugins)
        return
    for plugin in plugins:
        usage = _SPEC_TEMPLATES[plugin.kind].format(plugin.name)
        print_message(f"Added the {plugin.kind} {plugin.name}. In a spec: `{usage}`")
    if (settings := load_settings()).url and settings.artifact_url == str(
        settings.home / "artifacts"
    ):
        print_message(
            f"It is stored in {settings.artifact_url}. If the service at JSNORM_URL has another "
            "store, add the file on that host, or set JSNORM_ARTIFACT_URL."
        )


@app.command("list")
def show_plugins(as_json: JsonFlag = False) -> None:
    """List the stored plugins and the installed entry points."""
    plugins = list_plugins()
    if as_json:
        show_json(plugins)
        return
    show_table(
        [
            plugin.model_dump(include={"name", "kind", "source"})
            | {
                "sha256": plugin.digest and plugin.digest[:12],
                "added": plugin.added_at and f"{plugin.added_at.astimezone():%Y-%m-%d %H:%M}",
                "allowed here": "yes" if plugin.allowed else "no",
            }
            for plugin in plugins
        ]
    )


@app.command("remove")
def remove_plugin_file(
    name: Annotated[str, typer.Argument(help="A stored file, or a plugin that it registers.")],
) -> None:
    """Remove a stored file, with all of its plugins. The results of its jobs remain."""
    plugins = remove_plugin(name)
    print_message(f"Removed {plugins[0].source}: {', '.join(p.name for p in plugins)}.")
