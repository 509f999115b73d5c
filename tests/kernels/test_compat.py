"""Each private upstream name is removed in turn, and its substitute is checked.

PyTorch needs these names itself, so they are absent only while `_compat` is imported.
"""

import ast
import importlib.util
import pkgutil
import re
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.kernels import _compat, dispatch, self_check, validation
from jsnorm.kernels.self_check import get_fallbacks
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_matches_reference,
    create_random_input,
    create_random_layer,
    uses_fused_kernels,
)

pytestmark = pytest.mark.filterwarnings("ignore:jsnorm disabled the fast path")

CPU = torch.device("cpu")
SHAPE = 3, 5, 4, 6
TRACING_PATHS = [
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_get_tracing_state",
    "torch.autograd.forward_ad:_current_level",
]
BASE_CLASS_PATHS = {
    "BatchNormBase": "torch.nn.modules.batchnorm:_BatchNorm",
    "NormBase": "torch.nn.modules.batchnorm:_NormBase",
    "InstanceNormBase": "torch.nn.modules.instancenorm:_InstanceNorm",
    "DropoutBase": "torch.nn.modules.dropout:_DropoutNd",
}
GUARDS_PATH = "torch._C:_dynamo.guards.TensorGuards"


@pytest.fixture(autouse=True)
def _reset_fallbacks(monkeypatch):
    monkeypatch.setattr(self_check, "_failures", {})


def import_compat():
    module = importlib.util.module_from_spec(_compat.__spec__)
    _compat.__spec__.loader.exec_module(module)
    return module


def hide_path(monkeypatch, hidden_path):
    """Make the lookup fail. Attributes of C types and of `torch.ops` cannot be deleted."""
    resolve_name = pkgutil.resolve_name
    monkeypatch.setattr(
        pkgutil,
        "resolve_name",
        lambda path: resolve_name(path + "_renamed" if path == hidden_path else path),
    )


