"""`jsnorm data`: datasets, their corruptions and the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy from rich.filesize import decimal
lazy from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from jsnorm.cli.output import JsonFlag, error_console, print_message, show_json, show_table
lazy from jsnorm.core.progress import ProgressCallback
lazy from jsnorm.core.registries.corruptions import expand_corruption_groups
lazy from jsnorm.data.cache import Cache
lazy from jsnorm.data.catalog import get_dataset_info, list_datasets
lazy from jsnorm.data.export import export_suite
lazy from jsnorm.data.frost import is_frost_installed
lazy from jsnorm.data.importers.detection import import_data
lazy from jsnorm.data.install import download_data, remove_data
lazy from jsnorm.data.store import DataStore
lazy from jsnorm.data.suite import Suite

app = typer.Typer(no_args_is_help=True, help="List, download, import and export datasets.")
cache_app = typer.Typer(help="List or clear this machine's generated images.")
app.add_typer(cache_app, name="cache")


@app.command("list")
def list_data(as_json: JsonFlag = False) -> None:
    """Show the datasets, and which of them are installed."""
    datasets = list_datasets()
    if as_json:
        show_json(datasets)
        return
    rows = [
        {
            "name": info.name,
            "task": info.task,
            "installed": "yes" if info.installed else "no",
            "classes": f"{info.classes:,}",
            "train": f"{info.train_size:,}",
            "test": f"{info.test_size:,}",
            "size": " x ".join(
                map(str, info.sample_shape[:2] if info.height else info.sample_shape)
            ),
            "precomputed corruptions": len(info.published) or "",
        }
        for info in datasets
    ]
    show_table(rows)
    frost = "installed" if is_frost_installed() else "not installed (jsnorm data download frost)"
    print_message(f"The frost images are {frost}.")


@app.command("download")
def download_datasets(
    names: Annotated[
        list[str], typer.Argument(help="cifar10, cifar100, frost, cifar10-c or cifar100-c.")
    ],
) -> None:
    """Download and verify published data. A job does this automatically on first use."""
    for name in names:
        with _show_progress() as progress_callback:
            download_data(name, progress_callback=progress_callback)
        print_message(f"{name} is installed.")


@app.command("import")
def import_dataset(
    path: Annotated[Path, typer.Argument(help="An archive, a directory, .npz or .h5.")],
    name: Annotated[str | None, typer.Option(help="By default, derived from the path.")] = None,
    size: Annotated[int | None, typer.Option(help="Resize and crop to this square.")] = None,
    crop_ratio: Annotated[
        float | None,
        typer.Option(help="The crop's side over the short side: 0.875 at 224, else 1."),
    ] = None,
    crop_mode: Annotated[
        Literal["center", "squash"],
        typer.Option(help="squash resizes to a square first, as some timm models need."),
    ] = "center",
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "lanczos", "nearest"] | None,
        typer.Option(help="For resizing; by default bilinear."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="The label file of ImageNet's validation images.")
    ] = None,
    test_fraction: Annotated[
        float | None, typer.Option(help="Held out if there is no split: 0.2; 1 for a test set.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace data of this name.")] = False,
    class_order: Annotated[
        Literal["numeric", "text"] | None,
        typer.Option(help="For integer class names: 7 is label 7, or ImageFolder's text order."),
    ] = None,
    bit_depth: Annotated[
        int | None, typer.Option(help="Bits in use in 16-bit images; by default, inferred.")
    ] = None,
    merge_subdirectories: Annotated[
        bool,
        typer.Option(
            "--merge-subdirectories", help="Take directories as classes, whatever they contain."
        ),
    ] = False,
    up_axis: Annotated[
        Literal["x", "y", "z"] | None, typer.Option(help="The axis that is up in point clouds.")
    ] = None,
    points: Annotated[int | None, typer.Option(help="Points in each cloud: 1024.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Install a published dataset, its corruptions, the frost images or your own data."""
    with _show_progress() as progress_callback:
        imported = import_data(
            path,
            name,
            size=size,
            crop_ratio=crop_ratio,
            crop_mode=crop_mode,
            interpolation=interpolation,
            labels=labels,
            test_fraction=test_fraction,
            replace=replace,
            class_order=class_order,
            bit_depth=bit_depth,
            merge_subdirectories=merge_subdirectories,
            up_axis=up_axis,
            points=points,
            progress=lambda phase, fraction: progress_callback(fraction, phase),
        )
    if as_json:
        show_json([result._asdict() for result in imported])
        return
    for result in imported:
        print_message("\n  ".join([f"Imported {result.name}: {result.summary}.", *result.notes]))


@app.command("export")
def export_dataset(
    dataset: str,
    output_directory: Path,
    corruptions: Annotated[str, typer.Option(help="Comma-separated names or groups.")] = "all",
    images: Annotated[
        tuple[int, int] | None, typer.Option(metavar="START STOP", help="A half-open range.")
    ] = None,
    origin: Literal["auto", "published", "generated"] = "auto",
    constants: Literal["auto", "cifar", "imagenet"] = "auto",
    seed: int = 0,
    replace: Annotated[bool, typer.Option("--replace", help="Replace an earlier export.")] = False,
) -> None:
    """Write a dataset's corrupted test images in the CIFAR-10-C layout."""
    start, stop = images or (0, None)
    with _show_progress() as progress_callback:
        suite = Suite(
            dataset,
            origin,
            constants,
            seed,
            progress=lambda phase, fraction: progress_callback(fraction, phase),
        )
        names = expand_corruption_groups(corruptions.replace(",", " ").split(), suite.modality)
        files = export_suite(
            suite,
            output_directory,
            names,
            start=start,
            stop=stop,
            replace=replace,
            progress_callback=progress_callback,
        )
    print_message(f"Wrote {len(files)} arrays and identity.json to {output_directory}.")


@app.command("remove")
def remove_dataset(name: str) -> None:
    """Delete an installed dataset and its cached images. Its results are kept."""
    remove_data(name)
    print_message(f"Removed {name}.")


@cache_app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_cache(as_json)


@cache_app.command("list")
def list_cache(as_json: JsonFlag = False) -> None:
    """List the cached cells and their sizes."""
    rows = [entry._asdict() for entry in Cache(DataStore()).list_entries()]
    for row in () if as_json else rows:
        row["size"] = decimal(row.pop("bytes"))
    show_table(rows, as_json)


@cache_app.command("clear")
def clear_cache(
    dataset: Annotated[str | None, typer.Argument(help="By default, all.")] = None,
) -> None:
    """Delete generated images. Jobs regenerate them on demand."""
    sample_cache = Cache(DataStore())
    if dataset is not None and all(
        entry.dataset != dataset for entry in sample_cache.list_entries()
    ):
        get_dataset_info(dataset)  # Raises for an unknown name.
    print_message(f"Freed {decimal(sample_cache.clear(dataset))}.")


@contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    """Show a progress bar in a terminal. Otherwise print one line for each phase."""
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    is_terminal = error_console.is_terminal
    with Progress(*columns, console=error_console, transient=True, disable=not is_terminal) as bar:
        task = bar.add_task("", total=1)

        def report_progress(fraction: float, phase: str) -> None:
            if phase != bar.tasks[0].description:
                bar.reset(task, description=phase)
                if not is_terminal:
                    error_console.print(phase)
            bar.update(task, completed=fraction)

        yield report_progress
