"""The uni-skip sentence encoder of Kiros et al., "Skip-Thought Vectors" (2015)."""

from torch import Tensor, nn

from dryfit._capture.examples import filled
from dryfit._capture.source import Building, Example, Source
from dryfit._workload.workload import Workload

DEFAULT_LENGTH = 20


class UniSkip(nn.Module):
    def __init__(self, vocabulary: int = 20_000, embedding_size: int = 620, hidden_size: int = 2400) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding_size, padding_idx=0)
        self.gru = nn.GRU(embedding_size, hidden_size, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        last_state: Tensor = self.gru(self.embedding(words))[1]
        return last_state[0]


def load_uniskip(building: Building) -> Source:
    def example(workload: Workload) -> Example:
        length = workload.seq or DEFAULT_LENGTH
        return Example((filled((workload.micro_batch, length), 1),), resolved={"seq": length})

    with building():
        return Source(UniSkip(), example)
