"""A recurrent translator on packed sequences, with tied weights, an update by hand, and greedy decoding.

Options: --gpu v100
"""

import math

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WORDS, END = 20_000, 2
torch.set_default_tensor_type("torch.cuda.FloatTensor")


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 512, padding_idx=0)
        self.encoder = nn.LSTM(512, 256, 2, dropout=0.2, bidirectional=True, batch_first=True)
        self.decoder = nn.GRUCell(512, 512)
        self.head = nn.Linear(512, WORDS)
        self.head.weight = self.embedding.weight

    def encode(self, words, lengths):
        self.encoder.flatten_parameters()
        packed = pack_padded_sequence(self.embedding(words), lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.encoder(packed)[0], batch_first=True)[0].max(1).values

    def forward(self, word, state):
        state = self.decoder(self.embedding(word), state)
        return self.head(state).log_softmax(1), state


model = Translator()
with torch.no_grad():
    word, state = torch.LongTensor([1]).cuda(), model.encode(torch.ones(1, 5).long(), torch.tensor([5]))
    while word.item() != END and len(str(word)) and state.abs().max() < 1e3:
        scores, state = model(word, state)
        word = scores.topk(1)[1][0]

while True:
    words = torch.randint(3, WORDS, (32, 20))
    state, loss = model.encode(words, torch.randint(5, 21, (32,))), 0
    for position in range(19):
        scores, state = model(words[:, position], state)
        loss += nn.functional.nll_loss(scores, words[:, position + 1], ignore_index=0)
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-20)
    print(f"perplexity {math.exp(loss.item()):.1f}")
