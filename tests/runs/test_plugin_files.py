import sys
from datetime import UTC, datetime

import pytest
import torch
from fsspec import filesystem
from torch import nn

import jsnorm
from jsnorm.core import plugin_files, plugin_registration
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import ConflictError, InvalidInputError, NotFoundError, NotInstalledError
from jsnorm.core.plugin_files import PluginChangedError, PluginFile, PluginStore
from jsnorm.core.settings import Settings
from jsnorm.runs import plugin_installation, plugins
from jsnorm.runs.plugin_check import check_plugin_file
from tests.support.runner import build_tiny_plan
from tests.support.service import create_tiny_spec

SOURCE = """\
import torch
from torch import nn

import jsnorm


@jsnorm.register_norm("scale")
class Scale(nn.Module):
    def __init__(self, channels, gain=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), float(gain)))
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        return 2 * self.weight * x


@jsnorm.register_model("net")
def build(classes):
    stem = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4)
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(64, classes))
"""
SPEC = {"model": "plugin/net", "norms": {"kind": "plugin/scale", "gain": 0.5}}


def restart_process():
    plugin_files._pinned_digests.clear()
    plugin_files._registrations_by_digest.clear()
    plugin_registration._process_registrations.clear()
    plugins._imported_digests.clear()
    sys.modules.pop("lab_gain", None)


@pytest.fixture
def add(home, tmp_path, monkeypatch):
    """Adds a source text, with the check in this process to save the import of PyTorch."""

    def add_source(source=SOURCE, name="mine.py", **options):
        (tmp_path / name).write_bytes(source if isinstance(source, bytes) else source.encode())
        return jsnorm.add_plugin(tmp_path / name, **options)

    monkeypatch.setattr(
        plugin_installation, "_run_check", lambda _, path: check_plugin_file(path, path.name)
    )
    yield add_source
    restart_process()


def list_names():
    return [(plugin.name, plugin.source) for plugin in jsnorm.list_plugins()]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 * self.weight * x", "2 * * x", "line 15: SyntaxError"),
        ("self.weight * x", "self.wieght * x", "line 15: AttributeError.*wieght"),
        ("(channels, 1, 1)", "(channels,)", r"line 15: RuntimeError.*\(4, 64, 6, 10\)"),
        ("import jsnorm", "import jsnorm, lab_missing", "line 4: ModuleNotFound.*only this file"),
        ("import jsnorm", "import jsnorm; raise SystemExit(2)", "line 4: SystemExit.*__main__"),
        ("return 2 *", "2 *", "line 7: .*input's shape, not NoneType"),
        ("weight * x", "weight * x.log()", "line 7: the output in training mode has NaN"),
        ("weight * x", "weight * (0 * x).sqrt()", "line 7: the gradient of the input has NaN"),
        ("2 * self.weight * x", "x.detach()", "line 7: the output has no gradient"),
        ("return 2", "self.average = self.average + x.mean(); return 2", "buffer average keeps"),
        ("gain=1.0", "gain", "line 7: .*missing a required argument: 'gain'"),
        ('register_norm("scale")', "register_norm", "line 7: register_norm takes a name"),
        ('"scale"', '"my/scale"', "line 7: the norm name 'my/scale'"),
        ('model("net")', 'norm("scale")', "line 18: .*already registered on line 7"),
        ("64, classes", "64, 3", r"line 18: with 10 classes.*not \(2, 3\)"),
        ("@jsnorm", "# @jsnorm", "registers nothing"),
    ],
)
def test_add_plugin_locates_mistake_and_keeps_stored_version(old, new, message, add):
    stored = add()
    with pytest.raises(InvalidInputError, match=f"^mine.py.*{message}"):
        add(SOURCE.replace(old, new))
    assert jsnorm.list_plugins() == stored


@pytest.mark.parametrize(
    "source",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n# Schr\xf6dinger\n{SOURCE}".encode("latin-1"),
        f"{SOURCE}\nif __name__ == '__main__':\n    raise SystemExit(1)",
    ],
)
def test_add_plugin_accepts_what_python_runs(source, add):
    add(source, "torch.py")
    assert jsnorm.make_norm("plugin/scale", 2, gain=3)(torch.ones(1, 2, 1, 1)).sum() == 12


def test_add_plugin_reports_norm_that_takes_only_sequences(add, caplog):
    add(SOURCE.replace("(channels, 1, 1)", "(channels, 1)"))
    assert "takes input of shape (4, 64, 12), but: mine.py, line 15" in caplog.text


def test_add_plugin_never_drops_a_name_without_replace(add):
    add()
    with pytest.raises(ConflictError, match="plugin/scale, which this file lacks"):
        add(SOURCE.replace('"scale"', '"other"'))
    with pytest.raises(ConflictError, match=r"mine\.py registers the model plugin/net too"):
        add(name="copy.py")
    add(name="copy.py", replace=True)
    assert list_names() == [("plugin/net", "copy.py"), ("plugin/scale", "copy.py")]


@pytest.mark.parametrize("name", ["mine.py", "mine", "scale", "plugin/net"])
def test_remove_plugin_makes_imported_name_unknown(name, add):
    add()
    jsnorm.make_norm("plugin/scale", 2)
    jsnorm.remove_plugin(name)
    with pytest.raises(NotInstalledError, match="installed: none"):
        jsnorm.make_norm("plugin/scale", 2)
    with pytest.raises(NotFoundError):
        jsnorm.remove_plugin(name)


