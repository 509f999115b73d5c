"""`jsnorm.evaluate` on models that are wrapped, exported, stateful or have custom layers."""

import threading
import weakref
from copy import deepcopy
from functools import partial, wraps
from types import FunctionType, MethodType

import pytest
import torch
from torch import nn

import jsnorm
from jsnorm.core.errors import InvalidInputError
from tests.support.user_layers import ChannelGain, GainNorm, MyBN, MyNorm, Standardize

ADAPTATIONS = ["none", "batch_stats", "tent"]
OPTIONS = {"images": (0, 50), "adapt_batch_size": 20, "tent_lr": 0.05, "name": "model"}


class Network(nn.Module):
    def __init__(self, norm_type=nn.BatchNorm2d):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv2d(3, 8, 5, 4), nn.Linear(392, 10)
        self.norm, self.dropout = norm_type(8), nn.Dropout()

    def forward(self, x):
        return self.head(self.dropout(self.norm(self.conv(x)).relu().flatten(1)))


def evaluate(model, adapt=ADAPTATIONS, **options):
    return jsnorm.evaluate(model, "digits", "contrast", 3, adapt=adapt, **OPTIONS | options)


def assert_same_scores(actual, expected):
    assert actual.method.tolist() == expected.method.tolist()
    assert actual.correct.tolist() == expected.correct.tolist()
    assert actual.nll.tolist() == pytest.approx(expected.nll.tolist(), rel=1e-5)


def assert_unchanged(model, expected):
    for actual_values, expected_values in zip(
        model.state_dict().values(), expected.state_dict().values(), strict=True
    ):
        assert torch.equal(actual_values, expected_values)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert all(module.training for module in model.modules())


def load_images(corruption="clean", severity=0, image_count=50):
    suite = jsnorm.Suite("digits")
    images = torch.tensor(suite.images("test", corruption, severity, 0, image_count))
    labels = torch.tensor(suite.labels("test", 0, image_count))
    return images.permute(0, 3, 1, 2).contiguous() / 255, labels


def wrap_with_compile(model):
    model.forward = torch.compile(model.forward, backend="eager")


def wrap_with_compiled_module(model):
    model.norm = torch.compile(model.norm, backend="eager")


def wrap_with_closure(model):
    forward = model.forward
    model.forward = wraps(forward)(lambda x: forward(x))


def wrap_with_default_argument(model):
    model.forward = lambda x, forward=model.forward: forward(x)


def wrap_with_global(model):
    code = (lambda x: original_forward(x)).__code__  # noqa: F821
    model.forward = FunctionType(code, {"original_forward": model.forward})


def wrap_with_decorator(model):
    model.norm.forward = torch.autocast("cpu", enabled=False)(model.norm.forward)


def wrap_with_partial(model):
    forward = model.forward
    model.forward = partial(lambda x, gain: gain * forward(x), gain=1)


def wrap_with_bound_method(model):
    forward = model.forward
    model.forward = MethodType(lambda self, x: forward(x), model)


def wrap_with_hook(model):
    layers = {"norm": model.norm}
    model.norm = nn.Identity()
    model.side_norm = layers["norm"]
    model.conv.register_forward_hook(lambda module, inputs, output: layers["norm"](output))


def wrap_with_weak_reference(model):
    reference = weakref.ref(model)
    model.forward = lambda x: Network.forward(reference(), x)


def wrap_with_shallow_deepcopy(model):
    model.__class__ = type("Singleton", (Network,), {"__deepcopy__": lambda self, memo: self})


def wrap_with_unpicklable_state(model):
    model.resources = {"lock": threading.Lock(), "outputs": [model.head.bias * 2]}
    wrap_with_closure(model)


WRAPPERS = [value for name, value in dict(globals()).items() if name.startswith("wrap_with_")]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_evaluate_adapts_wrapped_model(wrap):
    model = Network()
    wrap(model)
    assert_same_scores(evaluate(model), evaluate(Network()))
    assert_unchanged(model, Network())


