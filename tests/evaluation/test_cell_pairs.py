"""Two cells adapted at once, against each cell alone on one thread."""

import threading
from concurrent.futures import CancelledError

import pandas as pd
import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.adaptation.tent import TentAdapter
from jsnorm.evaluation import cell_pairs
from jsnorm.evaluation.stream_runner import StreamRunner
from jsnorm.evaluation.threads import run_concurrently
from tests.support.threads import use_torch_threads

ADAPTERS = [
    *("none", "batch_stats", {"kind": "batch_stats", "prior": 16}, "tent"),
    {"kind": "eta", "entropy_limit": 1},
    {"kind": "sar", "entropy_limit": 1, "reset_threshold": 3},
]


@pytest.fixture
def concurrent_cells(monkeypatch):
    """The cells that were adapted outside the main thread."""
    cells, adapt_chunks = [], StreamRunner.adapt_chunks

    def record_cell(self, adapter, cell, *arguments):
        if threading.current_thread() is not threading.main_thread():
            cells.append(cell)
        return adapt_chunks(self, adapter, cell, *arguments)

    monkeypatch.setattr(StreamRunner, "adapt_chunks", record_cell)
    monkeypatch.setattr(cell_pairs, "MIN_SAMPLE_COUNT", 1)
    return cells


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 10)),
    )


def evaluate_network(network, thread_count=2, **options):
    options = {"adapt": "tent", "adapt_batch_size": 8, "tent_lr": 0.05} | options
    with use_torch_threads(thread_count):
        try:
            return jsnorm.evaluate(
                network, "digits", ["contrast", "fog"], [1, 5], images=(0, 40), **options
            )
        finally:
            assert torch.get_num_threads() == thread_count


@pytest.mark.filterwarnings("ignore:.*restored the source weights")
def test_paired_cells_match_single_cells(concurrent_cells):
    options = {"adapt": ADAPTERS, "stream": "shuffled"}
    expected = evaluate_network(create_network(), 1, **options)
    assert not concurrent_cells
    actual = evaluate_network(create_network(), **options)
    # Of five cells, the last has no partner.
    assert [cell[:2] for cell in concurrent_cells] == [("contrast", 1)] * 5 + [("fog", 1)] * 5
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)
    assert actual.attrs == expected.attrs
    assert all(trace["reset_count"] for c, trace in actual.attrs["traces"].items() if "sar" in c)


def test_continual_stream_is_not_paired(concurrent_cells):
    evaluate_network(create_network(), stream={"reset": "never"})
    assert not concurrent_cells


def test_user_hooks_run_in_calling_thread(concurrent_cells):
    network, threads = create_network(), set()
    network[2].register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    evaluate_network(network)
    assert threads == {threading.main_thread()}
    assert not concurrent_cells


def test_error_in_second_cell_reaches_caller(concurrent_cells, monkeypatch):
    predict_and_update = TentAdapter.predict_and_update

    def fail_in_second_thread(self, inputs):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError("in the second cell")
        return predict_and_update(self, inputs)

    monkeypatch.setattr(TentAdapter, "predict_and_update", fail_in_second_thread)
    with pytest.raises(MemoryError, match="in the second cell"):
        evaluate_network(create_network())
    assert len(concurrent_cells) == 1


def test_interrupt_stops_concurrent_function():
    has_started = threading.Event()

    def report_until_cancelled(progress_callback):
        while True:
            has_started.set()
            progress_callback(0, "Adapting")

    with use_torch_threads(2):
        with pytest.raises(KeyboardInterrupt), run_concurrently(report_until_cancelled) as future:  # noqa: PT012
            has_started.wait()
            raise KeyboardInterrupt
        assert torch.get_num_threads() == 2
    assert isinstance(future.exception(0), CancelledError)
