"""A user's adapter, in each form that `register_adapter` accepts."""

import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.adaptation.plugin import check_adapter
from jsnorm.adaptation.tent import TentAdapter
from jsnorm.core.errors import InvalidInputError, JsnormError

OPTIONS = {"images": (0, 24), "adapt_batch_size": 8, "stream": {"reset": "never"}}


class OwnTent:
    def __init__(self, model, lr=0.001):
        norms = [module.train() for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        self.model = model
        self.optimizer = torch.optim.Adam([*norm.parameters() for norm in norms], lr)

    def predict_and_update(self, inputs):
        logits = self.model(inputs)
        self.optimizer.zero_grad()
        torch.distributions.Categorical(logits=logits).entropy().mean().backward()
        self.optimizer.step()
        return logits


class DerivedTent(TentAdapter):
    def reset_state(self):
        self.options = {"optimizer": "adam", "steps": 1, "lr": 0.001} | self.options
        super().reset_state()


def create_tent(model, lr=0.001):
    return OwnTent(model, lr).predict_and_update


@pytest.mark.parametrize("builder", [OwnTent, DerivedTent, create_tent])
def test_plugin_adapter_equals_the_built_in_one(trained_network, builder):
    jsnorm.register_adapter(builder.__name__)(builder)
    adapt = [{"kind": kind, "lr": 0.05} for kind in ("tent", f"plugin/{builder.__name__}")]
    table = jsnorm.evaluate(trained_network, "digits", "noise", 3, adapt=adapt, **OPTIONS)
    expected, actual = (rows.nll.tolist() for _, rows in table.groupby("adapt", sort=False))
    assert actual == pytest.approx(expected, 1e-3)


def create_leaking_adapter(model, history=[]):  # noqa: B006
    return lambda inputs: history.append(0) or model(inputs) * len(history)


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (create_leaking_adapter, "predicts differently after a reset"),
        (lambda model: None, "must return a callable"),
        (lambda model, rate: model, "missing a required argument: 'rate'"),
        (lambda model: lambda inputs: model(inputs).argmax(1), "shape"),
        (lambda model: lambda inputs: model(inputs) / 0, "not finite"),
    ],
)
def test_check_adapter_names_the_fault(builder, message):
    with pytest.raises(InvalidInputError, match=message):
        check_adapter("plugin/faulty", builder)


def test_check_adapter_accepts_a_random_adapter_and_keeps_the_random_state():
    state = torch.get_rng_state()
    check_adapter("plugin/noisy", lambda model: lambda x: model(x + torch.rand_like(x)))
    assert torch.equal(torch.get_rng_state(), state)


def test_unknown_plugin_adapter_is_rejected(trained_network):
    with pytest.raises(JsnormError, match="unknown adapter 'plugin/absent'"):
        jsnorm.evaluate(trained_network, "digits", "clean", adapt="plugin/absent")
