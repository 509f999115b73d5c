"""`compare`, `results`, `leaderboard` and `import-results`, against a real service."""

import json
import re
import subprocess
import sys

import pytest
from openpyxl import Workbook
from typer.testing import CliRunner

from jsnorm.cli.main import app

RESULTS_CSV = "Method;Seed;Corruption;Severity;Accuracy\n" + "".join(
    f"{name};{seed};Gaussian Noise;3;{base + seed + gain * seed},5%\n"
    for name, base, gain in [("batch", 60, 0), ("[red]new", 70, 1)]
    for seed in range(4)
)


@pytest.fixture
def invoke_cli(service, monkeypatch):
    monkeypatch.setenv("JSNORM_URL", service.url)
    return lambda *arguments, **options: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False, **options
    )


@pytest.fixture
def job(invoke_cli, tmp_path):
    (tmp_path / "my study.csv").write_text(RESULTS_CSV)
    import_result = invoke_cli(
        "import-results", tmp_path / "my study.csv", "--dataset", "typed", "--json"
    )
    assert json.loads(import_result.stdout)["name"] == "my study"
    return json.loads(import_result.stdout)["id"]


def test_import_results_passes_table_options(invoke_cli, tmp_path):
    workbook = Workbook()
    workbook.active.append(["Notes"])
    worksheet = workbook.create_sheet("Table 1")
    for row in [["Method", "Fog"], ["batch", 35]]:
        worksheet.append(row)
    workbook.save(tmp_path / "paper.xlsx")
    options = ["--severity", 5, "--metric", "error", "--unit", "percent", "--sheet", "Table 1"]
    job = json.loads(
        invoke_cli("import-results", tmp_path / "paper.xlsx", *options, "--json").stdout
    )
    [result] = json.loads(invoke_cli("results", job["id"], "--json").stdout)
    assert (result["corruption"], result["severity"], result["accuracy"]) == ("fog", 5, 0.65)


def test_compare_prints_table_json_and_latex(invoke_cli, job):
    output = invoke_cli("compare", job, "--by", "group").stdout
    assert "62.00 ± 1.29" in output
    assert re.search(r"^ *noise +62\.00 .* 73\.50 ", output.split("by group")[1], re.MULTILINE)
    assert output.splitlines()[-1].startswith(
        "[red]new is better than batch: accuracy +11.50 points"
    )
    [difference] = json.loads(invoke_cli("compare", job, "--metric", "error", "--json").stdout)[
        "comparisons"
    ]
    assert (difference["difference"], difference["verdict"]) == (pytest.approx(-0.115), "better")
    assert r"\toprule" in invoke_cli("compare", job, "--format", "latex").stdout
    assert "[red]new" in invoke_cli("leaderboard", "typed").stdout


def test_compare_returns_exit_codes(invoke_cli, job, service):
    assert invoke_cli("compare", job, "--expect", "better", "--expect", "equivalent").exit_code == 0
    assert invoke_cli("compare", job, "--expect", "worse").exit_code == 6
    misspelled = service.run_cli("compare", job, "--test", "wilcoxen")
    assert (misspelled.returncode, "'wilcoxon'" in misspelled.stderr) == (2, True)
    assert service.run_cli("compare", 999_999).returncode == 3


def test_results_output_can_be_imported(invoke_cli, job):
    rows = invoke_cli("results", job, "--method", "batch").stdout
    assert re.findall(r"batch|\[red\]new", rows) == ["batch"] * 4
    assert "60.50" in invoke_cli("results", job, "--seed", 0).stdout
    results = json.loads(invoke_cli("results", job, "--json").stdout)
    assert [result["seed"] for result in results] == [0, 1, 2, 3] * 2
    assert json.loads(invoke_cli("results", job, "--seed", 9, "--json").stdout) == []
    exported = invoke_cli("results", job, "--format", "csv").stdout
    assert (
        "8 results of batch and [red]new"
        in invoke_cli("import-results", "-", input=exported).stdout
    )


def test_compare_skips_heavy_imports(service, job):
    script = (
        "import sys; from jsnorm.cli.main import app; "
        f"app(['compare', '{job}'], standalone_mode=False); "
        "sys.exit(str({'torch', 'scipy', 'pandas', 'sqlalchemy'} & set(sys.modules)))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], env=service.env, capture_output=True, text=True
    )
    assert process.stderr.strip() == "set()"
