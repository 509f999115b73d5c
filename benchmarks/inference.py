"""`jsnorm.evaluate` against a plain loop and ONNX Runtime, on all cores.

    python -m benchmarks.inference [--onnx-python PATH] [--images 256] [MODEL ...]

MODEL is resnet20, a name of timm, or torchvision:NAME.
ONNX Runtime has no build for Python 3.15, so PATH is the Python of an environment that has it.
Exporting a model for it needs `onnx` here. The weights and the images are random.
"""

import argparse
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from torchvision.models import get_model

import jsnorm
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions

MODELS = [
    *("resnet20", "resnet50", "efficientnet_b0", "mobilenetv3_large_100", "densenet121"),
    *("regnety_008", "convnext_tiny", "vit_small_patch16_224", "swin_tiny_patch4_window7_224"),
    *("mixer_s16_224", "poolformer_s12", "levit_128s", "edgenext_xx_small", "pit_ti_224"),
    *("xcit_nano_12_p16_224", "convit_tiny", "efficientvit_m0"),
    *("torchvision:vit_b_32", "torchvision:alexnet"),
]
CLASS_COUNT = 10
SMALL_IMAGE_COUNT = 10_000
PLAIN_BATCH_SIZES = {32: 500, 224: 64}
ONNX_SCRIPT = """
import sys, time, numpy as np, onnxruntime
session, images = onnxruntime.InferenceSession(sys.argv[1]), np.load(sys.argv[2])["test_images"]

def measure_seconds(images, batch_size):
    start = time.perf_counter()
    for batch in np.split(images, range(batch_size, len(images), batch_size)):
        session.run(None, {"x": np.ascontiguousarray(batch.transpose(0, 3, 1, 2), "f4") / 255})
    return time.perf_counter() - start

sample = images[: len(images) // 16]
measure_seconds(sample, 4)
print(measure_seconds(images, min([1, 4, 16, 64], key=lambda size: measure_seconds(sample, size))))
"""


def install_images(directory, size, image_count):
    shape = image_count, size, size, 3
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    path = directory / f"noise{size}.npz"
    np.savez(path, test_images=images, test_labels=np.arange(len(images)) % CLASS_COUNT)
    jsnorm.import_data(path)


def time_onnx_runtime(python, model, directory, size):
    """Return the seconds at the batch size that is fastest for ONNX Runtime."""
    path, options = directory / "model.onnx", {"dynamic_axes": {"x": [0]}, "dynamo": False}
    torch.onnx.export(model, torch.zeros(2, 3, size, size), path, input_names=["x"], **options)
    command = [python, "-I", "-c", ONNX_SCRIPT, path, directory / f"noise{size}.npz"]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure_model(name, directory, options):
    torch.manual_seed(0)
    if name == "resnet20":
        size, model = 32, build_model(name, ModelOptions(CLASS_COUNT)).eval()
    elif name.startswith("torchvision:"):
        size, model = 224, get_model(name.partition(":")[2], num_classes=CLASS_COUNT).eval()
    else:
        size, model = 224, timm.create_model(name, num_classes=CLASS_COUNT).eval()
    for layer in model.modules():
        # Some heads start at zero, so every image would be a tie, which jsnorm recomputes.
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    suite, counts = jsnorm.Suite(f"noise{size}"), {}
    images, labels = torch.tensor(suite.images("test", "clean", 0)), suite.labels("test")

    @torch.no_grad()
    def run_plain_loop(stop=None):
        batches = images[:stop].split(PLAIN_BATCH_SIZES[size])
        logits = torch.cat([model(x.permute(0, 3, 1, 2).contiguous() / 255) for x in batches])
        counts["plain"] = (logits.argmax(1).numpy() == labels[:stop]).sum()

    def run_jsnorm(stop=None):
        table = jsnorm.evaluate(model, f"noise{size}", "clean", images=stop and (0, stop))
        counts["jsnorm"] = round(table.accuracy.item() * table.images.item())

    calls = {"plain": run_plain_loop, "jsnorm": run_jsnorm}
    for call in calls.values():
        call(8)  # Loads kernels.
    plain, seconds = time_interleaved(calls, 0, options.rounds, warmup=0).values()
    assert counts["jsnorm"] == counts["plain"], counts
    row = [name, f"{len(images):,} of {size} px", *map(format_duration, (plain, seconds))]
    row.append(f"{plain / seconds:.2f}x")
    if options.onnx_python:
        onnx_seconds = time_onnx_runtime(options.onnx_python, model, directory, size)
        row.append(f"{onnx_seconds / seconds:.2f}x")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--images", type=int, default=256, help="of 224 pixels")
    parser.add_argument("--onnx-python", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as home:
        os.environ |= {"JSNORM_HOME": home, "JSNORM_ARTIFACT_URL": "", "JSNORM_OFFLINE": "1"}
        install_images(Path(home), 32, SMALL_IMAGE_COUNT)
        install_images(Path(home), 224, options.images)
        header = ["Model", "Images", "Plain loop", "jsnorm", "Against the loop"]
        print_table(
            f"{describe_machine()}, PyTorch {torch.__version__}",
            header + ["Against ONNX Runtime"] * bool(options.onnx_python),
            (measure_model(name, Path(home), options) for name in options.models),
        )


if __name__ == "__main__":
    main()
