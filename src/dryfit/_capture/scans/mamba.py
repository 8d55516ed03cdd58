"""Mamba's selective scan, with the tensors that mamba_ssm 2.3 makes and keeps.

The input x, the time step and the gate z are batch x channels x tokens; B and C are batch x state x tokens.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dryfit._capture.autocast import cast_for_matmul
from dryfit._capture.scans.convolution import convolve, convolve_backward
from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record, with_unit_stride

_CHUNK_TOKENS = 2048  # the kernel keeps one state for each
_OPERANDS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")


def _scan(operands: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output after the gate and before it, and the chunks' states."""
    (batch, channels, tokens), z = operands["x"].shape, operands["z"]
    states = blank(batch, channels, math.ceil(tokens / _CHUNK_TOKENS), 2 * operands["A"].shape[-1])
    ungated = blank_like(operands["dt"])
    output = ungated if z is None else blank_like(z)
    record("selective_scan", operands, [output, states, None if z is None else ungated])
    return output, ungated, states


def _scan_backward(operands: dict[str, Any], read: dict[str, Any], gradients: Gradients) -> None:
    sums = [blank_like(operands[name], torch.float32) for name in "BC"]  # over the channels
    record("selective_scan_backward", operands | read, [*gradients, *sums])


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        tensors = tuple(None if tensor is None else with_unit_stride(tensor, -1) for tensor in tensors)
        output, ungated, states = _scan(dict(zip(_OPERANDS, tensors, strict=True)))
        ctx.save_for_backward(*tensors, states, None if output is ungated else ungated)
        return output, states[:, :, -1, 1::2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        *tensors, states, ungated = ctx.saved_tensors
        read = {"gradient": with_unit_stride(gradient, -1), "states": states, "ungated": ungated}
        gradients = blanks_like(*tensors)
        _scan_backward(dict(zip(_OPERANDS, tensors, strict=True)), read, gradients)
        return gradients


def _time_step(projected: Tensor, weight: Tensor, batch: int) -> Tensor:
    return (weight @ projected[:, : weight.shape[1]].t()).view(len(weight), batch, -1).transpose(0, 1)


def _token_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _channel_rows(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)


class _Mixer(torch.autograd.Function):
    """All of a mixer after its first projection. Backward computes the convolution and the time step again."""

    @staticmethod
    def forward(ctx: Any, xz: Tensor, conv_weight: Tensor, conv_bias: Tensor | None, *weights: Any) -> Tensor:
        x_weight, dt_weight, out_weight, out_bias = cast_for_matmul(weights[:4])
        (decay, skip, dt_bias), batch, xz = weights[4:], len(xz), with_unit_stride(xz, -1)
        x, z = xz.chunk(2, dim=1)
        convolved = convolve(x, conv_weight.squeeze(1), conv_bias)
        projected = linear(_token_rows(convolved), x_weight)
        dt = _time_step(projected, dt_weight, batch)
        of_state = projected[:, dt_weight.shape[1] :].unflatten(0, (batch, -1)).transpose(1, 2)
        b, c = (half.contiguous() for half in of_state.chunk(2, dim=1))
        tensors = (convolved, dt, decay, b, c, skip, z, dt_bias)
        output, ungated, states = _scan(dict(zip(_OPERANDS, tensors, strict=True)))
        kept = (xz, conv_weight, conv_bias, x_weight, dt_weight, out_weight, projected, states, ungated)
        ctx.save_for_backward(*kept, decay, b, c, skip, dt_bias)
        del convolved, dt, tensors
        ctx.has_bias = out_bias is not None
        return linear(output.transpose(1, 2), out_weight, out_bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        xz, conv_weight, conv_bias, x_weight, dt_weight, out_weight, projected, states, ungated, *small = (
            ctx.saved_tensors
        )
        (x, z), batch, rank, conv_weight = xz.chunk(2, dim=1), len(xz), dt_weight.shape[1], conv_weight.squeeze(1)
        rows = with_unit_stride(gradient, -1).flatten(0, 1)
        convolved, dt = convolve(x, conv_weight, conv_bias), _time_step(projected, dt_weight, batch)
        for_xz = torch.empty_like(xz)
        for_x, for_z = for_xz.chunk(2, dim=1)
        for_output = (out_weight.t() @ rows.t()).unflatten(1, (batch, -1)).transpose(0, 1)

        operands = dict(zip(_OPERANDS, (convolved, dt, *small[:4], z, small[4]), strict=True))
        for_convolved, for_dt, output = map(blank_like, (convolved, dt, ungated))
        for_decay, for_b, for_c, for_skip, for_dt_bias = blanks_like(*small)
        read = {"gradient": for_output, "states": states, "ungated": ungated, "into": for_z}
        made = (for_convolved, for_dt, for_decay, for_b, for_c, for_skip, for_z, for_dt_bias, output)
        _scan_backward(operands, read, made)
        del made

        for_out_weight, for_out_bias = rows.t() @ _channel_rows(output).t(), rows.sum(0) if ctx.has_bias else None
        for_projected, for_dt = torch.empty_like(projected), _channel_rows(for_dt)
        for_dt_weight = for_dt @ projected[:, :rank]
        for_projected[:, :rank] = for_dt.t() @ dt_weight
        for_convolved = _channel_rows(for_convolved)
        for_x_weight = for_projected.t() @ _token_rows(convolved)
        for_convolved = for_convolved.addmm_(x_weight.t(), for_projected.t()).unflatten(1, (batch, -1)).transpose(0, 1)
        _, for_filter, for_conv_bias = convolve_backward(for_convolved, x, conv_weight, conv_bias, into=for_x)
        assert for_filter is not None
        of_projections = (for_x_weight, for_dt_weight, for_out_weight, for_out_bias)
        return for_xz, for_filter.unsqueeze(1), for_conv_bias, *of_projections, for_decay, for_skip, for_dt_bias


def selective_scan_fn(*tensors: Tensor, return_last_state: bool = False, **named: Any) -> Any:
    output, state = _SelectiveScan.apply(*tensors, *map(named.get, ("D", "z", "delta_bias")))
    return (output, state) if return_last_state else output


def mamba_inner_fn(*tensors: Tensor | None, delta_bias: Tensor | None = None, **_: Any) -> Any:
    *through_decay, _b, _c, skip = tensors  # B and C come from the input, and are None here
    return _Mixer.apply(*through_decay, skip, delta_bias)


def selective_state_update(state: Tensor, *tensors: Tensor | None, **named: Any) -> Tensor:
    """Advance the state of Mamba or Mamba-2 by one token, in place."""
    operands: dict[str, Any] = {name: named.get(name) for name in _OPERANDS} | dict(
        zip(_OPERANDS, tensors, strict=False)
    )
    output = blank_like(operands["x"])
    record("selective_scan_step", {"state": state} | operands, [state, output])
    return output
