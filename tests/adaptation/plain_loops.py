"""Each method as a plain loop over `torch.optim`, sharing no code with the adapters."""

import math
from copy import deepcopy

import torch
from torch import nn
from torch.distributions import Categorical

NORM_TYPES = nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm


def configure_model(source):
    model, parameters = deepcopy(source).eval().requires_grad_(False), []
    for module in model.modules():
        if isinstance(module, NORM_TYPES):
            module.running_mean = module.running_var = None
            parameters += module.requires_grad_().parameters()
    return model, parameters


def create_optimizer(parameters, name, lr):
    return (
        torch.optim.Adam(parameters, lr) if name == "adam" else torch.optim.SGD(parameters, lr, 0.9)
    )


def compute_entropy(logits):
    return Categorical(logits=logits.movedim(1, -1), validate_args=False).entropy().flatten()


@torch.no_grad()
def run_batch_stats(source, batches, prior=0, shrink=lambda values: values):
    def normalize(norm, inputs, _):
        [x] = inputs
        rate = len(x) / (len(x) + prior)
        channels = x.transpose(0, 1).flatten(1)
        mean = (1 - rate) * norm.running_mean + rate * shrink(channels.mean(1))
        var = (1 - rate) * norm.running_var + rate * shrink(channels.var(1, correction=0))
        return nn.functional.batch_norm(x, mean, var, norm.weight, norm.bias, eps=norm.eps)

    model = deepcopy(source).eval()
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.register_forward_hook(normalize)
    return [model(x) for x in batches]


def run_tent(source, batches, optimizer="adam", lr=1e-3, steps=1):
    model, parameters = configure_model(source)
    optimizer, outputs = create_optimizer(parameters, optimizer, lr), []
    for x in batches:
        for _ in range(steps):
            logits = model(x)
            optimizer.zero_grad()
            compute_entropy(logits).mean().backward()
            optimizer.step()
        outputs.append(logits.detach())
    return outputs


def run_eta(source, batches, optimizer="adam", lr=1e-3, entropy_limit=0.4, similarity_limit=0.4):
    model, parameters = configure_model(source)
    optimizer, outputs, average = create_optimizer(parameters, optimizer, lr), [], None
    for x in batches:
        logits = model(x)
        outputs.append(logits.detach())
        limit, entropy = entropy_limit * math.log(logits.shape[1]), compute_entropy(logits)
        p = outputs[-1].softmax(1).movedim(1, -1).reshape(len(entropy), -1)
        entropy, p = entropy[entropy < limit], p[entropy < limit]
        if average is not None:
            is_new = p @ average / p.norm(dim=1) / average.norm() < similarity_limit
            entropy, p = entropy[is_new], p[is_new]
        if len(entropy):
            optimizer.zero_grad()
            (entropy / (entropy.detach() - limit).exp()).mean().backward()
            optimizer.step()
            average = p.mean(0) if average is None else 0.9 * average + 0.1 * p.mean(0)
    return outputs


def run_sar(source, batches, lr=1e-3, entropy_limit=0.4, reset_threshold=0.2, resets=None):
    model, parameters = configure_model(source)
    initial_state, average, outputs = deepcopy(model.state_dict()), None, []
    optimizer = create_optimizer(parameters, "sgd", lr)
    for x in batches:
        logits = model(x)
        outputs.append(logits.detach())
        limit, entropy = entropy_limit * math.log(logits.shape[1]), compute_entropy(logits)
        gradients = torch.autograd.grad(entropy[entropy < limit].mean(), parameters)
        norm, state = torch.cat(gradients).norm(), deepcopy(model.state_dict())
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data += 0.05 * gradient / (norm + 1e-12)
        second = compute_entropy(model(x))[entropy < limit]
        loss = second[second < limit].mean()
        optimizer.zero_grad()
        loss.backward()
        model.load_state_dict(state)
        optimizer.step()
        if not loss.isnan():
            average = loss.item() if average is None else 0.9 * average + 0.1 * loss.item()
            if average < reset_threshold:
                model.load_state_dict(initial_state)
                average = None
                if resets is not None:
                    resets.append(len(outputs))
    return outputs


LOOPS = {"batch_stats": run_batch_stats, "tent": run_tent, "eta": run_eta, "sar": run_sar}


def run_plain_loop(source, batches, kind, **options):
    return LOOPS[kind](source, batches, **options)
