"""The uni-skip encoder on sentences of several lengths: padded, packed or trimmed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from dryfit._capture.sources.uniskip import UniSkip
from dryfit._runtime.trimmed_rnn import Trimmed


class PackedEncoder(nn.Module):
    def __init__(self, encoder: UniSkip) -> None:
        super().__init__()
        self.embedding, self.gru = encoder.embedding, encoder.gru

    def forward(self, words: Tensor) -> Tensor:
        lengths = words.ne(0).sum(1).cpu()
        packed = pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        last_state: Tensor = self.gru(packed)[1]
        return last_state[0]


class TrimmedEncoder(nn.Module):
    def __init__(self, encoder: UniSkip) -> None:
        super().__init__()
        self.embedding, self.gru = encoder.embedding, Trimmed(encoder.gru)

    def forward(self, words: Tensor) -> Tensor:
        last_state: Tensor = self.gru(self.embedding(words), mask=words.ne(0))[1]
        return last_state[0]


ENCODERS = {"packed": PackedEncoder, "trimmed": TrimmedEncoder}


def sentences(lengths: Sequence[int], padded_length: int, vocabulary: int) -> Tensor:
    """Return random word ids from 1 up, padded with 0 for the null steps."""
    shape = (len(lengths), padded_length)
    words = torch.randint(1, vocabulary, shape, generator=torch.Generator().manual_seed(0))
    return torch.where(torch.arange(padded_length) < torch.tensor(lengths)[:, None], words, 0)