def import_compat_without(path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        hide_path(monkeypatch, path)
        compat = import_compat()
    assert list(get_fallbacks(CPU)) == [path.replace(":", ".")]
    return compat


def import_compat_without_module_attribute(name):
    initialize = nn.Module.__init__

    def initialize_without_attribute(module):
        initialize(module)
        del vars(module)[name]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(nn.Module, "__init__", initialize_without_attribute)
        compat = import_compat()
    assert list(get_fallbacks(CPU)) == [f"Module.{name}"]
    return compat


def test_compat_resolves_every_name_in_installed_versions():
    assert import_compat().has_cpu_kernels()
    assert get_fallbacks(CPU) == {}


def test_compat_is_only_user_of_private_apis():
    pattern = re.compile(
        r"^(torch|numba|triton)[\w.]*\._(?!_)|^numba\.core\b|^torch\.ops\.mkldnn"
        r"|\.(_modules|_forward_hooks|_forward_pre_hooks|_conv_forward|_cdata)$"
    )
    uses = []
    for path in Path(jsnorm.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "_compat.py" else ():
            match node:
                case ast.ImportFrom():
                    names = [f"{node.module}.{alias.name}" for alias in node.names]
                case ast.Import():
                    names = [alias.name for alias in node.names]
                case ast.Attribute():
                    names = [ast.unparse(node)]
                case _:
                    names = []
            uses += [f"{path.name}: {name}" for name in names if pattern.search(name)]
    assert uses == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paths", "is_fused"),
    [
        ([GUARDS_PATH, "torch._C:_has_storage", *BASE_CLASS_PATHS.values()], True),
        (TRACING_PATHS, False),
    ],
    ids=["tensors_and_classes", "tracing"],
)
def test_layers_import_and_match_reference_without_private_names(paths, is_fused):
    script = f"""
import pkgutil, pytest, torch
with pytest.MonkeyPatch.context() as monkeypatch:
    for path in {paths}:
        owner, _, name = path.replace(":", ".").rpartition(".")
        monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    from jsnorm.kernels import _compat
    from jsnorm import DynamicTanh, JSBatchNorm2d, JSLayerNorm, RLayerNorm
from jsnorm.kernels.self_check import get_fallbacks
from tests.kernels.test_compat import assert_layers_match_reference
assert_layers_match_reference({is_fused})
assert len(get_fallbacks(torch.device("cpu"))) == {len(paths)}
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def assert_layers_match_reference(is_fused):
    for kind in FUSED_KINDS:
        layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE)
        assert_matches_reference(layer, x)
        assert uses_fused_kernels(layer, x) == is_fused


@pytest.mark.parametrize("path", _compat._NUMBA_PATHS)
def test_layers_use_reference_without_numba_name(path, monkeypatch):
    hide_path(monkeypatch, path)
    monkeypatch.setattr(validation, "has_cpu_kernels", import_compat().has_cpu_kernels)
    dispatch._get_guarded_kernels.cache_clear()
    assert_layers_match_reference(is_fused=False)
    assert list(get_fallbacks(CPU)) == ["cpu_kernels"]


@pytest.mark.parametrize("path", TRACING_PATHS)
def test_is_traced_is_true_without_detector(path):
    assert not _compat.is_traced()
    assert import_compat_without(path).is_traced()


@pytest.mark.parametrize(("name", "path"), BASE_CLASS_PATHS.items())
def test_base_class_substitute_matches_same_modules(name, path):
    modules = [
        *(norm(4) for norm in (nn.BatchNorm1d, nn.SyncBatchNorm, jsnorm.JSBatchNorm2d)),
        *(norm(4) for norm in (nn.InstanceNorm1d, nn.InstanceNorm3d, nn.LayerNorm)),
        *(layer() for layer in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.ReLU)),
    ]
    substitute = getattr(import_compat_without(path), name)
    expected = [isinstance(module, pkgutil.resolve_name(path)) for module in modules]
    assert [isinstance(module, substitute) for module in modules] == expected


def test_create_tensor_guard_returns_none_without_tensor_guards():
    assert import_compat_without(GUARDS_PATH).create_tensor_guard([torch.ones(2)]) is None


def test_layers_stay_fused_after_tensor_guards_signature_changes(monkeypatch):
    monkeypatch.setattr(_compat, "_TensorGuards", lambda *tensors: None)
    dispatch._get_guarded_kernels.cache_clear()
    assert_layers_match_reference(is_fused=True)
    assert "TypeError" in get_fallbacks(CPU)["torch._C._dynamo.guards.TensorGuards"]


def test_get_child_modules_substitute_lists_shared_children():
    shared = nn.Sequential(nn.ReLU())
    for compat in _compat, import_compat_without_module_attribute("_modules"):
        assert compat.get_child_modules(nn.Sequential(shared, shared)) == {"0": shared, "1": shared}


@pytest.mark.parametrize("name", ["_forward_hooks", "_forward_pre_hooks"])
def test_has_forward_hooks_is_true_without_hook_dict(name):
    assert not _compat.has_forward_hooks(nn.ReLU())
    assert import_compat_without_module_attribute(name).has_forward_hooks(nn.ReLU())


def test_apply_convolution_substitute_matches_conv2d():
    compat = import_compat_without("torch.nn:Conv2d._conv_forward")
    conv, other = (nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect") for _ in range(2))
    x = torch.randn(1, 2, 5, 5)
    expected = conv(x)
    with compat.override_convolution(conv, lambda *_: None):
        assert torch.equal(compat.apply_convolution(conv, x, other.weight, other.bias), other(x))
        assert torch.equal(conv(x), expected)


def test_get_native_apply_falls_back_to_public_apply(monkeypatch):
    class Function:
        pass

    class Double(Function):
        apply = staticmethod(lambda x: 2 * x)

    monkeypatch.setattr(torch.autograd, "Function", Function)
    assert _compat.get_native_apply(Double)(3) == 6
    assert list(get_fallbacks(CPU)) == ["super.apply"]


def test_get_operator_arguments_substitute_names_arguments(monkeypatch):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    node = graph.call_function(torch.ops.aten.dropout.default, (x, 0.5, True))
    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.aten.relu, "default", SimpleNamespace())
        substitute = import_compat()
    assert list(get_fallbacks(CPU)) == ["SimpleNamespace._schema"]
    for compat in _compat, substitute:
        assert compat.get_operator_arguments(node) == {"input": x, "p": 0.5, "train": True}
        assert compat.get_operator_arguments(x) == {}


def test_has_storage_substitute_rejects_batched_tensor():
    has_storage, flags = import_compat_without("torch._C:_has_storage").has_storage, []
    torch.vmap(lambda row: flags.append(has_storage(row)) or row)(torch.ones(2, 2))
    assert [*flags, has_storage(torch.ones(2))] == [False, True]


def test_is_zero_tensor_substitute_detects_symbolic_zero():
    is_zero_tensor = import_compat_without("torch:Tensor._is_zerotensor").is_zero_tensor
    assert is_zero_tensor(torch._efficientzerotensor(3))
    assert not is_zero_tensor(torch.zeros(3))


def test_copy_tensors_substitute_converts_dtype():
    destination = torch.zeros(2, dtype=torch.bfloat16)
    import_compat_without("torch:_foreach_copy_").copy_tensors([destination], [torch.ones(2)])
    assert destination.tolist() == [1, 1]


def test_get_storage_id_substitute_identifies_views():
    get_storage_id = import_compat_without("torch:UntypedStorage._cdata").get_storage_id
    x, other = torch.ones(4), torch.ones(4)
    assert get_storage_id(x[2:]) == get_storage_id(x) != get_storage_id(other)


def test_tree_map_substitute_preserves_containers():
    compat, pair = import_compat_without("torch.utils._pytree:tree_map"), namedtuple("Pair", "a b")
    tree = {"x": [1, (2,)], "y": pair(3, "text")}
    assert compat.tree_map_only(int, str, tree) == {"x": ["1", ("2",)], "y": pair("3", "text")}
    assert compat.tree_map(max, [1, (5,)], [2, (3,)]) == [2, (5,)]


def test_tree_leaves_substitute_lists_nested_values():
    compat = import_compat_without("torch.utils._pytree:tree_leaves")
    assert compat.tree_leaves(([1, 2], {"x": (3, None)})) == [1, 2, 3, None]


@pytest.mark.parametrize(
    "path",
    [
        "torch.backends:_get_fp32_precision_state",
        "torch.backends:_set_fp32_precision_state",
        "torch._C:_set_cudnn_allow_tf32",
    ],
)
def test_use_ieee_float32_substitute_restores_precision(path):
    compat, backends = import_compat_without(path), torch.backends
    with _compat.use_ieee_float32():  # Restores the exact settings for other tests.
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = True
        with compat.use_ieee_float32():
            assert not backends.cudnn.allow_tf32
            assert backends.cuda.matmul.fp32_precision == "ieee"
        assert backends.cudnn.allow_tf32
        assert backends.cuda.matmul.allow_tf32


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "name",
    [
        "_reorder_convolution_weight",
        "_convolution_pointwise.default",
        "_convolution_pointwise.binary",
        "_linear_pointwise.default",
    ],
)
def test_onednn_is_disabled_without_operator(name):
    assert not import_compat_without(f"torch:ops.mkldnn.{name}").HAS_ONEDNN_OPERATORS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["_cuda_getDevice", "_cuda_getCurrentRawStream"])
def test_cuda_substitutes_return_current_device_and_stream(name):
    compat, stream = import_compat_without(f"torch._C:{name}"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert compat.get_cuda_stream_handle(compat.get_cuda_device_index()) == stream.cuda_stream
