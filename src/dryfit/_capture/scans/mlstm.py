"""xLSTM's chunked matrix memory, with the tensors that the triton_xl_chunk kernel of mlstm_kernels 2.0 makes and keeps.

Queries, keys and values are batch x heads x tokens x head size.
"""

from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record

_OPERANDS = ("query", "key", "value", "igate", "fgate", "c_initial", "n_initial", "m_initial")


def _states(key: Tensor, value: Tensor, *count: int) -> list[Tensor]:
    """Return so many of each head's memory, normalizer and exponent."""
    leading = (*key.shape[:2], *count)
    return [blank(*leading, key.shape[3], value.shape[3]), blank(*leading, key.shape[3]), blank(*leading, 1)]


class _ChunkedMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunk: int, *tensors: Any) -> tuple[Tensor, ...]:
        tensors = tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)
        _, key, value, gate, *_ = tensors
        output, of_rows = blank_like(value), [blank_like(gate, torch.float32) for _ in range(2)]
        states = _states(key, value, key.shape[2] // chunk + 1)
        record("mlstm", dict(zip(_OPERANDS, tensors, strict=True)), [output, *of_rows, *states], chunk_size=chunk)
        ctx.save_for_backward(*tensors, *of_rows)
        ctx.chunk = chunk
        return output, *(state[:, :, -1].contiguous() for state in states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Gradients:
        _, key, value, *_ = tensors = ctx.saved_tensors[: len(_OPERANDS)]
        states, gradients = _states(key, value, key.shape[2] // ctx.chunk + 1), blanks_like(*tensors)
        products = [blank_like(key, torch.float32) for _ in range(2)]  # from which the gates' gradients are summed
        read = dict(zip(_OPERANDS, tensors, strict=True)) | {"gradient": gradient.contiguous()}
        record("mlstm_backward", read, [*gradients, *states, blank_like(states[0]), *products], chunk_size=ctx.chunk)
        return None, *gradients


def mlstm_chunkwise(*, chunk_size: int, return_last_states: bool = False, **named: Any) -> Any:
    if named["key"].shape[2] % chunk_size:
        return NotImplemented  # transformers words the error
    output, *last = _ChunkedMemory.apply(chunk_size, *map(named.get, _OPERANDS))
    return (output, tuple(last)) if return_last_states else output
