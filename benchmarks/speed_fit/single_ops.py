"""Reads the tables of measured single kernels and collectives as dryfit's kernels."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dryfit._estimate.timing.device import Device
from dryfit._hardware.gpus import Gpu, builtin_gpus, find_gpu
from dryfit._ir.collectives import collective
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._workload.mesh import Mesh
from speed_fit.runs import read

dense = TensorSpec.dense
# These tables were timed from Python, which adds its own cost to anything shorter.
_SHORTEST_EAGER_MS = 0.05
_VECTOR_OPS = {"ln": "native_layer_norm", "softmax": "_softmax"}


class TimedKernel(NamedTuple):
    """A kernel with its measured time on one device."""

    table: str
    device: Device
    kernel: Kernel
    seconds: float


def _linear(m: int, k: int, n: int, dtype: str, *, bias: bool) -> Kernel:
    factors = (dense((m, k), dtype), TensorSpec((k, n), (1, k), dtype))
    output = dense((m, n), "bfloat16" if dtype.startswith("float8") else dtype)
    if bias:
        return Kernel("aten.addmm", (dense((n,), dtype), *factors), ("self", "mat1", "mat2"), (output,))
    return Kernel("aten.mm", factors, ("self", "mat2"), (output,))


def _gemm(row: dict) -> Kernel:
    dtype = "float8_e4m3fn" if row["dtype"] == "fp8" else row["dtype"]
    return _linear(int(row["m"]), int(row["k"]), int(row["n"]), dtype, bias=False)


def _matmul(row: dict) -> Kernel:
    b, m, k, n = (int(row[name]) for name in "bmkn")
    if row["op"] == "linear":
        return _linear(b * m, k, n, "float32", bias=True)
    factors = (dense((b, m, k), "float32"), dense((b, k, n), "float32"))
    return Kernel("aten.bmm", factors, ("self", "mat2"), (dense((b, m, n), "float32"),))


def _convolution(row: dict) -> Kernel:
    names = ("batch", "c_in", "c_out", "kernel", "hw", "stride", "padding")
    batch, inward, outward, window, side, stride, padding = (int(row[name]) for name in names)
    out = (side + 2 * padding - window) // stride + 1
    inputs = (dense((batch, inward, side, side), "float32"), dense((outward, inward, window, window), "float32"))
    output = dense((batch, outward, out, out), "float32")
    return Kernel("aten.convolution", inputs, ("input", "weight"), (output,), {"stride": [stride] * 2, "groups": 1})


def _vector(row: dict) -> Kernel:
    spec, op = dense((int(row["rows"]), int(row["cols"])), "float32"), row["op"]
    operands = 2 if op in ("add", "mul", "pow", "div") else 1
    name = _VECTOR_OPS.get(op, op if op in ("relu", "gelu") else op.removesuffix("u"))
    return Kernel(f"aten.{name}", (spec,) * operands, ("self", "other")[:operands], (spec,), trait="pointwise")


def _attention(row: dict) -> Kernel:
    names = ("batch", "q_len", "past_len", "heads", "kv_heads", "head_dim")
    batch, rows, past, heads, key_heads, size = (int(row[name]) for name in names)
    query, key = dense((batch, heads, rows, size), "bfloat16"), dense((batch, key_heads, rows + past, size), "bfloat16")
    backend = "flash" if row["kernel"] in ("flash_attn", "flash_attn_fa2") else "cudnn"  # each card's own best
    name = f"aten._scaled_dot_product_{backend}_attention"
    return Kernel(name, (query, key, key), ("query", "key", "value"), (query,), {"is_causal": rows > 1})


def timed_kernels(measurements: Path) -> Iterator[TimedKernel]:
    tables = {
        "ops_gemm_bf16_fp8": _gemm,
        "ops_attention_bf16": _attention,
        "ops_matmul_fp32": _matmul,
        "ops_conv_fp32": _convolution,
        "ops_vector_fp32": _vector,
    }
    for table, kernel_of in tables.items():
        for row in read(measurements, table):
            if not table.endswith("fp32") or float(row["ms"]) >= _SHORTEST_EAGER_MS:
                device = Device(builtin_gpus()[row["gpu"]], tf32_convolution=False, operands_cached=True)
                yield TimedKernel(table, device, kernel_of(row), float(row["ms"]) / 1000)


def timed_collectives(measurements: Path) -> Iterator[tuple[Gpu, Kernel, float]]:
    """Yield the collectives that were measured within one node with the GPU's usual links."""
    for row in read(measurements, "ops_collectives"):
        if row["source"] == "aiconfigurator" and row["op"] != "alltoall":
            kernel = collective(row["op"], int(row["bytes"]), Mesh(tensor=int(row["num_gpus"])).group("tensor"))
            yield find_gpu(row["gpu"]), kernel, float(row["ms"]) / 1000
