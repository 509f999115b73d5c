"""The reference pages cover every command, option, exported name and nested spec key."""

import inspect
import re
from pathlib import Path

import pytest
from typer.main import get_command

import jsnorm
from jsnorm.cli.main import app
from jsnorm.client.job import Job
from jsnorm.spec.adaptation import StreamSpec
from jsnorm.spec.norm import NormSpec

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def read_sections(page_name, level):
    """Map each heading of `level` to its text, up to the next heading of that or a higher level."""
    text = (DOCS_DIRECTORY / page_name).read_text()
    pattern = rf"^#{{{level}}} ([^\n]+)\n(.*?)(?=^#{{1,{level}}} |\Z)"
    return {title.strip("`"): body for title, body in re.findall(pattern, text, re.S | re.M)}


def iter_commands(command, path):
    """Yield the full name and the long options of each command that has no subcommands."""
    if subcommands := getattr(command, "commands", None):
        for name, subcommand in subcommands.items():
            yield from iter_commands(subcommand, f"{path} {name}")
    else:
        names = [*(*p.opts, *p.secondary_opts) for p in command.params]
        yield path, {name for name in names if name.startswith("--")}


def find_code_names(text):
    """Return the identifier at the start of each code span."""
    return {re.match(r"[\w.]*", span)[0] for span in re.findall(r"`([^`\n]+)`", text)}


def test_command_reference_matches_commands_and_options():
    sections = read_sections("commands.md", 3)
    shared_options = sections.pop("Comparison options")
    actual = {
        title: set(
            re.findall(
                r"(?<![\w-])--[a-z][a-z-]*", body + shared_options * ("#comparison-options" in body)
            )
        )
        for title, body in sections.items()
    }
    assert actual == dict(iter_commands(get_command(app), "jsnorm"))


def test_python_reference_names_every_export():
    names = find_code_names((DOCS_DIRECTORY / "python.md").read_text())
    assert set(jsnorm.__all__) - names == set()


@pytest.mark.parametrize("cls", [jsnorm.Client, Job], ids=lambda cls: cls.__name__)
def test_python_reference_lists_every_member_with_its_parameters(cls):
    section = read_sections("python.md", 2)[cls.__name__]
    documented = dict(re.findall(r"^\| `(\w+)(?:\((.*?)\))?`", section, re.M))
    for name, member in inspect.getmembers(cls):
        if name.startswith("_"):
            continue
        assert name in documented
        if callable(member):
            actual = re.findall(r"(?:^|, )\**(\w+)", documented[name])
            assert actual == list(inspect.signature(member).parameters)[1:], name


def test_spec_reference_names_every_norm_and_stream_key():
    sections = read_sections("job-spec.md", 2)
    assert set(NormSpec.model_fields) <= find_code_names(sections["norms"])
    stream_keys = {f"stream.{key}" for key in StreamSpec.model_fields}
    assert stream_keys <= find_code_names(sections["evaluate"])
