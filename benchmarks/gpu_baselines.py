"""The `cifar10c` preset's runs without jsnorm's engine: a plain script and an expert's script.

Both return the seconds for training and for evaluating one run, after a warm-up that excludes
compilation and cuDNN's autotuning.
"""

from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks import plain_script

BATCH_SIZE = 128
EVALUATION_BATCH_SIZE = 2000
CROP_MARGIN = 4


class Dataset(NamedTuple):
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


class Timing(NamedTuple):
    train_seconds: float
    evaluate_seconds: float
    accuracy: float


def create_dataset():
    """Learnable synthetic data of CIFAR-10's size: a coarse pattern for each class, plus noise."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(48, size=(10, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    labels = rng.integers(10, size=60_000)
    images = patterns[labels] + rng.integers(208, size=(60_000, 32, 32, 3), dtype=np.uint8)
    return Dataset(images[:50_000], labels[:50_000], images[50_000:], labels[50_000:])


def measure_seconds(call):
    torch.cuda.synchronize()
    start = perf_counter()
    result = call()
    torch.cuda.synchronize()
    return perf_counter() - start, result


def time_plain_script(kind, dataset, step_count, cell_count):
    """Eager PyTorch with its defaults. Batches are ready in host memory, with no augmentation."""
    torch.manual_seed(0)
    model = plain_script.resnet20(kind).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
    images = torch.from_numpy(dataset.train_images).split(BATCH_SIZE)[:-1]
    labels = torch.from_numpy(dataset.train_labels).split(BATCH_SIZE)[:-1]

    def train(step_count):
        model.train()
        for step in range(step_count):
            index = step % len(images)
            logits = model(plain_script.to_tensor(images[index], "cuda"))
            loss = F.cross_entropy(logits, labels[index].cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def evaluate(cell_count):
        arguments = model.eval(), dataset.test_images, dataset.test_labels, "cuda"
        counts = [plain_script.count_correct(*arguments) for _ in range(cell_count)]
        return counts[0] / len(dataset.test_labels)

    train(3)
    evaluate(1)
    train_seconds, _ = measure_seconds(partial(train, step_count))
    return Timing(train_seconds, *measure_seconds(partial(evaluate, cell_count)))


def crop_and_flip(padded_images, indices, random_values):
    """Gather, augment and convert a batch; compiled, this is one kernel."""
    offsets = (random_values[:, :2] * (2 * CROP_MARGIN + 1)).long()
    pixels = torch.arange(32, device=indices.device)
    rows = offsets[:, :1] + pixels
    columns = offsets[:, 1:] + torch.where(random_values[:, 2:] < 0.5, 31 - pixels, pixels)
    images = padded_images[indices[:, None, None], rows[:, :, None], columns[:, None, :]]
    return images.permute(0, 3, 1, 2) / 255


class ExpertScript:
    """bfloat16, channels-last, `torch.compile`, fused AdamW, the whole step in one CUDA graph, and
    training and test data on the device."""

    def __init__(self, kind, dataset):
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        self.model = plain_script.resnet20(kind).cuda().to(memory_format=torch.channels_last)
        images, self.labels, self.test_images, self.test_labels = (
            torch.from_numpy(array).cuda() for array in dataset
        )
        self.padded_images = F.pad(images, (0, 0, *[CROP_MARGIN] * 4))
        self.lr = torch.tensor(1e-3, device="cuda")
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), self.lr, weight_decay=0.05, fused=True, capturable=True
        )
        self.indices = torch.arange(BATCH_SIZE, device="cuda")
        self.compute_loss = torch.compile(self._compute_loss, dynamic=False)
        self.predict = torch.compile(self._predict, dynamic=False)
        self.graph = self._capture_step()
        self.evaluate(1)

    def _compute_loss(self, random_values):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            logits = self.model(crop_and_flip(self.padded_images, self.indices, random_values))
        return F.cross_entropy(logits.float(), self.labels[self.indices])

    def _predict(self, images):
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(images.permute(0, 3, 1, 2) / 255).argmax(1)

    def _step(self):
        self.optimizer.zero_grad()
        self.compute_loss(torch.rand(BATCH_SIZE, 3, device="cuda")).backward()
        self.optimizer.step()

    def _capture_step(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph

    def train(self, epoch_count):
        self.model.train()
        steps_per_epoch = len(self.labels) // BATCH_SIZE
        for epoch in range(epoch_count):
            order = torch.randperm(len(self.labels), device="cuda").split(BATCH_SIZE)
            for index in range(steps_per_epoch):
                fraction = (epoch + index / steps_per_epoch) / epoch_count
                self.lr.fill_(1e-3 * (1 + np.cos(np.pi * fraction)) / 2)
                self.indices.copy_(order[index])
                self.graph.replay()

    @torch.no_grad()
    def evaluate(self, cell_count):
        self.model.eval()
        for _ in range(cell_count):
            batches = self.test_images.split(EVALUATION_BATCH_SIZE)
            predictions = torch.cat([self.predict(batch) for batch in batches])
            accuracy = (predictions == self.test_labels).float().mean().item()
        return accuracy


def autotune_convolutions():
    """Fill cuDNN's cache of this process while no other process disturbs its timings."""
    torch.backends.cudnn.benchmark = True
    model = plain_script.resnet20("batch").cuda().to(memory_format=torch.channels_last)
    images = torch.rand(EVALUATION_BATCH_SIZE, 32, 32, 3, device="cuda").permute(0, 3, 1, 2)
    with torch.autocast("cuda", torch.bfloat16):
        model(images)
        loss = model(images[:BATCH_SIZE]).sum()
    loss.backward()
    torch.cuda.synchronize()


def time_expert_script(kind, epoch_count, cell_count, barrier, lock):
    """Run in one process for each norm: all compile at once, then each has the GPU to itself."""
    try:
        dataset = create_dataset()
        with lock:
            autotune_convolutions()
        barrier.wait()
        script = ExpertScript(kind, dataset)
        torch.cuda.synchronize()
        barrier.wait()
    except Exception:
        barrier.abort()
        raise
    with lock:
        script.train(1)  # Raises the clocks after the wait.
        train_seconds, _ = measure_seconds(partial(script.train, epoch_count))
        return Timing(train_seconds, *measure_seconds(partial(script.evaluate, cell_count)))
