import compileall
import os
import sys

import pytest
import torch

from jsnorm.core.errors import InvalidInputError
from jsnorm.runs import plugins
from tests.support.runner import build_tiny_plan

MODEL = """
import torch
from torch import nn
from lab_blocks import WIDTH

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, WIDTH, 8, 8), nn.BatchNorm2d(WIDTH)
        self.head = nn.Linear(16 * WIDTH, classes)
        self.register_buffer("prior", torch.load(__file__ + ".pt"))

    def forward(self, x):
        return 1 * self.head(self.norm(self.conv(x)).view(len(x), -1)) + self.prior

class Scale(nn.Module):
    def __init__(self, channels, gain=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), float(gain)))

    def forward(self, x):
        return 2 * self.weight * x

class Center(Scale):
    def forward(self, x):
        return super().forward(x - x.mean(0) if self.training else x)
"""
NORM = """
from torch import nn
from lab_blocks import WIDTH

def Wide(channels):
    return nn.BatchNorm2d(WIDTH)
"""
ENTRY_POINTS = """
[jsnorm.models]
net = lab_models:Net
[jsnorm.norms]
scale = lab_models:Scale
center = lab_models:Center
wide = lab_norms:Wide
borrowed = torch.nn:BatchNorm2d
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A user's directory, installed in place."""
    directory = tmp_path / "lab"
    (directory / "lab-1.dist-info").mkdir(parents=True)
    (directory / "lab-1.dist-info" / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (directory / "lab-1.dist-info" / "entry_points.txt").write_text(ENTRY_POINTS)
    (directory / "lab_models.py").write_text(MODEL)
    (directory / "lab_blocks.py").write_text("WIDTH = 4\n")
    (directory / "lab_norms.py").write_text(NORM)
    torch.save(torch.zeros(10), directory / "lab_models.py.pt")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield directory
    unload_plugins()


def unload_plugins():
    """Leave this process as a restarted compute process would be."""
    plugins._imported_digests.clear()
    for name in "lab_models", "lab_norms", "lab_blocks", "late_lab":
        sys.modules.pop(name, None)


def run_after_restart(run, plan):
    with pytest.raises(plugins.PluginChangedError):
        run(plan)
    unload_plugins()
    return run(plan)


def edit_file(file, old, new):
    """Keep the size and the mtime, as an edit within one second does."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("spec", "file", "old", "new"),
    [
        ({"model": "plugin/net"}, "lab_models.py", "1 * self", "3 * self"),
        ({"model": "plugin/net"}, "lab_blocks.py", "4", "6"),
        ({"norms": "plugin/scale"}, "lab_models.py", "2 * self", "3 * self"),
    ],
)
def test_plugin_edit_runs_new_code_and_revert_reuses_old_run(
    spec, file, old, new, plugin_directory, run
):
    first = run(build_tiny_plan(spec))
    assert run(build_tiny_plan(spec)).reused_from == 1
    compileall.compile_dir(plugin_directory, quiet=1)
    edit_file(plugin_directory / file, old, new)
    edited = run_after_restart(run, build_tiny_plan(spec))
    assert edited.reused_from is None
    assert edited.cells[0].metrics["nll"] != first.cells[0].metrics["nll"]
    edit_file(plugin_directory / file, new, old)
    assert run_after_restart(run, build_tiny_plan(spec)).cells == first.cells
    assert list(plugin_directory.glob("__pycache__/*.pyc"))


def test_plugin_dependency_edit_affects_both_plugins(plugin_directory, run):
    both = build_tiny_plan({"model": "plugin/net", "norms": "plugin/wide"})
    run(both)
    edit_file(plugin_directory / "lab_blocks.py", "4", "6")
    assert sum(run_after_restart(run, both).record.layers[0].running_mean.counts) == 6


def test_plugin_in_torch_does_not_reload_torch(plugin_directory, run):
    assert (
        run(build_tiny_plan({"norms": "plugin/borrowed"})).cells[0].metrics["nll"]
        == run(build_tiny_plan()).cells[0].metrics["nll"]
    )
    assert sys.modules["torch"] is torch


def test_plugin_identity_includes_loaded_weights(plugin_directory, run):
    run(build_tiny_plan({"model": "plugin/net"}))
    torch.save(torch.arange(10.0), plugin_directory / "lab_models.py.pt")
    assert run(build_tiny_plan({"model": "plugin/net"})).reused_from is None


@pytest.mark.parametrize(
    ("norm", "adaptations"), [("scale", ["none"]), ("center", ["none", "batch_stats"])]
)
def test_plugin_norm_has_batch_stats_only_with_batch_statistics(
    norm, adaptations, plugin_directory, run
):
    norms = {"kind": f"plugin/{norm}", "gain": 0.5}
    outcome = run(build_tiny_plan({"norms": norms, "evaluate.adapt": ["none", "batch_stats"]}))
    assert [cell.adapt for cell in outcome.cells] == adaptations * 2


def test_plugin_model_accepts_any_norm(plugin_directory, run):
    assert run(build_tiny_plan({"model": "plugin/net", "norms": "js_layer"})).record.swapped == [
        "norm"
    ]


def test_plugin_errors_name_their_cause(plugin_directory, run):
    with pytest.raises(InvalidInputError, match=r"plugin/nets.*installed: plugin/net"):
        run(build_tiny_plan({"model": "plugin/nets"}))
    with pytest.raises(InvalidInputError, match="takes no argument 'dropout'"):
        run(build_tiny_plan({"model": "plugin/net", "train.dropout": 0.1}))
    edit_file(plugin_directory / "lab_blocks.py", "4", "(")
    with pytest.raises(InvalidInputError, match="cannot be imported: SyntaxError"):
        run_after_restart(run, build_tiny_plan({"model": "plugin/net"}))


def test_import_plugin_finds_editable_install_after_start(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "late_lab.py").write_text("Norm = object\n")
    (tmp_path / "late_lab.pth").write_text(f"{tmp_path / 'source'}\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins.sysconfig, "get_path", lambda _: str(tmp_path))
    plugins.import_plugin("late_lab:Norm", plugins.compute_source_digest("late_lab:Norm"))
    assert sys.modules["late_lab"].Norm is object
    unload_plugins()
