"""Reads a row of a data set as what the model would be given: token ids, a text, a chat, or a pair of those."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dryfit._base.errors import DryfitError
from dryfit._lengths.data_files import Row
from dryfit._workload.option import in_words
from dryfit._workload.workload import Objective

Chat = list[dict[str, Any]]
Content = int | str | Chat  # a count of tokens, a text or a chat

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "query")
_ANSWER_COLUMNS = ("completion", "output", "response", "answer", "solution")
_OTHER_TEXT_COLUMNS = ("content", "document", "sentence")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}


class Sample(NamedTuple):
    """One row. A preference pair has two sequences. `size` is in bytes, or in tokens if the row is tokenized."""

    place: str
    sequences: tuple[Content, ...]
    size: int
    tools: Any = None


def sample_of(row: Row, objective: Objective) -> Sample:
    """Return what a row gives this objective. A row that gives it nothing raises DryfitError, which names the row."""
    return _sample(row, _READERS[objective])


def request_of(row: Row) -> Sample:
    """Return a row as a request to a server: its prompt, and then its answer if it has one."""
    return _sample(row, _prompt_and_answer)


def _sample(row: Row, read: Callable[[Mapping[str, Any], str], tuple[Content, ...]]) -> Sample:
    if not isinstance(row.columns, Mapping):
        raise DryfitError(f'{row.place} is no JSON object. Write each as {{"text": "..."}}.')
    columns = {name: value for name, value in row.columns.items() if value is not None}
    sequences = read(columns, row.place)
    tools = _from_cell(columns.get("tools")) or None
    return Sample(row.place, sequences, max(map(size_of, sequences)) + (len(str(tools)) if tools else 0), tools)


def has_media(row: Row) -> bool:
    """Return whether a row has images, video or audio, in a column of their own or as parts of a turn."""
    if any(row.columns.get(name) not in (None, "", []) for name in _MEDIA_COLUMNS):
        return True
    chats = (_from_cell(row.columns.get(name)) for name in (*_CHAT_COLUMNS, "prompt", "chosen"))
    turns = (turn for chat in chats if isinstance(chat, list) for turn in chat)
    contents = (turn.get("content") for turn in turns if isinstance(turn, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, Mapping) and part.get("type") not in (None, "text") for part in parts)


def size_of(sequence: Content) -> int:
    if isinstance(sequence, list):
        return sum(size_of(str(value)) for turn in sequence for value in turn.values())
    return len(sequence.encode(errors="replace")) if isinstance(sequence, str) else sequence


def _supervised(columns: Mapping[str, Any], place: str) -> tuple[Content, ...]:
    if "input_ids" in columns:
        return (_token_count(columns, "input_ids", place),)
    if name := _first(columns, _CHAT_COLUMNS):
        return ([*_system_turn(columns), *_chat(columns[name], name, place)],)
    if "text" in columns:
        return (_part(columns, "text", place, may_be_chat=False),)
    if (answer := _first(columns, (*_ANSWER_COLUMNS, "chosen"))) and (prompt := _prompt(columns, place)) is not None:
        return (_joined(prompt, _part(columns, answer, place)),)
    if name := _first(columns, _OTHER_TEXT_COLUMNS):
        return (_part(columns, name, place, may_be_chat=False),)
    raise _lacking(columns, place, "training needs text, messages, input_ids, or prompt and completion")


def _preference(columns: Mapping[str, Any], place: str) -> tuple[Content, ...]:
    if not {"chosen", "rejected"} <= columns.keys():
        raise _lacking(columns, place, "DPO needs chosen and rejected")
    prompt = _prompt(columns, place)
    sides = (_part(columns, side, place) for side in ("chosen", "rejected"))
    # A side that has a user's turn repeats the prompt.
    return tuple(side if prompt is None or _has_user_turn(side) else _joined(prompt, side) for side in sides)


def _prompt_alone(columns: Mapping[str, Any], place: str) -> tuple[Content, ...]:
    if (prompt := _prompt(columns, place)) is None:
        raise _lacking(columns, place, "GRPO needs a prompt")
    return (prompt,)


def _prompt_and_answer(columns: Mapping[str, Any], place: str) -> tuple[Content, ...]:
    if "input_ids" in columns:
        return (_token_count(columns, "input_ids", place),)
    prompt, answer = _prompt(columns, place), _first(columns, (*_ANSWER_COLUMNS, "chosen"))
    if name := _first(columns, _CHAT_COLUMNS):
        prompt = [*_system_turn(columns), *_chat(columns[name], name, place)]
    elif answer:
        said = _part(columns, answer, place)
        if isinstance(prompt, str) and isinstance(said, str):
            return prompt, said
        prompt = said if _has_user_turn(said) else prompt and _joined(prompt, said)
    if isinstance(prompt, list):
        last = max((number for number, turn in enumerate(prompt) if turn["role"] == "assistant"), default=0)
        # An answer's reasoning and tool calls are generated too.
        parts = (str(value) for key, value in prompt[last].items() if key != "role") if last else ()
        return (prompt[:last], "".join(parts)) if last else (prompt,)
    if prompt is not None:
        return (prompt,)
    if name := _first(columns, ("text", *_OTHER_TEXT_COLUMNS)):
        return (_part(columns, name, place, may_be_chat=False),)
    raise _lacking(columns, place, "a request needs messages, a prompt, text or input_ids", instead="--seq")


_READERS = {"sft": _supervised, "dpo": _preference, "grpo": _prompt_alone}


def _prompt(columns: Mapping[str, Any], place: str) -> str | Chat | None:
    """Return `prompt` as it is. Other columns, such as Alpaca's, become a chat, since a trainer wraps them too."""
    name = _first(columns, (*_PROMPT_COLUMNS, *_CHAT_COLUMNS, "input"))
    if name is None:
        return None
    prompt = _part(columns, name, place)
    if isinstance(prompt, list):
        return [*_system_turn(columns), *prompt]
    if name == "prompt":
        return prompt
    context = [str(columns[other]) for other in ("input", "context") if other != name and columns.get(other)]
    history = _from_cell(columns.get("history"))
    earlier = [str(said) for pair in history for said in pair] if isinstance(history, list) else []
    turns = [{"role": ("user", "assistant")[number % 2], "content": said} for number, said in enumerate(earlier)]
    return [*_system_turn(columns), *turns, {"role": "user", "content": "\n".join([prompt, *context])}]


