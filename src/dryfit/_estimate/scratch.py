"""Sizes the GPU memory that no traced tensor shows: kernels' scratch, libraries' workspaces and the CUDA context."""

import math

from dryfit._estimate.allocator import MIB
from dryfit._estimate.operand_copies import copied_operands
from dryfit._hardware.gpus import Gpu
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._workload.mesh import Mesh

# Public out-of-memory messages show 0.42 to 0.58 GiB with lazy kernel loading, which is the default.
_CONTEXT_BYTES = 512 * MIB
_LARGE_CONTEXT_BYTES = 640 * MIB
# One public report shows 1.45 GiB for a first communicator. Later ones share its kernels and add their buffers.
_FIRST_COMMUNICATOR_BYTES = 1024 * MIB
_LATER_COMMUNICATOR_BYTES = 512 * MIB


def context_bytes(gpu: Gpu, mesh: Mesh, is_training: bool) -> int:
    """Return the bytes that the process takes outside the allocator: the CUDA context and NCCL's communicators."""
    if gpu.device != "cuda":
        return 0
    degrees = (mesh.replicate if is_training else 1, mesh.shard, mesh.tensor, mesh.pipeline, mesh.context, mesh.expert)
    groups = sum(degree > 1 for degree in degrees)
    nccl = _FIRST_COMMUNICATOR_BYTES + (groups - 1) * _LATER_COMMUNICATOR_BYTES if groups else 0
    return (_LARGE_CONTEXT_BYTES if (gpu.capability or 90) >= 90 else _CONTEXT_BYTES) + nccl


def uses_cublas(kernel: Kernel) -> bool:
    return kind_of(kernel) in ("matmul", "rnn")


def cublas_workspace_bytes(gpu: Gpu) -> int:
    """Return the size of one cuBLAS workspace. Each thread that multiplies matrices keeps one, so training has two."""
    if gpu.device != "cuda":
        return 0
    return 32 * MIB if (gpu.capability or 90) >= 90 else 8_519_680


def scratch_bytes(kernel: Kernel) -> list[int]:
    """Return the sizes of the temporaries that a CUDA kernel allocates after its outputs and frees when it ends."""
    name = kernel.name.removeprefix("aten.")
    if kernel.arguments.get("is_generated"):  # by torch.compile
        return []
    if name.endswith("attention_backward"):
        return _attention_backward_scratch(kernel)
    if name == "_softmax_backward_data":  # the product of the gradient and the output
        return [_dense_bytes(kernel.inputs[0])]
    return [_dense_bytes(spec) for spec in copied_operands(kernel)]


def _attention_backward_scratch(kernel: Kernel) -> list[int]:
    query, key = kernel.tensor("query"), kernel.tensor("key")
    batch, heads, length, head_size = query.shape
    rows = batch * heads * math.ceil(length / 128) * 128
    scratch = [4 * rows, 4 * rows * math.ceil(head_size / 32) * 32]  # row sums, and the query's gradient in fp32
    if "efficient" in kernel.name:
        scratch.append(4 * query.numel)
    if key.shape[1] != heads:  # grouped keys and values get a gradient for each query head, summed afterwards
        scratch += [_dense_bytes(key) * heads // key.shape[1]] * 2
    return scratch


def _dense_bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.item_bytes
