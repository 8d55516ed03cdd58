"""Mamba-2's chunked scan (SSD), with the tensors that mamba_ssm 2.3 makes and keeps.

The input x and the gate z are batch x tokens x heads x head size; B and C are batch x tokens x groups x state.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from dryfit._capture.scans.convolution import convolve, convolve_backward
from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record, with_unit_stride

_MOST_SMS = 192  # backward splits a group's heads until every SM has work, and each split has its own sums
_TILE_TOKENS = 32
_ALIGNMENT = 8  # of the tokens' stride, which the convolution needs


class _Operands(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None


def _chunk_states(of: _Operands, chunk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the state at the start of each chunk, the last state, the time steps and the decays."""
    (batch, tokens, heads, head_size), state_size = of.x.shape, of.B.shape[-1]
    chunks = math.ceil(tokens / chunk)
    own = blank(batch, chunks, heads, head_size, state_size)  # what each chunk adds
    steps = blank(batch, heads, chunks, chunk)
    made = (blank_like(own, dtype), blank(batch, heads, head_size, state_size), steps, blank_like(steps))
    record("ssd_states", of._replace(D=None, z=None)._asdict() | {"C": None}, [*made, own], chunk_size=chunk)
    return made


def _scores(of: _Operands, chunk: int, splits: int = 1) -> Tensor:
    batch, tokens, groups, _ = of.B.shape
    return blank(batch, math.ceil(tokens / chunk), splits * groups, chunk, chunk)


def _scan(of: _Operands, chunk: int) -> tuple[Tensor, ...]:
    """Return the output after the gate and before it, the last state, the decays, and what a mixer holds on to."""
    states, last, steps, decays = _chunk_states(of, chunk, of.C.dtype)
    output = blank(*of.x.shape, dtype=of.x.dtype)
    ungated = None if of.z is None else blank_like(output)
    read = of._asdict() | {"states": states, "dt": steps, "decays": decays}
    record("ssd_output", read, [output, ungated, _scores(of, chunk)], chunk_size=chunk)
    return output, output if ungated is None else ungated, last, decays, states, steps


def _scan_backward(of: _Operands, chunk: int, gradient: Tensor, into: Tensor | None = None) -> Gradients:
    """Return the operands' gradients. Those of x, B and C are parts of `into`, if there is one."""
    (batch, tokens, groups, state_size), heads = of.B.shape, of.x.shape[2]
    gradient = with_unit_stride(gradient, -1)
    states, _, steps, decays = _chunk_states(of, chunk, torch.float32)
    scores, for_states = _scores(of, chunk), blank_like(states, of.x.dtype)
    narrow = states if states.dtype == of.x.dtype else blank_like(for_states)
    ungated = None if of.z is None else blank_like(gradient)
    made = [for_states, scores, ungated, None if narrow is states else narrow]
    read = of._asdict() | {"gradient": gradient, "states": states, "dt": steps, "decays": decays}
    record("ssd_states_backward", read, [*made, blank_like(states)], chunk_size=chunk)
    read |= {"states": narrow, "for_states": for_states, "scores": scores, "ungated": ungated, "into": into}
    del states

    splits = min(heads // groups, math.ceil(_MOST_SMS / (scores.numel() // chunk**2)))
    sums = [blank(batch, tokens, groups, state_size) for _ in "BC"] + [blank_like(scores)]
    of_decays = blank(math.ceil(chunk / _TILE_TOKENS) + 4, *decays.shape)
    in_place = () if into is None else ("x", "B", "C", "z")
    gradients = blanks_like(*(None if name in in_place else tensor for name, tensor in of._asdict().items()))
    scratch = [*sums, _scores(of, chunk, splits), of_decays]
    record("ssd_output_backward", read, [into, *gradients, *scratch], chunk_size=chunk)
    return gradients


class _ChunkScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunk: int, *tensors: Any) -> tuple[Tensor, Tensor]:
        output, ungated, last, decays, *_ = _scan(_Operands(*tensors), chunk)
        ctx.save_for_backward(*tensors, ungated, decays)
        ctx.chunk = chunk
        return output, last

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        return None, *_scan_backward(_Operands(*ctx.saved_tensors[:-2]), ctx.chunk, gradient)


