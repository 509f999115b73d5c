"""What a researcher would write without jsnorm: the baselines of `benchmarks.tasks`."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.plain_layers import PLAIN_NORMS, PlainRLayerNormSets
from benchmarks.plain_script import to_tensor
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions

IGNORE_LABEL = 255


class Segmenter(nn.Module):
    """The built-in U-Net is plain PyTorch already, so only its norms change."""

    def __init__(self, kind, class_count):
        super().__init__()
        self.network = build_model("unet", ModelOptions(class_count))
        for name, layer in list(self.network.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                self.network.set_submodule(name, PLAIN_NORMS[kind](layer.num_features))
        self.mean, self.std = torch.tensor(IMAGENET_STATISTICS)[..., None, None]

    def forward(self, images):
        x = (to_tensor(images, "cpu") - self.mean) / self.std
        return F.interpolate(self.network(x), x.shape[2:], mode="bilinear")


class PointNet(nn.Module):
    """Features are (N, C, P, 1), on which Conv2d runs the kernels of the usual Conv1d."""

    def __init__(self, kind, class_count):
        super().__init__()
        norm = PlainRLayerNormSets if kind == "r_layer" else PLAIN_NORMS[kind]
        head_norm = PLAIN_NORMS["batch" if kind == "r_layer" else kind]
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 64, 1, bias=False), norm(64), nn.ReLU()),
            *(nn.Conv2d(64, 128, 1, bias=False), norm(128), nn.ReLU()),
            *(nn.Conv2d(128, 256, 1, bias=False), norm(256)),
        )
        self.head = nn.Sequential(
            *(nn.Linear(256, 128, bias=False), nn.Unflatten(1, (128, 1, 1)), head_norm(128)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(128, class_count)),
        )

    def forward(self, points):
        features = self.features(points.mT.contiguous()[..., None])
        return self.head(features.flatten(2).max(2).values.relu())


def compute_miou(confusion):
    intersections = confusion.diag()
    return (intersections / (confusion.sum(0) + confusion.sum(1) - intersections)).nanmean().item()


def compute_accuracy(confusion):
    return (confusion.trace() / confusion.sum()).item()


MODELS = {"unet": (Segmenter, compute_miou), "pointnet": (PointNet, compute_accuracy)}


def train_and_test(name, kind, class_count, torch_seed, batches, learning_rates, cells):
    """Train on the batches in turn, and return the score of each cell."""
    model_type, compute_score = MODELS[name]
    torch.manual_seed(torch_seed)
    model = model_type(kind, class_count)
    optimizer = torch.optim.Adam(model.parameters())
    for (samples, targets), learning_rate in zip(batches, learning_rates, strict=True):
        loss = F.cross_entropy(model(samples), targets.long(), ignore_index=IGNORE_LABEL)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    scores, batch_size = [], len(batches[0][0])
    with torch.no_grad():
        for cell in cells:
            counts = torch.zeros(class_count**2, dtype=torch.int64)
            for samples, targets in zip(*(t.split(batch_size) for t in cell), strict=True):
                pairs = targets.long() * class_count + model(samples).max(1).indices
                counts += pairs[targets != IGNORE_LABEL].bincount(minlength=len(counts))
            scores.append(compute_score(counts.view(class_count, class_count)))
    return scores