@pytest.mark.parametrize("access", ["module", "tensor"])
def test_evaluate_rejects_adaptation_of_dependent_copy(access):
    class Dependent(Network):
        def forward(self, x):
            if access == "module":
                return self.head(model.norm(self.conv(x)).relu().flatten(1))
            return super().forward(x) + 0 * model.norm.weight.sum()

    model = Dependent()
    with pytest.raises(InvalidInputError, match=f"original's {access} 'norm"):
        evaluate(model, "tent")
    assert_same_scores(evaluate(model, "none"), evaluate(Network(), "none"))
    assert_unchanged(model, Network())


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("capture", [lambda n: n.forward, lambda n: lambda x: n(x)])
def test_evaluate_adapts_unregistered_network(capture):
    network = Network()
    assert_same_scores(evaluate(Lambda(capture(network))), evaluate(Network()))
    assert_unchanged(network, Network())


def test_evaluate_rejects_adaptation_if_forward_calls_eval():
    class AlwaysEval(Network):
        def forward(self, x):
            return Network.forward(self.eval(), x)

    with pytest.raises(InvalidInputError, match="'norm' in training mode"):
        evaluate(AlwaysEval(), "batch_stats")


def test_evaluate_calls_eval_on_copy_only():
    class Merging(Network):
        def train(self, mode=True):
            if self.training and not mode:
                self.head.bias.data += 1
            return super().train(mode)

    model = Merging()
    assert_same_scores(evaluate(model), evaluate(Network()))
    assert_unchanged(model, Network())


@pytest.mark.parametrize("norm_type", [MyBN, MyNorm])
def test_evaluate_adapts_custom_batch_norm(norm_type):
    table = evaluate(Network(norm_type))
    assert_same_scores(table, evaluate(Network()))
    assert table.attrs["adapted_layers"] == {"batch_stats": ["norm"], "tent": ["norm"]}


def test_evaluate_adapts_batch_norm_inlined_in_block():
    class Block(MyBN):
        def __init__(self, channels):
            super().__init__(channels)
            self.projection = nn.Conv2d(channels, channels, 1, bias=False)
            nn.init.dirac_(self.projection.weight)

        def forward(self, x):
            return super().forward(self.projection(x))

    assert_same_scores(evaluate(Network(Block)), evaluate(Network()))


def test_evaluate_adapts_custom_layer_norm_with_tent_only():
    assert evaluate(Network(Standardize)).attrs["adapted_layers"] == {"tent": ["norm"]}


@pytest.mark.parametrize("layer_type", [ChannelGain, GainNorm])
def test_evaluate_does_not_adapt_layer_named_like_norm(layer_type):
    with pytest.raises(InvalidInputError, match="has none"):
        evaluate(Network(layer_type), "tent")


def test_evaluate_keeps_random_training_modules_off():
    class Mixing(nn.Module):
        def forward(self, x):
            return x.lerp(x.roll(1, 0), torch.rand(())) if self.training else x

    model = Network(lambda channels: nn.Sequential(nn.BatchNorm2d(channels), Mixing()))
    assert_same_scores(evaluate(model), evaluate(Network()))


@pytest.mark.parametrize("norm_type", [nn.BatchNorm2d, MyNorm])
def test_evaluate_lists_batch_stats_for_collapsed_model(norm_type):
    model = Network(norm_type)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert evaluate(model).adapt.tolist() == ADAPTATIONS * 2


