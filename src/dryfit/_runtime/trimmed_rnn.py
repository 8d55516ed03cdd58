"""A recurrent layer that does no work for null steps, after the trimZero of Torch7's rnn package."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dryfit._base.errors import WorkloadError
from dryfit._capture import torch_private
from dryfit._runtime.packed_rnn import run_packed


class _Packing(NamedTuple):
    """The non-null steps in packed order: by position within their sequence, longest sequence first."""

    times: Tensor
    samples: Tensor
    longest_first: Tensor  # the samples that have any real step
    batch_sizes: list[int]
    reversal: Tensor  # the rows in the order that runs each sequence backwards


def _packing(mask: Tensor) -> _Packing:
    lengths, longest_first = mask.sum(0).sort(descending=True, stable=True)
    sizes = (lengths > torch.arange(int(lengths[0]), device=mask.device)[:, None]).sum(1)
    first_rows, columns = sizes.cumsum(0) - sizes, longest_first.argsort()
    times, samples = mask.nonzero(as_tuple=True)
    places, columns = (mask.cumsum(0) - 1)[times, samples], columns[samples]
    order = (first_rows[places] + columns).argsort()
    reversal = (first_rows[lengths[columns] - 1 - places] + columns)[order]
    batch_sizes = sizes.tolist()
    return _Packing(times[order], samples[order], longest_first[: sum(batch_sizes[:1])], batch_sizes, reversal)


class Trimmed(nn.Module):
    """A wrapper of an RNN that skips null steps. `dryfit.trimmed` documents it."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        if not isinstance(rnn, nn.GRU | nn.LSTM | nn.RNN):
            raise WorkloadError(f"trimmed wraps an nn.GRU, nn.LSTM or nn.RNN, and not a {type(rnn).__name__}.")
        super().__init__()
        self.rnn = rnn

    def forward(self, input: Tensor, hx: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        rnn, is_lstm = self.rnn, isinstance(self.rnn, nn.LSTM)
        if not isinstance(input, Tensor) or input.dim() not in (2, 3) or input.shape[-1] != rnn.input_size:
            raise WorkloadError(
                f"The input must be a padded tensor whose last axis is {rnn.input_size}. Do not pack it."
            )
        mask = input.ne(0).any(-1) if mask is None else mask.to(input.device, torch.bool)
        if mask.shape != input.shape[:-1]:
            raise WorkloadError(f"The mask has the shape {tuple(mask.shape)}. Give it {tuple(input.shape[:-1])}.")
        given = None if hx is None else tuple(hx) if is_lstm else (hx,)
        if input.dim() == 2:
            output, states = self._run(input[:, None], given and tuple(s[:, None] for s in given), mask[:, None])
            output, states = output[:, 0], tuple(state[:, 0] for state in states)
        elif rnn.batch_first:
            output, states = self._run(input.transpose(0, 1), given, mask.T)
            output = output.transpose(0, 1)
        else:
            output, states = self._run(input, given, mask)
        return output, states if is_lstm else states[0]

    def _run(self, steps: Tensor, given: tuple[Tensor, ...] | None, mask: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        rnn, (length, batch, _) = self.rnn, steps.shape
        directions, width = 2 if rnn.bidirectional else 1, rnn.proj_size or rnn.hidden_size
        widths = (width, rnn.hidden_size) if isinstance(rnn, nn.LSTM) else (width,)
        shapes = [(rnn.num_layers * directions, batch, size) for size in widths]
        if given and [tuple(state.shape) for state in given] != shapes:
            raise WorkloadError(f"The initial state has the shape {tuple(given[0].shape)}. Give it {shapes[0]}.")
        initial = given or tuple(steps.new_zeros(shape) for shape in shapes)
        packing = _packing(mask) if mask.numel() else None
        if packing is None or not packing.batch_sizes:  # the empty sum keeps the result in the graph
            nothing = sum(tensor.flatten()[:0].sum() for tensor in (steps, *rnn.parameters()))
            return steps.new_zeros(length, batch, directions * width) + nothing, tuple(s + nothing for s in initial)

        rows = steps[packing.times, packing.samples]
        starts = given and tuple(state[:, packing.longest_first] for state in given)
        if self._uses_own_loop(rows):
            rows, ends = run_packed(rnn, rows, starts, packing.batch_sizes, packing.reversal)
        else:
            sequence = PackedSequence(rows, torch.tensor(packing.batch_sizes, device="cpu"))
            packed, last = rnn(sequence, starts and (starts if len(starts) > 1 else starts[0]))
            rows, ends = packed.data, last if isinstance(last, tuple) else (last,)
        output = rows.new_zeros(length, batch, directions * width).index_put_((packing.times, packing.samples), rows)
        pairs = zip(initial, ends, strict=True)
        return output, tuple(state.to(end.dtype).index_copy(1, packing.longest_first, end) for state, end in pairs)

    def _uses_own_loop(self, rows: Tensor) -> bool:
        """Return whether to use the faster CPU loop. Other devices, subclasses and hooks need the layer's own."""
        is_plain = type(self.rnn) in (nn.GRU, nn.LSTM, nn.RNN) and not torch_private.has_forward_hooks(self.rnn)
        return is_plain and rows.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