def _part(columns: Mapping[str, Any], name: str, place: str, *, may_be_chat: bool = True) -> str | Chat:
    value = _from_cell(columns[name]) if may_be_chat else columns[name]
    turns = [value] if isinstance(value, Mapping) else value
    if may_be_chat and isinstance(turns, list) and turns and all(isinstance(turn, Mapping) for turn in turns):
        return _chat(turns, name, place)
    if isinstance(columns[name], str | int | float):
        return str(columns[name])
    raise DryfitError(f"{place} needs a string in {name!r}. Repair it.")


def _chat(value: Any, name: str, place: str) -> Chat:
    turns = _from_cell(value)
    if not (isinstance(turns, list) and all(isinstance(t, Mapping) and ("role" in t or "from" in t) for t in turns)):
        raise DryfitError(
            f'{place} needs a list such as [{{"role": "user", "content": "..."}}] in {name!r}. Repair it.'
        )
    return [_turn(turn) for turn in turns]


def _turn(turn: Mapping[str, Any]) -> dict[str, Any]:
    if "role" not in turn:
        return {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": str(turn.get("value") or "")}
    content = turn.get("content") or ""
    if isinstance(content, list):  # of texts and images
        content = "".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    return {name: value for name, value in turn.items() if value is not None} | {"content": str(content)}


def _joined(prompt: str | Chat, answer: str | Chat) -> str | Chat:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return asked + ([{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer)


def _token_count(columns: Mapping[str, Any], name: str, place: str) -> int:
    ids = _from_cell(columns[name])
    if not (isinstance(ids, list) and set(map(type, ids)) <= {int} and min(ids, default=0) >= 0):
        raise DryfitError(f"{place} needs a list of token ids in {name!r}. Repair it.")
    return len(ids)


def _from_cell(value: Any) -> Any:
    """Return the list that a table's cell holds as JSON, or else the value itself."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _system_turn(columns: Mapping[str, Any]) -> Chat:
    return [{"role": "system", "content": str(columns["system"])}] if columns.get("system") else []


def _has_user_turn(side: str | Chat) -> bool:
    return isinstance(side, list) and any(turn["role"] == "user" for turn in side)


def _first(columns: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in columns), None)


def _lacking(columns: Mapping[str, Any], place: str, need: str, instead: str = "--mean-seq") -> DryfitError:
    has = in_words([repr(name) for name in columns]) or "no columns"
    return DryfitError(f"{place} has {has}, and {need}. Rename or add a column, or give {instead} instead of --data.")
