"""Samples of uneven length: reading them, batching them, and what a step on them takes."""

import csv
import gzip
import json
import random
import sys
from itertools import product
from statistics import mean
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from small_models import LLAMA
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

import dryfit
from dryfit._lengths import distribution, sampling
from dryfit._lengths.batches import Batches
from dryfit._lengths.distribution import Distribution, Tokenizer, assumed_distribution, measured_distribution
from dryfit._workload.habits.batching import BatchingHabits

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'alien' %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ m.role }} {{ m.content }} </s> {% endfor %}{{ 'assistant' if add_generation_prompt }}"
)


def words(count):
    return " ".join(["word"] * count)


def chat(asked, answered):
    return [{"role": "user", "content": words(asked)}, {"role": "assistant", "content": words(answered)}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder whose tokenizer makes one token of each word, and adds two to each turn of a chat."""
    folder, backend = tmp_path_factory.mktemp("model"), Backend(models.WordLevel({"?": 0, "</s>": 1}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return str(folder)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measured(path, model, objective="sft"):
    return measured_distribution(str(path), Tokenizer(model), objective, uses_cache=False)


def batches_of(tokens, cap, packs=False, **habits):
    lengths = Distribution(tokens, tokens, max(tokens), len(tokens), True, [], [])
    return Batches(lengths, cap, BatchingHabits(**habits), packs=packs)


@pytest.mark.parametrize(
    ("objective", "row", "tokens"),
    [
        ("sft", {"text": words(5), "id": 3}, 6),
        ("sft", {"content": words(5)}, 6),
        ("sft", {"input_ids": [4, 5, 6]}, 3),
        ("sft", {"messages": chat(3, 4)}, 11),
        ("sft", {"messages": json.dumps(chat(3, 4))}, 11),
        ("sft", {"messages": [{"role": "user", "content": [{"type": "text", "text": words(3)}]}]}, 5),
        ("sft", {"conversations": [{"from": "human", "value": words(3)}], "system": words(2)}, 9),
        ("sft", {"prompt": words(2) + " ", "completion": words(3)}, 6),
        ("sft", {"prompt": chat(3, 4)[:1], "completion": chat(3, 4)[1:]}, 11),
        ("sft", {"instruction": words(2), "input": words(1), "output": words(4)}, 11),
        ("dpo", {"prompt": words(2) + " ", "chosen": words(3), "rejected": words(7)}, 10),
        ("dpo", {"prompt": words(3), "chosen": chat(3, 4), "rejected": chat(3, 1)}, 11),
        ("grpo", {"prompt": chat(3, 4)[:1], "answer": words(50)}, 6),
    ],
)
def test_each_form_of_row_has_the_tokens_that_its_words_make(model, tmp_path, objective, row, tokens):
    assert measured(write_lines(tmp_path / "a.jsonl", [row]), model, objective).tokens == [tokens]


def test_every_way_of_saving_the_rows_gives_the_same_lengths(model, tmp_path):
    rows = [{"text": f'a, "b";\n{words(count)}'} for count in (1, 9, 4)]
    lines = write_lines(tmp_path / "a.jsonl", rows).read_text()
    (tmp_path / "b.JSON").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    (tmp_path / "c.jsonl").write_text(f"\n{lines}\n", "utf-16", newline="\r\n")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "e.parquet")
    for name, delimiter in (("f.csv", ","), ("g.csv", ";"), ("h.tsv", "\t")):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("id", " Text"), *enumerate(r["text"] for r in rows), ()])
    (tmp_path / "parts").mkdir()
    write_lines(tmp_path / "parts/0.json", rows[:1]), write_lines(tmp_path / "parts/1.json", rows[1:])
    (tmp_path / "parts/dataset_info.json").write_text("{}")
    assert {path.name: measured(path, model).tokens for path in tmp_path.iterdir()} == {
        path.name: [4, 12, 7] for path in tmp_path.iterdir()
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "Line 3 .* not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"x": 1, "y": "b"}', "Line 2 .* 'x' and 'y'"),
        ("a.jsonl", b'{"messages": [{"role": "alien", "content": "a"}]}', "Line 1 .* no such role"),
        ("a.json", b'[{"text": "a"}, {"text": ["b"]}]', "Record 2 .* a string"),
        ("a.csv", b"text\na\nb,c\n", "Row 3 .* more cells"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "UTF-8"),
        ("a.jsonl", b"", "nothing to train on"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_a_bad_row_is_named_by_its_number(model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dryfit.DryfitError, match=message):
        measured(tmp_path / name, model)


def test_a_large_file_is_sampled_evenly_and_its_longest_row_is_found(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "DRAWN_SAMPLES", 200)
    monkeypatch.setattr(sampling, "LARGEST_SAMPLES", 10)
    counts = [*(1 + number // 30 for number in range(1500)), 400]  # sorted, as some data sets are
    path = write_lines(tmp_path / "a.jsonl", ({"text": words(count)} for count in counts))
    found = measured(path, model)
    assert (found.samples, found.longest_tokens, len(found.tokens)) == (1501, 401, 200)
    assert mean(found.tokens) == pytest.approx(mean(counts) + 1, rel=0.1) and "streamed" in found.assumptions[0]
    monkeypatch.setattr(distribution, "MAX_STREAMED_ROWS", 700)
    assert measured(path, model).longest_tokens is None


def test_a_data_set_on_the_hub_is_streamed(model, monkeypatch):
    class Stream(list):
        info = SimpleNamespace(splits={"train": SimpleNamespace(num_examples=50)})

    def load_dataset(*names, split, streaming):
        assert (names, split, streaming) == (("owner/name", "part"), "train", True)
        return Stream([{"text": words(3)}] * 50)

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.setattr(distribution, "MAX_HUB_ROWS", 20)
    found = measured("owner/name:part", model)
    assert found.tokens == [4] * 20 and found.samples == pytest.approx(50, abs=3) and found.longest_tokens is None


@given(st.integers(1, 4096))
def test_assumed_lengths_have_the_mean_that_was_given(mean_tokens):
    assert mean(assumed_distribution(mean_tokens, 4096).tokens) == pytest.approx(mean_tokens, abs=0.5)


@pytest.mark.parametrize(("batch", "ranks", "count"), [(1, 1, 1), (3, 1, 1), (2, 2, 1), (1, 2, 2), (1, 3, 1)])
def test_the_slowest_ranks_mean_length_is_that_of_every_possible_step(batch, ranks, count):
    tokens = [128, 200, 500, 1500]
    steps = np.array(list(product(np.minimum(tokens, 1024), repeat=batch * ranks * count)))
    expected = steps.reshape(-1, ranks, count, batch).max(axis=3).mean(axis=2).max(axis=1).mean()
    batches = batches_of(tokens, 1024)
    lengths = [shape.seq for shape in batches.shapes]
    assert batches.shares(batch, ranks, count) @ lengths == pytest.approx(expected, rel=0.02)


def test_what_is_lost_to_padding_and_truncation_is_counted():
    tokens = [100, 300, 600, 2000]
    cut = batches_of(tokens, 1000, pad_to="cap").summary(1)
    assert (cut.padding_share, cut.truncated_share, cut.overlong_share) == pytest.approx((0.5, 1 / 3, 0.25))
    assert batches_of(tokens, 1000, overlong="drop").summary(1).truncated_share == pytest.approx(2 / 3)
    assert batches_of(tokens, 1000, pad_to="none").summary(4).padding_share == 0
    assert batches_of(tokens * 50, 1000, group_by_length=True).summary(4).padding_share < 0.03
    wrapped, fitted = (batches_of([600] * 99, 1000, True, packer=kind).summary(1) for kind in ("wrapped", "best-fit"))
    assert (wrapped.samples_per_row, fitted.samples_per_row, fitted.padding_share) == pytest.approx((5 / 3, 1, 0.4))


def test_time_is_the_mean_over_the_samples_and_memory_that_of_the_longest(model, tmp_path):
    counts, seeded = (90, 330, 700, 1700), random.Random(0)
    counts = [counts[seeded.choice([0, 0, 1, 1, 1, 2, 3])] for _ in range(40)]
    data = write_lines(tmp_path / "a.jsonl", ({"input_ids": [1] * count} for count in counts))
    options = {"gpu": "t4", "precision": "fp32"}
    each = {count: dryfit.speed(model, seq=count, **options).step_seconds for count in set(counts)}
    uneven = dryfit.speed(model, seq=4096, data=data, **options)
    assert uneven.step_seconds == pytest.approx(mean(map(each.get, counts)), rel=0.08)
    assert uneven.tokens_per_second == pytest.approx(mean(counts) / uneven.step_seconds)
    assert sum(uneven.seconds_by_kind.values()) == pytest.approx(uneven.step_seconds)
    packed = dryfit.speed(model, seq=4096, data=data, packing=True, **options)
    assert uneven.lengths.packing_saves_share == pytest.approx(1 - uneven.tokens_per_second / packed.tokens_per_second)
    memory = dryfit.memory(model, seq=4096, data=data, **options)
    assert (memory.workload.seq, memory.lengths.longest_row_tokens) == (4096, 1728)
    assert memory.peak_allocated_bytes == dryfit.memory(model, seq=1728, **options).peak_allocated_bytes


def test_a_padded_batch_pays_for_its_mask_unless_attention_skips_padding(model):
    def peak(**options):
        return dryfit.memory(model, seq=512, batch=2, precision="bf16", **options).peak_allocated_bytes

    assert peak(mean_seq=100, habit="varlen_attention=true") == peak() < peak(mean_seq=100) - 2 * 512 * 512 * 2


def test_without_a_tokenizer_lengths_are_estimated_and_memory_is_for_the_cap(config_file, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "x" * 400}])
    memory = dryfit.memory(config_file(LLAMA), seq=512, data=data)
    assert (memory.lengths.mean_tokens, memory.lengths.longest_row_tokens) == (101, 512)
    assert "--tokenizer" in memory.warnings[0]


@pytest.mark.parametrize(
    "media", [{"images": ["cat.png"]}, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}]
)
def test_rows_with_images_do_not_shorten_the_longest_batch(tmp_path, model, media):
    plain = {"messages": chat(3, 4), "images": []}
    assert measured(write_lines(tmp_path / "text.jsonl", [plain]), model).longest_tokens == 11
    found = measured(write_lines(tmp_path / "mixed.jsonl", [plain, plain | media]), model)
    assert found.longest_tokens is None and found.warnings[0].startswith("Line 2")