class SelfUpdating(Network):
    """Subtracts a moving average of its own logits."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.history, self.image_count = storage, [], 0
        self.register_buffer("average", torch.zeros(10))

    def forward(self, x):
        logits = super().forward(x) - self.average - sum(self.history)
        logits = logits + self.image_count / 50 * torch.arange(10)
        if self.storage == "buffer" or (self.storage == "conditional" and x.mean() < 0.45):
            self.average += logits.mean(0).detach()
        elif self.storage == "parameter":
            self.head.bias.data -= logits.mean(0).detach()
        elif self.storage == "list":
            self.history.append(logits.mean(0).detach())
        elif self.storage == "integer":
            self.image_count += len(x)
        return logits


@pytest.mark.parametrize("storage", ["buffer", "conditional", "parameter", "list", "integer"])
def test_evaluate_runs_self_updating_model_once_per_cell(storage):
    model = SelfUpdating(storage)
    table = evaluate(model, "none")
    for row in table.itertuples():
        (x, labels), reference = load_images(row.corruption, row.severity), deepcopy(model).eval()
        logits = torch.cat([reference(batch) for batch in x.split(20)])
        assert row.nll == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), 1e-5)
    assert_unchanged(model, SelfUpdating(storage))
    assert (model.history, model.image_count) == ([], 0)


def test_evaluate_runs_users_own_tent_wrapper():
    class Tent(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = Network(partial(nn.BatchNorm2d, track_running_stats=False))
            self.optimizer = torch.optim.Adam(self.network.norm.parameters(), 0.05)

        @torch.enable_grad()
        def forward(self, x):
            logits = self.network(x)
            torch.distributions.Categorical(logits=logits).entropy().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return logits

    model = Tent()
    expected = evaluate(Network(), "tent").assign(method="model")
    assert_same_scores(evaluate(model, "none"), expected)
    assert_unchanged(model, Tent())
    assert not model.optimizer.state


def export_model(model, batch_dimension=None):
    shapes = batch_dimension and ({0: batch_dimension},)
    return torch.export.export(model, (torch.rand(6, 3, 32, 32),), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "variant", ["static", "bounded", "dynamic", "program", "nested", "copied", "unflatten"]
)
def test_evaluate_scores_exported_module(variant):
    dimensions = {"bounded": torch.export.Dim("n", min=5, max=9), "dynamic": torch.export.Dim("n")}
    program = export_model(Network().eval(), dimensions.get(variant))
    model = program if variant == "program" else program.module()
    model = nn.Sequential(model) if variant == "nested" else model
    model = deepcopy(model) if variant == "copied" else model
    model = torch.export.unflatten(program) if variant == "unflatten" else model
    assert_same_scores(evaluate(model, "none"), evaluate(Network(), "none"))
    for adaptation in "batch_stats", "tent":
        with pytest.raises(InvalidInputError, match=r"torch\.export"):
            evaluate(model, adaptation)


def test_evaluate_rejects_module_exported_in_training_mode():
    with pytest.raises(InvalidInputError, match="exported in training mode"):
        evaluate(export_model(Network()).module(), "none")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluate_rejects_tent_without_gradients(context):
    class Frozen(Network):
        forward = context()(Network.forward)

    with pytest.raises(InvalidInputError, match="tent needs gradients"):
        evaluate(Frozen(), "tent")
    assert_same_scores(evaluate(Frozen(), "batch_stats"), evaluate(Network(), "batch_stats"))


def test_evaluate_warns_about_layers_without_tent_gradient():
    class Frozen(Network):
        forward = torch.no_grad()(Network.forward)

    with pytest.warns(UserWarning, match=r"tent does not update 0\.norm:"):
        evaluate(nn.Sequential(Frozen(), nn.LayerNorm(10)), "tent")


@pytest.mark.parametrize("backend", [torch.backends.cudnn, torch.backends.mkldnn])
def test_evaluate_allows_backend_flags(backend):
    class Flagged(Network):
        def forward(self, x):
            with backend.flags(enabled=True):
                return super().forward(x)

    assert_same_scores(evaluate(Flagged()), evaluate(Network()))
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("norm_type", [nn.BatchNorm2d, jsnorm.JSBatchNorm2d, MyBN])
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.3, 1), (-0.3, 0.3), (0.3, 0.1)])
def test_evaluate_warns_about_wrong_input_statistics(norm_type, mean, std):
    model, (x, _) = Network(norm_type), load_images(image_count=500)
    for batch in ((x - 0.3) / 0.3).split(10):
        model(batch)
    assert evaluate(model, "none", mean=0.3, std=0.3).attrs["warnings"] == []
    with pytest.warns(UserWarning, match="first norm layer, norm, disagree") as caught:
        table = evaluate(model, "none", mean=mean, std=std)
    assert table.attrs["warnings"] == [str(caught[0].message)]


@pytest.mark.parametrize("has_hook", [False, True])
def test_evaluate_shares_weights_only_without_user_code(has_hook, monkeypatch):
    def halve_weight(layer, _):
        layer.weight.data.mul_(0.5)

    model = nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(256, 10)
    )
    if has_hook:
        model[3].register_forward_pre_hook(halve_weight)
    expected, addresses, linear = deepcopy(model.state_dict()), set(), nn.functional.linear

    def record_weight(x, weight, bias):
        addresses.add(weight.data_ptr())
        return linear(x, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", record_weight)
    jsnorm.evaluate(model, "digits", "clean", images=(0, 20), adapt=["none", "tent"])
    assert (model[3].weight.data_ptr() in addresses) != has_hook
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