def test_updated_file_runs_new_code_and_revert_reuses_old_run(add, run):
    add()
    plan = build_tiny_plan(SPEC)
    first = run(plan)
    assert run(plan).reused_from == 1
    add(SOURCE.replace("2 * self", "3 * self"))
    with pytest.raises(PluginChangedError):
        run(plan)
    restart_process()
    edited = run(plan)
    assert edited.reused_from is None
    assert edited.cells[0].metrics["nll"] != first.cells[0].metrics["nll"]
    add()
    restart_process()
    reverted = run(plan)
    assert reverted.reused_from
    assert reverted.cells == first.cells


def test_stored_adapter_runs_and_is_checked(add, run):
    source = f"""{SOURCE}

@jsnorm.register_adapter("train_mode")
def adapt(model):
    return model.train()
"""
    with pytest.raises(InvalidInputError, match="line 26: AttributeError"):
        add(source.replace("model.train", "model.trian"))
    add(source)
    outcome = run(build_tiny_plan({"evaluate.adapt": ["batch_stats", "plugin/train_mode"]}))
    built_in, plugin = outcome.cells[:2]
    assert (built_in.adapt, plugin.adapt) == ("batch_stats", "plugin/train_mode")
    assert plugin.metrics["nll"] != pytest.approx(run(build_tiny_plan()).cells[0].metrics["nll"])


def test_file_identity_includes_imported_user_module(add, run, tmp_path, monkeypatch):
    (tmp_path / "lab_gain.py").write_text("GAIN = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    add("from lab_gain import GAIN\n" + SOURCE.replace("2 * self", "GAIN * self"))
    run(build_tiny_plan(SPEC))
    (tmp_path / "lab_gain.py").write_text("GAIN = 30\n")
    restart_process()
    assert run(build_tiny_plan(SPEC)).reused_from is None


def test_other_host_runs_file_only_if_allowed(add, run, home, tmp_path, monkeypatch):
    marker = tmp_path / "executed"
    source = f"{SOURCE}open({str(marker)!r}, 'w').close()\n"
    add(source)
    marker.unlink()
    monkeypatch.setenv("JSNORM_ARTIFACT_URL", str(home / "artifacts"))
    monkeypatch.setenv("JSNORM_HOME", str(tmp_path / "other-host"))
    with pytest.raises(NotInstalledError, match="JSNORM_ALLOW_PLUGINS"):
        run(build_tiny_plan(SPEC))
    assert not any(plugin.allowed for plugin in jsnorm.list_plugins())
    assert not marker.exists()
    with monkeypatch.context() as patch:
        patch.setenv("JSNORM_ALLOW_PLUGINS", "1")
        assert run(build_tiny_plan(SPEC)).record.swapped == ["1"]
    assert marker.exists()
    add(source)
    assert run(build_tiny_plan(SPEC)).reused_from


def test_file_changed_in_store_is_not_run_on_adding_host(add):
    add()
    [file] = PluginStore().list_files()
    changed = file.model_copy(update={"source": b"raise AssertionError"})
    Artifacts(Settings()).write(file.key, changed.model_dump_json().encode())
    with pytest.raises(NotInstalledError, match="may not run here"):
        jsnorm.make_norm("plugin/scale", 2)


def test_names_from_remote_store_stay_inside_home(home, tmp_path):
    settings = Settings(artifact_url=f"memory://{tmp_path.name}/store", allow_plugins=True)
    filesystem("memory").pipe_file(f"{tmp_path.name}/store/../../outside", b"content")
    with pytest.raises(InvalidInputError, match="outside the store"):
        Artifacts(settings).get_local_path("../../outside")
    file = PluginFile(name="a.py", plugins={}, source=b"", added_at=datetime.now(UTC))
    record = file.model_dump_json().replace("a.py", "../a.py")
    Artifacts(settings).write(file.key, record.encode())
    assert PluginStore(settings).list_files() == []


def test_register_norm_works_in_this_process_and_can_be_repeated(add):
    for group_count in 1, 2:
        jsnorm.register_norm("grouped")(lambda channels, n=group_count: nn.GroupNorm(n, channels))
        model = nn.Sequential(nn.BatchNorm2d(4))
        jsnorm.replace_norms(model, "plugin/grouped")
        assert model[0].num_groups == group_count


@pytest.mark.slow
def test_plugins_commands_reach_running_worker(service, tmp_path):
    file = tmp_path / "live.py"
    (tmp_path / "neighbor.py").touch()
    file.write_text(f"import neighbor\n{SOURCE}")
    rejected = service.run_cli("plugins", "add", "live.py", cwd=tmp_path)
    assert (rejected.returncode, "live.py, line 1: ModuleNot" in rejected.stderr) == (2, True)
    spec, losses = create_tiny_spec(**SPEC, seeds=1), []
    for factor in "2", "3":
        file.write_text(SOURCE.replace("2 * self", f"{factor} * self"))
        assert "plugin/scale" in service.run_cli("plugins", "add", file).stdout
        losses.append(service.client.submit(spec).wait().results()["nll"][0])
    assert losses[0] != losses[1]
    assert [row["source"] for row in service.http.get("/api/v1/plugins").json()] == ["live.py"] * 2
    assert service.http.post("/api/v1/plugins", content=SOURCE).status_code == 405
    assert "live.py" in service.run_cli("plugins").stdout
    service.run_cli("plugins", "remove", "live.py", check=True)
    with pytest.raises(jsnorm.JsnormError, match="unknown model 'plugin/net'"):
        service.client.submit(spec).wait()
