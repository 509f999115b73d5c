"""Triton's interpreter accepts programs that its compiler rejects. Compiling needs no GPU."""

import pytest
import torch

from jsnorm.kernels.dispatch import TensorSpec, load_kernel_module
from jsnorm.kernels.reference import RunningBuffers

triton = pytest.importorskip("triton")
POINTER_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}


def compile_for_h100(kernel, args, options):
    """Compile `kernel`, specializing None and the integer 1 as a launch does."""
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, args, strict=True):
        if isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTER_TYPES[value.dtype]
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        elif parameter.is_constexpr or value in (None, 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = "i32"
    source = triton.compiler.ASTSource(kernel, signature, constants)
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    return triton.compile(source, target, options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((8, 48, 9, 7), torch.channels_last, torch.bfloat16),
        ((1, 1, 1, 2), torch.contiguous_format, torch.float32),
    ],
    ids=["typical", "singleton_axes"],
)
@pytest.mark.parametrize("name", ["james_stein", "r_layer_maps", "r_layer_vectors", "dynamic_tanh"])
def test_kernels_compile_for_h100(name, shape, layout, dtype, monkeypatch):
    compiled = []

    def compile_launch(kernel, *args, grid, warmup, **options):
        compiled.append(compile_for_h100(kernel, args, options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_launch)
    x = torch.empty(shape, dtype=dtype, memory_format=layout)
    x = x[..., 0, 0].contiguous() if name == "r_layer_vectors" else x
    vector, scalar = torch.empty(shape[1]), torch.empty(())
    extra_arguments = {"james_stein": (1e-5, False), "dynamic_tanh": (scalar,)}.get(
        name, (scalar, 1e-5)
    )
    running = [RunningBuffers(vector, vector, scalar.long(), 0.1)] if name == "james_stein" else []
    module = load_kernel_module(name, True)
    plan = module.create_plan(TensorSpec(x.shape, x.stride(), x.is_contiguous(), dtype, 1, False))
    _, statistics = module.forward(plan, x, vector, vector, *extra_arguments, *running)
    module.backward(plan, x, statistics, x, vector, vector, *extra_arguments)
    if name != "r_layer_vectors":
        options = {"group_size": min(4, shape[1])} if running else {}
        plan = module.create_plan(
            TensorSpec(x.shape, x.stride(), x.is_contiguous(), dtype, 1, True)
        )
        parameters = vector, vector, *extra_arguments
        module.forward(plan, x, *parameters, *[None] * len(running), True, x, **options)
        module.backward(plan, x, statistics, x, *parameters, x, x, **options)
    assert len(compiled) >= 3
    assert all(kernel.asm["cubin"] for kernel in compiled)
