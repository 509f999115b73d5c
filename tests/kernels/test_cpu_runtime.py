import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jsnorm
from tests.kernels.cases import (
    create_random_layer,
)

SHAPE = 3, 19, 6, 5


@pytest.mark.slow
def test_new_process_imports_lazily_and_uses_cached_kernels():
    layer, x = create_random_layer("js_batch", SHAPE), torch.randn(SHAPE)
    layer(x)
    script = """
import sys, jsnorm, jsnorm.layers.catalog
assert "torch" not in sys.modules
import torch
layer = jsnorm.JSBatchNorm2d(4)
assert not {"numba", "fastapi", "celery", "sqlalchemy"} & set(sys.modules)
layer(torch.randn(2, 4, 3, 3))
from jsnorm.kernels.cpu.james_stein import _run_forward
assert _run_forward.stats.cache_hits and not _run_forward.stats.cache_misses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_compile_kernel_works_without_writable_cache_directory(tmp_path):
    package = tmp_path / "jsnorm"
    shutil.copytree(
        Path(jsnorm.__file__).parent, package, ignore=shutil.ignore_patterns("*cache*__")
    )
    # A regular file in a directory's place is unwritable even for root, unlike a permission mask.
    blocked = package / "kernels" / "cpu" / "__pycache__"
    blocked.touch()
    variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    script = """
import torch, jsnorm
x = torch.randn(2, 4, 3)
y = jsnorm.DynamicTanh(4)(x)
torch.testing.assert_close(y, torch.tanh(x / 2))
from jsnorm.kernels.cpu.dynamic_tanh import _run_forward
assert _run_forward.signatures and _run_forward.stats.cache_path is None
"""
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
