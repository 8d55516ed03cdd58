"""The lengths of a server's requests, as a data set gives them."""

import pytest
from test_lengths import chat, model, words, write_lines  # noqa: F401  (a fixture)

from dryfit._base.errors import DryfitError
from dryfit._lengths.distribution import Tokenizer
from dryfit._serving.scheduling.data_lengths import lengths_in


@pytest.fixture
def read(model, tmp_path):  # noqa: F811
    def read(rows, seq=None, new_tokens=None, source=model):
        path = write_lines(tmp_path / "requests.jsonl", rows)
        return lengths_in(str(path), Tokenizer(source), seq, new_tokens, uses_cache=False)

    return read


# A word is a token, a turn adds two, the template opens the answer with one, and an answer ends with one.
@pytest.mark.parametrize(
    ("row", "lengths"),
    [
        ({"messages": chat(3, 4)}, (6, 5)),
        ({"messages": chat(3, 4) + chat(5, 6)}, (19, 7)),
        ({"messages": chat(3, 4) + chat(5, 6)[:1]}, (6, 5)),
        ({"messages": chat(3, 4)[:1]}, (6, 99)),
        ({"conversations": [{"from": "human", "value": words(3)}, {"from": "gpt", "value": words(4)}]}, (6, 5)),
        ({"system": words(2), "question": words(3), "answer": words(4)}, (10, 5)),
        ({"prompt": words(3), "completion": words(4)}, (3, 5)),
        ({"chosen": chat(3, 4), "rejected": chat(3, 9)}, (6, 5)),
        ({"prompt": words(3)}, (3, 99)),
        ({"text": words(5)}, (5, 99)),
        ({"input_ids": [4, 5, 6]}, (3, 99)),
    ],
)
def test_a_prompt_is_all_before_the_last_answer(read, row, lengths):
    assert read([row], new_tokens=99)[0] == (lengths,)


def test_cuts_and_missing_answers_are_said(read):
    rows = [{"messages": chat(30, 4)}, {"messages": chat(3, 40)}, {"text": words(5)}]
    lengths, assumptions, warnings = read(rows, seq=10, new_tokens=20)
    assert (lengths, warnings) == (((10, 5), (6, 20), (5, 20)), [])
    assert assumptions[1:] == [
        "1 of 3 prompts have no answer, and get 20 tokens",
        "--seq cuts 1 of 3 prompts",
        "--new-tokens cuts 1 of 3 answers",
    ]
    assert read(rows)[0][2] == (5, 23)


def test_without_a_tokenizer_lengths_follow_from_bytes(read):
    lengths, _, warnings = read([{"prompt": "a" * 400, "completion": "b" * 40}], source=None)
    assert lengths == ((101, 11),)
    assert "4 bytes" in warnings[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "no answers. Give their length with --new-tokens"),
        ({"text": ""}, "holds no prompts"),
        ({"label": 1}, "Line 1 of .* has 'label', and a request needs"),
    ],
)
def test_data_that_gives_no_requests_is_refused(read, row, message):
    with pytest.raises(DryfitError, match=message):
        read([row])
