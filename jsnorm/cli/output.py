"""Print messages, tables and JSON."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.table import Table

# Without markup, brackets in users' names stay text.
_create_console = partial(Console, markup=False, highlight=False, emoji=False)
console = _create_console()
error_console = _create_console(stderr=True, soft_wrap=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def print_message(text: str, style: str = "") -> None:
    # In a pipe or a file, a sentence stays on one line.
    console.print(text, style=style, soft_wrap=not console.is_terminal)


def show_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=2))


def show_table(rows: Sequence[Mapping[str, Any]], as_json: bool = False) -> None:
    if as_json:
        show_json(rows)
    elif not rows:
        console.print("Nothing to show.")
    else:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for name in rows[0]:
            table.add_column(name.replace("_", " "), overflow="fold")
        for row in rows:
            table.add_row(*("" if value is None else str(value) for value in row.values()))
        # In a pipe or a file, a row stays on one line.
        (console if console.is_terminal else _create_console(width=1000)).print(table)
