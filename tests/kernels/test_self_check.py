from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jsnorm import make_norm
from jsnorm.kernels import dispatch, self_check
from jsnorm.kernels.self_check import (
    collect_fallbacks,
    disable_fast_path,
    get_fallbacks,
    record_fallback,
    require_close,
    verify_fast_path,
)
from jsnorm.runs.warm_up import check_fast_paths
from jsnorm.training.gpu_layers import verify_batched_weights
from jsnorm.training.sampler import verify_resident_images
from tests.kernels.cases import assert_matches_reference

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _reset_results(monkeypatch):
    monkeypatch.setattr(self_check, "_failures", {})
    yield
    dispatch._create_kernels.cache_clear()
    dispatch._get_guarded_kernels.cache_clear()


def test_verify_fast_path_checks_once_outside_the_callers_modes():
    modes = []

    def check(_):
        modes.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    with torch.inference_mode(), torch.autocast("cpu"):
        assert verify_fast_path("path", CPU, check)
        assert verify_fast_path("path", CPU, check)
    assert modes == [(True, False)]
    assert get_fallbacks(CPU) == {}


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_verify_fast_path_records_a_mismatch(factor):
    def check(_):
        require_close([torch.ones(4) * factor], [torch.ones(4)], torch.float32)

    with pytest.warns(RuntimeWarning, match="disabled the fast path 'path'"):
        assert not verify_fast_path("path", CPU, check)
    assert "relative error" in get_fallbacks(CPU)["path"]


def test_verify_fast_path_retries_after_out_of_memory():
    def check(_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        verify_fast_path("path", CPU, check)
    assert verify_fast_path("path", CPU, lambda _: None)


def test_record_fallback_is_limited_to_its_block():
    record_fallback("before", "outside any block")
    with collect_fallbacks() as fallbacks:
        record_fallback("path", ValueError("first"))
        record_fallback("path", "second")
        assert get_fallbacks(CPU) == fallbacks == {"path": "ValueError: first"}
    assert get_fallbacks(CPU) == {}
    with collect_fallbacks():
        assert get_fallbacks(CPU) == {}


def test_record_fallback_is_limited_to_its_thread():
    def run_other_model():
        with collect_fallbacks():
            record_fallback("other", "reason")
            return get_fallbacks(CPU)

    with collect_fallbacks(), ThreadPoolExecutor(1) as executor:
        record_fallback("path", "reason")
        assert executor.submit(run_other_model).result() == {"other": "reason"}
        assert get_fallbacks(CPU) == {"path": "reason"}


def test_disable_fast_path_warns_once_and_persists():
    with pytest.warns(RuntimeWarning) as caught, collect_fallbacks():  # noqa: PT031
        disable_fast_path("everywhere", "first")
        disable_fast_path("everywhere", "second")
        disable_fast_path("cpu_only", "reason", CPU)
    assert len(caught) == 2
    assert get_fallbacks(CPU) == {"everywhere": "first", "cpu_only": "reason"}
    assert get_fallbacks(torch.device("meta")) == {"everywhere": "first"}


@pytest.mark.parametrize("verify", [verify_batched_weights, verify_resident_images])
def test_training_check_passes_without_advancing_generator(verify):
    state = torch.get_rng_state()
    assert verify(CPU)
    assert torch.equal(torch.get_rng_state(), state)


@needs_gpu
def test_check_fast_paths_accepts_every_path():
    assert check_fast_paths(torch.device("cuda")) == {}
    assert len(self_check._failures) == 16


@needs_gpu
def test_layer_falls_back_when_its_kernel_is_wrong(monkeypatch):
    module = dispatch.load_kernel_module("dynamic_tanh", True)
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *args: (forward(*args)[0] * 1.01, None))
    dispatch._create_kernels.cache_clear()
    dispatch._get_guarded_kernels.cache_clear()
    with pytest.warns(RuntimeWarning, match="dynamic_tanh"):
        assert_matches_reference(make_norm("dyt", 4).cuda(), torch.randn(2, 4, 3, 3).cuda())
    assert list(get_fallbacks(torch.device("cuda"))) == ["dynamic_tanh"]
