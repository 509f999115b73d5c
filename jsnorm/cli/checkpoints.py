"""`jsnorm checkpoints`: your own weights, stored under a name that specs can use."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jsnorm.cli.connection import open_client
from jsnorm.cli.output import JsonFlag, console, print_message, show_json, show_table

app = typer.Typer(help="Store your own weights, to evaluate them by name.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(help="The name that specs use under `checkpoints`.")]


def _create_channel_option(statistic: str) -> typer.models.OptionInfo:
    help_text = f"The input's {statistic} for pixels in 0 to 1, or `none`."
    option: typer.models.OptionInfo = typer.Option(metavar="R,G,B", help=help_text)
    return option


@app.command("add")
def add_checkpoint(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME] FILE...",
            help="Safetensors or PyTorch files. Several become NAME0, NAME1, ...; without NAME, "
            "each is named after its file.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(
            help="resnet20, torchvision/NAME, timm/NAME, plugin/NAME, ... Required, with --mean "
            "and --std, unless jsnorm trained the weights."
        ),
    ] = None,
    mean: Annotated[str | None, _create_channel_option("mean")] = None,
    std: Annotated[str | None, _create_channel_option("standard deviation")] = None,
    norm: Annotated[
        str | None, typer.Option(help="The norm that replaced the model's own.")
    ] = None,
    classes: Annotated[int | None, typer.Option(help="By default, inferred from weights.")] = None,
    input_size: Annotated[int | None, typer.Option(help="Resize images to this size.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite this name.")] = False,
    weights_key: Annotated[
        str | None,
        typer.Option(help="The file's entry to load; by default the EMA weights."),
    ] = None,
    drop_unused_keys: Annotated[
        bool, typer.Option("--drop-unused-keys", help="Ignore tensors that the model lacks.")
    ] = False,
    transform_input: Annotated[
        bool | None, typer.Option(help="torchvision's option of googlenet and inception_v3.")
    ] = None,
    up_axis: Annotated[
        str | None, typer.Option(help="For point clouds: the input's up axis, x, y or z.")
    ] = None,
    class_names: Annotated[
        str | None, typer.Option(help="For point clouds: the outputs' names, or modelnet40.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check checkpoints against their model, and store them. No code in a file is run."""
    name, files = _split_arguments(arguments)
    options: dict[str, Any] = {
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
    with open_client() as client:
        if name is not None and len(files) == 1:
            added = [client.add_checkpoint(name, files[0], **options)]
        else:
            added = client.add_checkpoints(files, name, **options)
    if as_json:
        show_json(added if len(added) > 1 else added[0])
        return
    for checkpoint, file in zip(added, files, strict=True):
        entry = f", from the entry {checkpoint.weights_key!r}" if checkpoint.weights_key else ""
        source = f" ({file})" if len(files) > 1 else ""
        print_message(
            f"Added {checkpoint.name}{source}: {checkpoint.model} with {checkpoint.classes} "
            f"classes{entry}."
        )
    names = f"[{', '.join(checkpoint.name for checkpoint in added)}]"
    if len(added) == 1:
        print_message(f"To evaluate it, run a spec with `checkpoints: {names}`.")
    elif name is None:
        print_message(f"To evaluate them, run a spec with `checkpoints: {names}`.")
    else:
        print_message(f"To evaluate them as one method's seeds: `checkpoints: {{{name}: {names}}}`")


def _split_arguments(arguments: list[str]) -> tuple[str | None, list[Path]]:
    """The first argument is a name, unless it looks like the first of the files."""
    first, *others = map(Path, arguments)
    is_file = not others or (first not in others and bool(first.suffix) and first.is_file())
    return (None, [first, *others]) if is_file else (arguments[0], others)


@app.command("list")
def list_checkpoints(as_json: JsonFlag = False) -> None:
    """List the stored checkpoints."""
    with open_client() as client:
        checkpoints = client.checkpoints()
    if as_json:
        show_json(checkpoints)
        return
    show_table(
        [
            checkpoint.model_dump(include={"name", "model", "norm", "classes"})
            | {
                "mean": ",".join(f"{value:g}" for value in checkpoint.mean),
                "std": ",".join(f"{value:g}" for value in checkpoint.std),
                "sha256": checkpoint.digest[:12],
            }
            for checkpoint in checkpoints
        ]
    )


@app.command("remove")
def remove_checkpoint(name: NameArgument) -> None:
    """Remove a checkpoint. The results of its jobs remain."""
    with open_client() as client:
        client.remove_checkpoint(name)
    console.print(f"Removed {name}.")
