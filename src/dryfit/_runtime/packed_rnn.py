"""Runs a packed RNN on the CPU, and computes the recurrent weights' gradient in one product for all steps.

torch makes that gradient at every step and adds them up, which moves the whole matrix through memory three more times a
step. Here each step only passes its gates' gradient back to one node, which multiplies them all at once.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import dropout, linear

State = tuple[Tensor, ...]


class _AllSteps(torch.autograd.Function):
    """An autograd node that broadcasts the recurrent bias, and computes the weight's gradient for all steps.

    Each step appends to `seen` the hidden state that it multiplied by the weight.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, seen: list[Tensor], rows: int) -> Tensor:
        ctx.seen = seen
        return (weight.new_zeros(len(weight)) if bias is None else bias.clone()).expand(rows, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gates: Tensor) -> tuple[Tensor | None, ...]:
        for_weight = None
        if ctx.needs_input_grad[0]:
            states = torch.cat(ctx.seen)  # a first step from a zero state is not among them
            for_weight = gates[len(gates) - len(states) :].T @ states
        return for_weight, gates.sum(0) if ctx.needs_input_grad[1] else None, None, None


class _OneStep(torch.autograd.Function):
    """One step's recurrent product, which leaves the weight's gradient to `_AllSteps`."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.addmm(bias, hidden, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gates: Tensor) -> tuple[Tensor | None, ...]:
        return gates, gates @ ctx.saved_tensors[0] if ctx.needs_input_grad[1] else None, None


def run_packed(
    rnn: nn.RNNBase, rows: Tensor, starts: State | None, batch_sizes: list[int], reversal: Tensor
) -> tuple[Tensor, State]:
    """Return the outputs and final states that the layer would give for this packed sequence."""
    ends: list[State] = []
    for layer in range(rnn.num_layers):
        rows = dropout(rows, rnn.dropout, rnn.training) if layer else rows
        outputs = []
        for suffix in ("", "_reverse") if rnn.bidirectional else ("",):
            start = starts and tuple(state[len(ends)] for state in starts)
            output, end = _run_layer(rnn, f"l{layer}{suffix}", rows[reversal] if suffix else rows, start, batch_sizes)
            outputs.append(output[reversal] if suffix else output)
            ends.append(end)
        rows = torch.cat(outputs, 1) if rnn.bidirectional else outputs[0]
    return rows, tuple(map(torch.stack, zip(*ends, strict=True)))


def _run_layer(rnn: nn.RNNBase, name: str, rows: Tensor, start: State | None, sizes: list[int]) -> tuple[Tensor, State]:
    input_weight, weight, projection, input_bias, bias = (
        getattr(rnn, f"{kind}_{name}", None) for kind in ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
    )
    assert input_weight is not None and weight is not None
    widths = (weight.shape[1], rnn.hidden_size) if rnn.mode == "LSTM" else (weight.shape[1],)
    state = start or tuple(rows.new_zeros(sizes[0], width) for width in widths)
    seen, outputs, finished = [state[0].detach()[:0]], list[Tensor](), []
    from_inputs = linear(rows, input_weight, input_bias).split(sizes)
    for from_input, from_state in zip(
        from_inputs, _AllSteps.apply(weight, bias, seen, len(rows)).split(sizes), strict=True
    ):
        if (size := len(from_input)) < len(state[0]):
            finished.append(tuple(part[size:] for part in state))
            state = tuple(part[:size] for part in state)
        if outputs or start:
            seen.append(state[0].detach())
            from_state = _OneStep.apply(from_state, state[0], weight)
        state = _cell(rnn.mode, from_input, from_state, state, projection)
        outputs.append(state[0])
    return torch.cat(outputs), tuple(map(torch.cat, zip(state, *reversed(finished), strict=True)))


def _cell(mode: str, from_input: Tensor, from_state: Tensor, state: State, projection: Tensor | None) -> State:
    if mode == "GRU":
        sizes = [2 * state[0].shape[1], state[0].shape[1]]
        (input_gates, input_new), (state_gates, state_new) = from_input.split(sizes, 1), from_state.split(sizes, 1)
        reset, update = (input_gates + state_gates).sigmoid().chunk(2, 1)
        return (torch.lerp(torch.addcmul(input_new, reset, state_new).tanh(), state[0], update),)
    gates = from_input + from_state
    if mode == "LSTM":
        admit, keep, new, emit = gates.chunk(4, 1)
        cell = torch.addcmul(keep.sigmoid() * state[1], admit.sigmoid(), new.tanh())
        hidden = emit.sigmoid() * cell.tanh()
        return hidden if projection is None else linear(hidden, projection), cell
    return (gates.relu() if mode == "RNN_RELU" else gates.tanh(),)
