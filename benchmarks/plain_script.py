"""What a researcher would write without jsnorm: the baselines of `benchmarks.engine`."""

import numpy as np
import torch
from torch import nn

from benchmarks.plain_layers import PLAIN_NORMS
from jsnorm.models.classifier import build_classifier
from jsnorm.models.options import ModelOptions


def build_simple_cnn(kind):
    norm = PLAIN_NORMS[kind]
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), norm(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), norm(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 8 * 8, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


def build_resnet20(kind):
    """The built-in network is plain PyTorch already, so only its norms change."""
    model = build_classifier("resnet20", ModelOptions())
    for name, old in list(model.named_modules()):
        if isinstance(old, nn.BatchNorm2d):
            new = PLAIN_NORMS[kind](old.num_features)
            new.weight, new.bias = old.weight, old.bias
            model.set_submodule(name, new)
    return model


MODELS = {"simple_cnn": build_simple_cnn, "resnet20": build_resnet20}


def to_tensor(images, device):
    """What torchvision's ToTensor and a DataLoader make of uint8 (N, H, W, 3)."""
    return (images.permute(0, 3, 1, 2).contiguous() / 255).to(device)


def train_and_test(name, kind, torch_seed, batches, cells, labels, device):
    """Train on the batches in turn, and return the accuracy on each cell."""
    torch.manual_seed(torch_seed)
    model = MODELS[name](kind).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for images, targets in batches:
        loss = nn.functional.cross_entropy(model(to_tensor(images, device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    accuracies = []
    with torch.no_grad():
        for images in cells:
            logits = torch.cat([model(to_tensor(batch, device)) for batch in images.split(32)])
            accuracies.append((logits.argmax(1).cpu() == labels).double().mean().item())
    return accuracies


def count_correct(model, images, labels, device):
    """RobustBench's way: the whole cell as float32, then batches of 500."""
    x = torch.tensor(np.transpose(images, (0, 3, 1, 2)).astype(np.float32) / 255)
    x, y = x.to(device), torch.tensor(labels).to(device)
    with torch.no_grad():
        correct_counts = [
            (model(a).argmax(1) == b).sum() for a, b in zip(x.split(500), y.split(500), strict=True)
        ]
    return int(sum(correct_counts))
