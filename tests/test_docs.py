"""The manual's snippets run, its links resolve, and it names every key."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jsnorm.core.settings import Settings
from jsnorm.spec.evaluate import DataSpec, EvaluateSpec
from jsnorm.spec.job import JobSpec
from jsnorm.spec.train import TrainSpec
from tests.support.service import Service

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def build_script(page):
    """Join a page's blocks into one program. A YAML block that names a file is saved as that."""
    steps = []
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            steps.append(code)
        elif language == "sh":
            steps.append(f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)")
        elif language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", code)):
            steps.append(f"__import__('pathlib').Path({name[1]!r}).write_text({code!r})")
    return "\n".join(steps)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if build_script(p)], ids=lambda page: page.name)
def test_docs_snippets_run(page, tmp_path):
    directory = tmp_path / "reader"
    directory.mkdir()
    (directory / "page.py").write_text(build_script(page))
    with Service(tmp_path / "home") as service:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = service.env | {"PATH": path, "JSNORM_URL": service.url}
        result = subprocess.run(
            [sys.executable, "page.py"], cwd=directory, env=env, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


def test_docs_name_every_key_and_setting():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "job-spec.md").read_text()))
    for section in (JobSpec, TrainSpec, EvaluateSpec, DataSpec):
        assert set(section.model_fields) <= words
    deployment = (ROOT / "docs" / "deployment.md").read_text()
    assert [n for n in Settings.model_fields if f"JSNORM_{n.upper()}" not in deployment] == []
