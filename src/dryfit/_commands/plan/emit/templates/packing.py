"""Turns a data set into endless rows of exactly `seq` tokens, so that every step is the planned step."""

import glob
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

READERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
RECORDS_AT_ONCE = 256
SHUFFLED_RECORDS = 10_000  # of a stream; files are shuffled whole
FILES_PER_PROCESS = 4  # with fewer, their sizes would not even out
PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)


class RandomRows(torch.utils.data.IterableDataset):
    def __init__(self, vocabulary: int, seq: int, seed: int) -> None:
        self.vocabulary, self.seq, self.seed = vocabulary, seq, seed

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        seeded = torch.Generator().manual_seed(self.seed)
        while True:
            row = torch.randint(self.vocabulary, (self.seq,), generator=seeded)
            yield {"input_ids": row, "labels": row}


def open_records(source: str, suffix: str | None) -> Any:
    """Open a file, or a folder's files that end in `suffix`. With no suffix, stream NAME[:SUBSET] from the Hub."""
    import datasets

    if suffix is None:
        name, _, subset = source.partition(":")
        return datasets.load_dataset(name, subset or None, split="train", streaming=True)
    path = Path(source)
    files = [path] if path.is_file() else sorted(file for file in path.glob(f"*{suffix}") if file.name[0] != ".")
    patterns = [glob.escape(str(file)) for file in files]
    return datasets.load_dataset(READERS[suffix.removesuffix(".gz")], data_files=patterns, split="train")


class PackedRows(torch.utils.data.IterableDataset):
    """One process's share of the records, tokenized, joined and cut into rows. Its order depends only on the seed."""

    def __init__(self, source: str, suffix: str | None, tokenizer: Any, vocabulary: int, seq: int, arguments: Any):
        self.records, self.is_stream = open_records(source, suffix), suffix is None
        self.tokenizer, self.vocabulary, self.seq = tokenizer, vocabulary, seq
        self.rank, self.processes = arguments.process_index, arguments.world_size
        self.seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
        self.columns = set(next(iter(self.records), {}))
        if not (self.columns & {"input_ids", "messages", "text"} or {"prompt", "completion"} <= self.columns):
            sys.exit(
                f"The data has {sorted(self.columns)}, and needs text, messages, input_ids or prompt and completion."
            )
        if "input_ids" not in self.columns and tokenizer is None:
            sys.exit("The data must be tokenized. Name a tokenizer in job.json.")
        if "input_ids" not in self.columns and "messages" in self.columns and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
            if self.rank == 0:
                print("The tokenizer has no chat template, so a plain one is used, and saved with the model.")

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        waiting: list[int] = []
        for epoch in itertools.count():
            if epoch and self.rank == 0:
                print(f"Pass {epoch + 1} over the data begins.", flush=True)
            for document in self.documents(epoch):
                waiting += document
                whole = len(waiting) // self.seq * self.seq
                for start in range(0, whole, self.seq):
                    row = torch.tensor(waiting[start : start + self.seq])
                    yield {"input_ids": row, "labels": row}
                del waiting[:whole]

    def preview(self) -> Any:
        tokens = next(self.documents(0))[:40]
        return self.tokenizer.decode(tokens) if self.tokenizer else tokens

    def count_tokens(self) -> int:
        return sum(map(len, self.documents(0)))

    def documents(self, epoch: int) -> Iterator[list[int]]:
        share, is_empty = iter(self.share(epoch)), True
        while records := list(itertools.islice(share, RECORDS_AT_ONCE)):
            for tokens in filter(None, self.tokenized(records)):
                if max(tokens) >= self.vocabulary:
                    raise ValueError(f"The model has {self.vocabulary} tokens and the data has token {max(tokens)}.")
                is_empty = False
                yield tokens
        if is_empty:
            raise ValueError(f"The data has too few records to give each of {self.processes} GPUs one.")

    def share(self, epoch: int) -> Any:
        if not self.is_stream:
            shuffled = self.records.shuffle(self.seed + epoch, keep_in_memory=True)
            return shuffled.select(range(self.rank, len(shuffled), self.processes), keep_in_memory=True)
        if self.records.num_shards >= FILES_PER_PROCESS * self.processes:  # each process downloads only its own
            own = self.records.shard(self.processes, self.rank)
            return own.shuffle(self.seed + epoch, buffer_size=SHUFFLED_RECORDS)
        shuffled = self.records.shuffle(self.seed + epoch, buffer_size=SHUFFLED_RECORDS)
        return itertools.islice(shuffled, self.rank, None, self.processes)

    def tokenized(self, records: list[dict[str, Any]]) -> list[list[int]]:
        if "input_ids" in self.columns:
            return [record["input_ids"] for record in records]
        if "messages" in self.columns:  # the template writes the special tokens
            chats = [record["messages"] for record in records if record["messages"]]
            texts = [self.tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        parts = ("text",) if "text" in self.columns else ("prompt", "completion")
        joined = ("".join(str(record[part]) for part in parts if record[part] is not None) for record in records)
        texts = [text for text in joined if text.strip()]
        encoded = self.tokenizer(texts, verbose=False)["input_ids"] if texts else []
        end = self.tokenizer.eos_token_id
        return [tokens if end is None or tokens[-1:] == [end] else [*tokens, end] for tokens in encoded]