def _aligned_channels(tokens: Tensor) -> Tensor:
    return (tokens.contiguous() if tokens.stride(1) % _ALIGNMENT else tokens).transpose(1, 2)


def _convolved(sizes: tuple[int, int], projected: Tensor, *weights: Any) -> tuple[_Operands, Tensor, Tensor]:
    """Split a mixer's projection and convolve it. Return the scan's operands, the gate and the convolution's input."""
    (head_size, groups), (conv_weight, conv_bias, dt_bias, decay, skip, norm_weight) = sizes, weights
    width = len(decay) * head_size
    z, raw, dt = projected.split([width, len(conv_weight), len(decay)], dim=-1)
    convolved = convolve(_aligned_channels(raw), conv_weight, conv_bias).transpose(1, 2)
    x, (b, c) = convolved[..., :width], convolved[..., width:].unflatten(-1, (2, groups, -1)).unbind(2)
    x, gate = x.unflatten(-1, (-1, head_size)), z.unflatten(-1, (-1, head_size))
    return _Operands(x, dt, decay, b, c, skip, gate if norm_weight is None else None, dt_bias, None), gate, raw


class _Mixer(torch.autograd.Function):
    """All of a mixer after its first projection. Backward computes the convolution and the gated norm again."""

    @staticmethod
    def forward(ctx: Any, chunk: int, sizes: tuple[int, int], projected: Tensor, *weights: Any) -> Tensor:
        *of_scan, norm_weight, out_weight, out_bias = weights
        operands, gate, _ = _convolved(sizes, projected, *of_scan, norm_weight)
        output, ungated, *_held = _scan(operands, chunk)
        scales = None
        if norm_weight is not None:
            output, scales = blank_like(ungated), blank(*operands.B.shape[:3])
            record("gated_rms_norm", {"x": ungated, "z": gate, "weight": norm_weight}, [output, scales])
        ctx.save_for_backward(projected, ungated, scales, *weights)
        ctx.chunk, ctx.sizes = chunk, sizes
        return linear(output.flatten(2), out_weight, out_bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        projected, ungated, scales, *of_scan, norm_weight, out_weight, out_bias = ctx.saved_tensors
        output = torch.empty_like(ungated)
        operands, gate, raw = _convolved(ctx.sizes, projected, *of_scan, norm_weight)
        for_projected, for_convolved = torch.empty_like(projected), torch.empty_like(raw)
        for_output = (gradient @ out_weight.to(gradient.dtype)).view_as(ungated)
        (for_norm_weight,) = blanks_like(norm_weight)
        if norm_weight is not None:
            read = {"gradient": for_output, "x": ungated, "z": gate, "weight": norm_weight, "scales": scales}
            for_output = blank_like(ungated)
            record("gated_rms_norm_backward", read | {"into": output}, [output, for_output, for_norm_weight])
        for_scan = _Operands(*_scan_backward(operands, ctx.chunk, for_output, for_convolved))  # type: ignore[arg-type]
        rows = gradient.flatten(0, 1)
        for_out = rows.t() @ output.view(len(rows), -1), None if out_bias is None else rows.sum(0)
        for_raw = for_projected.narrow(-1, out_weight.shape[1], raw.shape[-1])
        for_convolved, raw, for_raw = map(_aligned_channels, (for_convolved, raw, for_raw))
        _, *for_conv = convolve_backward(for_convolved, raw, of_scan[0], of_scan[1], into=for_raw)
        return None, None, for_projected, *for_conv, for_scan.dt_bias, for_scan.A, for_scan.D, for_norm_weight, *for_out


def mamba_chunk_scan_combined(*tensors: Tensor, chunk_size: int, return_final_states: bool, **named: Any) -> Any:
    output, last = _ChunkScan.apply(chunk_size, *tensors, *map(named.get, ("D", "z", "dt_bias", "initial_states")))
    return (output, last) if return_final_states else output


def mamba_split_conv1d_scan_combined(
    *tensors: Tensor, chunk_size: int, headdim: int, ngroups: int, **named: Any
) -> Any:
    weights = map(named.get, ("D", "rmsnorm_weight", "outproj_weight", "outproj_bias"))
    return _Mixer.apply(chunk_size, (headdim, ngroups), *tensors, *weights)
