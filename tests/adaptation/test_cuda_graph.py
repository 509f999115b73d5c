import pytest
import torch

from jsnorm.adaptation import cuda_graph
from jsnorm.adaptation.base import SourceModel, create_adapter
from jsnorm.kernels.self_check import collect_fallbacks
from jsnorm.models.options import ModelOptions
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.tasks.image_classification.task import ImageClassification
from jsnorm.training.cuda_graphs import use_device


def create_adapters(name, device):
    torch.manual_seed(0)
    task = ImageClassification((16, 16, 3), 10)
    model = task.build_model("simple_cnn", ModelOptions()).to(device).eval()
    arguments = name, SourceModel(model, task), EvaluateSpec(tent_lr=0.05)
    return cuda_graph.ReplayedAdapter(create_adapter(*arguments)), create_adapter(*arguments)


def predict_episodes(adapter, device):
    logits, generator = [], torch.Generator().manual_seed(0)
    for _ in range(2):
        adapter.reset_state()
        for batch_size in 4, 4, 3, 4:
            inputs = torch.rand(batch_size, 3, 16, 16, generator=generator).to(device)
            logits.append(adapter.predict_and_update(inputs))
    return torch.cat(logits)


@pytest.mark.parametrize("name", ["batch_stats", "batch_stats(prior=16)", "tent"])
def test_replayed_adapter_equals_eager_adapter(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if device.type == "cpu":  # Tests the handling of the state, without a graph.
        monkeypatch.setattr(cuda_graph, "GraphedStep", lambda step: step)
    with use_device(device), collect_fallbacks() as fallbacks:
        actual, expected = (predict_episodes(a, device) for a in create_adapters(name, device))
        torch.testing.assert_close(actual, expected)
    assert fallbacks == {}


@pytest.mark.parametrize("fault", ["no replay", "no update"])
def test_faulty_graph_falls_back_on_record(fault, monkeypatch):
    device = torch.device("cpu")
    replayed, eager = create_adapters("tent", device)

    def create_faulty_graph(step):
        def replay(inputs):
            if fault == "no update":
                values = replayed._copy_state()
                step(inputs)
                replayed._load_state(values)

        calls = iter([step])
        return lambda inputs: next(calls, replay)(inputs)

    monkeypatch.setattr(cuda_graph, "GraphedStep", create_faulty_graph)
    with collect_fallbacks() as fallbacks:
        assert torch.equal(predict_episodes(replayed, device), predict_episodes(eager, device))
    assert list(fallbacks) == ["adaptation_graph"]
