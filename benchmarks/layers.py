"""The layers against BatchNorm and against their plain formulas.

python -m benchmarks.layers [--device cuda] [--threads N] [--full] [TABLE ...]

On a GPU the input is bfloat16, and each figure is given for CUDA graphs and for eager calls.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.plain_layers import PLAIN_NORMS, PlainRLayerNormTokens
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm import RLayerNorm, make_norm, replace_norms
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.training.device import disable_malloc_trim

Call = Callable[[], object]
Row = list[object]
FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}
SHAPES = [(8, 16, 8, 8), (32, 32, 32, 32), (64, 512, 7, 7), (37, 45, 29, 23), (16, 64, 56, 56)]
MORE_SHAPES = [(128, 16, 32, 32), (128, 3, 61, 47), (256, 1024, 2, 2)]
LARGE_SHAPES = [(8, 16, 90, 120), (2, 32, 256, 384), (1, 64, 256, 512), (1, 256, 128, 256)]
KINDS = ["js_batch", "js_layer", "r_layer", "dyt"]
AGAINST_FORMULA = ["js_layer", "r_layer"]


@dataclass
class LayerBenchmark:
    device: str
    full: bool

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def create_input(self, shape: tuple[int, ...]) -> Tensor:
        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        return torch.randn(shape, device=self.device, dtype=dtype) + 0.5

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.on_gpu, cache_enabled=False)

    def measure(self, calls: dict[str, Call], seconds: float = 0.7) -> list[dict[str, float]]:
        if not self.on_gpu:
            return [time_interleaved(calls, seconds * (3 if self.full else 1), rounds=9, warmup=2)]
        graphs = {name: capture_graph(call) for name, call in calls.items()}
        return [
            time_interleaved(candidates, 0.3, sync=torch.cuda.synchronize)
            for candidates in (graphs, calls)
        ]

    def build_forward_backward(self, layer: nn.Module, x: Tensor) -> Call:
        layer, x, g = layer.to(self.device), x.detach().requires_grad_(), torch.randn_like(x)
        inputs = [x, *layer.parameters()]

        def run_with_autocast(x: Tensor) -> Tensor:
            with self.autocast():
                return layer(x).to(x.dtype)

        forward = run_with_autocast if self.on_gpu else layer
        return lambda: torch.autograd.grad(forward(x), inputs, g)


def capture_graph(call: Call) -> Call:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def format_times(runs: list[dict[str, float]], name: str) -> str:
    return " / ".join(format_duration(run[name]) for run in runs)


def format_ratio(
    runs: list[dict[str, float]], numerator: str, denominator: str, digits: int = 2
) -> str:
    return " / ".join(f"{run[numerator] / run[denominator]:.{digits}f}x" for run in runs)


def measure_layers(bench: LayerBenchmark) -> Iterator[Row]:
    for shape in SHAPES + MORE_SHAPES * bench.full:
        for name, memory_format in FORMATS.items():
            x = bench.create_input(shape).contiguous(memory_format=memory_format)
            layers = {kind: make_norm(kind, shape[1]) for kind in ["batch", *KINDS]}
            runs = bench.measure(
                {kind: bench.build_forward_backward(layers[kind], x) for kind in layers}
            )
            row = [
                shape,
                name,
                format_times(runs, "batch"),
                *(format_ratio(runs, k, "batch") for k in KINDS),
            ]
            for kind in AGAINST_FORMULA:
                pair = {"fused": layers[kind], "plain": PLAIN_NORMS[kind](shape[1])}
                runs = bench.measure(
                    {key: bench.build_forward_backward(pair[key], x) for key in pair}
                )
                row.append(format_ratio(runs, "plain", "fused", 1))
            yield row


def measure_large_maps(bench: LayerBenchmark) -> Iterator[Row]:
    for shape in LARGE_SHAPES:
        for name, memory_format in FORMATS.items():
            x = bench.create_input(shape).contiguous(memory_format=memory_format)
            layers = {kind: make_norm(kind, shape[1]) for kind in ["batch", *KINDS]}
            layers["sets"] = RLayerNorm(shape[1], unordered_positions=True)
            calls = {kind: bench.build_forward_backward(layers[kind], x) for kind in layers}
            runs = bench.measure(calls, seconds=3)
            ratios = (format_ratio(runs, kind, "batch") for kind in [*KINDS, "sets"])
            yield [shape, name, format_times(runs, "batch"), *ratios]


def measure_token_layers(bench: LayerBenchmark) -> Iterator[Row]:
    for shape in (8, 197, 768), (64, 65, 100):
        layer_types = {"layer": nn.LayerNorm, "fused": RLayerNorm, "plain": PlainRLayerNormTokens}
        x = bench.create_input(shape)
        runs = bench.measure(
            {
                key: bench.build_forward_backward(layer_types[key](shape[-1]), x)
                for key in layer_types
            }
        )
        yield [
            shape,
            format_times(runs, "layer"),
            format_ratio(runs, "fused", "layer"),
            format_ratio(runs, "plain", "fused", 1),
        ]


def build_model_step(
    bench: LayerBenchmark, name: str, kind: str, x: Tensor, training: bool
) -> Call:
    model = build_model(name, ModelOptions(class_count=10)).to(bench.device)
    if kind != "batch":
        replace_norms(model, kind)
    if not x.is_contiguous():
        model.to(memory_format=torch.channels_last)
    model.train(training)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
    labels = torch.randint(10, (len(x),), device=bench.device)

    def call() -> None:
        with bench.autocast(), torch.set_grad_enabled(training):
            loss = F.cross_entropy(model(x), labels)
        if training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return call


def measure_models(bench: LayerBenchmark) -> Iterator[Row]:
    cases = [("first", 32, True), ("last", 32, True), ("last", 128, True), ("last", 128, False)]
    for name in "simple_cnn", "resnet20":
        for layout, batch, training in cases:
            x = torch.rand(batch, 3, 32, 32, device=bench.device)
            x = x.contiguous(memory_format=FORMATS[layout])
            calls = {
                kind: build_model_step(bench, name, kind, x, training) for kind in ["batch", *KINDS]
            }
            runs = bench.measure(calls, seconds=5)
            case = f"{'training' if training else 'evaluation'}, batch {batch}"
            yield [
                name,
                case,
                layout,
                format_times(runs, "batch"),
                *(format_ratio(runs, k, "batch") for k in KINDS),
            ]


def measure_memory(bench: LayerBenchmark) -> Iterator[Row]:
    x = bench.create_input(SHAPES[1]).requires_grad_()

    def measure_saved_tensors(layer: nn.Module) -> str:
        sizes = {}

        def pack(t: Tensor) -> Tensor:
            sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            layer.to(bench.device)(x)
        return f"{sum(sizes.values()) / x.nbytes:.3f}x"

    for kind in ["batch", *KINDS]:
        yield [
            kind,
            measure_saved_tensors(make_norm(kind, x.shape[1])),
            measure_saved_tensors(PLAIN_NORMS[kind](x.shape[1])),
        ]


TABLES = {
    "layers": (
        "Forward plus backward: time as a multiple of BatchNorm's, and gain over the formula",
        ["Shape", "Channels", "BatchNorm", *KINDS, *(f"{kind} gain" for kind in AGAINST_FORMULA)],
        measure_layers,
    ),
    "large": (
        "Large maps, forward plus backward: time as a multiple of BatchNorm's",
        ["Shape", "Channels", "BatchNorm", *KINDS, "r_layer, unordered"],
        measure_large_maps,
    ),
    "tokens": (
        "R-LayerNorm over the last axis, forward plus backward",
        ["Shape", "LayerNorm", "r_layer", "Gain over the formula"],
        measure_token_layers,
    ),
    "models": (
        "One step, as a multiple of the same with BatchNorm",
        ["Model", "Step", "Channels", "BatchNorm", *KINDS],
        measure_models,
    ),
    "memory": (
        "Memory kept for the backward pass, as a multiple of the input",
        ["Kind", "Fused", "Formula"],
        measure_memory,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--full", action="store_true", help="more shapes, for longer")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    disable_malloc_trim()  # Page faults would land on whichever layer happens to allocate next.
    bench = LayerBenchmark(args.device, args.full)
    if bench.on_gpu:
        torch.backends.cudnn.benchmark = True
        print(f"{torch.cuda.get_device_name()}, bfloat16, CUDA graph / eager", end="")
    else:
        print(f"{describe_machine()}, {args.threads} threads, float32", end="")
    print(f", PyTorch {torch.__version__}")
    for name in args.tables:
        title, header, rows = TABLES[name]
        print_table(title, header, rows(bench))


if __name__ == "__main__":
    main()
