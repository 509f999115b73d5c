import json
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

import jsnorm
from jsnorm.cli.data import app
from jsnorm.core.errors import InvalidInputError, NotFoundError
from tests.data.samples import write_class_directories
from tests.support.service import JSNORM_EXECUTABLE


def run_data_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_data_commands_import_export_and_remove_dataset(home, tmp_path):
    output = run_data_command(
        "import", write_class_directories(tmp_path / "[bold]pets"), "--name", "pets", "--size", 16
    )
    assert "Imported pets: 8 train and 2 test images of 16 x 16, in 2 classes." in output
    assert "Shuffled with seed 0" in output
    assert json.loads(run_data_command("list", "--json"))[-1]["class_names"] == ["cat", "dog"]
    assert "16 x 16" in run_data_command("list")

    run_data_command(
        "export", "pets", tmp_path / "out", "--corruptions", "noise, fog", "--images", 0, 1
    )
    assert len(list((tmp_path / "out").glob("*.npy"))) == 5
    assert np.load(tmp_path / "out" / "fog.npy").shape == (5, 16, 16, 3)

    jsnorm.Suite("pets").images("test", "fog", 1)
    [entry] = json.loads(run_data_command("cache", "--json"))
    assert (entry["dataset"], entry["cells"]) == ("pets", 1)
    assert "1.7 kB" in run_data_command("cache", "list")
    assert run_data_command("cache", "clear", "pets") == "Freed 1.7 kB.\n"
    assert json.loads(run_data_command("cache", "list", "--json")) == []

    run_data_command("remove", "pets")
    assert "pets" not in run_data_command("list")
    assert (tmp_path / "[bold]pets" / "cat" / "00.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["download", "cifar1"], "'cifar10'"),
        (["export", "digits", "out", "--corruptions", "fogg"], "'fog'"),
        (["export", "digits", "out", "--corruptions", ""], "at least one"),
        (["export", "digits", "out", "--corruptions", "fog", "--images", 3, 3], "is empty"),
        (["cache", "clear", "digit"], "'digits'"),
        (["remove", ".."], "No dataset"),
    ],
)
def test_data_commands_reject_invalid_arguments(home, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((InvalidInputError, NotFoundError), match=message):
        run_data_command(*arguments)


def test_download_command_names_import_command_when_offline(home):
    process = subprocess.run(
        [JSNORM_EXECUTABLE, "data", "download", "cifar10"], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "jsnorm data import" in process.stderr
    assert "Traceback" not in process.stderr
