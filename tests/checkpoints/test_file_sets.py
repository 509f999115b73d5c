import json

import pytest
import torch
from typer.testing import CliRunner

from jsnorm.cli.checkpoints import app
from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.models.build import build_model

OPTIONS = {"model": "simple_cnn", "mean": "none", "std": "none"}


def save_models(directory, *names):
    files = [directory / name for name in names]
    for seed, file in enumerate(files):
        torch.manual_seed(seed)
        file.parent.mkdir(exist_ok=True)
        torch.save(build_model("simple_cnn").state_dict(), file)
    return files


def test_add_command_names_files_by_prefix_or_stem(service, tmp_path):
    def add_files(*arguments):
        flags = [f"--{key}={value}" for key, value in OPTIONS.items()]
        result = CliRunner(env={"JSNORM_URL": service.url}).invoke(
            app, ["add", *map(str, arguments), *flags, "--json"], catch_exceptions=False
        )
        return json.loads(result.stdout)

    files = save_models(tmp_path, "epoch=3.ckpt", "set_b.pt")
    by_prefix, by_stem = add_files("set", *files), add_files(*files)
    assert [row["name"] for row in by_prefix + by_stem] == ["set0", "set1", "epoch-3", "set_b"]
    assert [row["digest"] for row in by_prefix] == [row["digest"] for row in by_stem]
    assert add_files("set", files[1])["digest"] == add_files(files[1])["digest"]


def test_add_checkpoints_uploads_none_if_one_is_unusable(service, tmp_path):
    client = service.client
    first, second = save_models(tmp_path, "0/best.pt", "1/best.pt")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pt")
    client.add_checkpoint("used1", first, **OPTIONS)
    for files, name, message in (
        ([first, second], None, "would both be named 'best'"),
        ([first, tmp_path / "other.pt"], "unused", "other.pt: the weights do not fit"),
        ([first, second, first], "unused", "has the same weights as"),
        ([first, second], "used", "another checkpoint is named 'used1'"),
    ):
        with pytest.raises((InvalidInputError, ConflictError), match=message):
            client.add_checkpoints(files, name, **OPTIONS)
    assert not {"best", "unused0", "used0"} & {c.name for c in client.checkpoints()}
    assert len(client.add_checkpoints([first, second], "used", replace=True, **OPTIONS)) == 2
