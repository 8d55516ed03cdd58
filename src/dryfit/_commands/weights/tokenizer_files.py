"""Reads what MLC needs from the tokenizer's files, and copies them."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dryfit._base.errors import ModelError
from dryfit._base.text_file import read_text
from dryfit._commands.weights.configs import TokenId, check_fetched, is_present, read_or_default
from dryfit._models.hub import COMPANION_FILES, TOKENIZER_FILES
from dryfit._tables.json_file import json_in

TOKENIZER_NAME = "tokenizer.json"


class _AddedToken(BaseModel, defer_build=True):
    id: TokenId
    content: str


class _Vocabulary(BaseModel, defer_build=True):
    vocab: dict[str, Any] | list[Any] = []  # a Unigram model has a list of pieces with their scores


class Tokenizer(BaseModel):
    """The fields of tokenizer.json that dryfit reads."""

    added_tokens: list[_AddedToken] = []
    model: _Vocabulary | None = None
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None

    @property
    def length(self) -> int:
        """The number of distinct tokens, with the added ones, or 0 if the vocabulary is not known."""
        if self.model is None or not self.model.vocab:
            return 0
        pieces: Collection[str] = self.model.vocab
        if isinstance(pieces, list):
            pieces = {str(piece[0] if isinstance(piece, list) and piece else piece) for piece in pieces}
        return len(pieces) + len({token.content for token in self.added_tokens if token.content not in pieces})

    @property
    def adds_special_tokens(self) -> bool:
        return any(step.get("special_tokens") for step in _steps(self.post_processor, "TemplateProcessing"))

    def mlc_info(self, has_sentencepiece: bool) -> dict[str, Any]:
        if self.decoder is None:
            is_byte_level, prepends, strips = not has_sentencepiece, has_sentencepiece, has_sentencepiece
        else:
            is_byte_level, strips = bool(_steps(self.decoder, "ByteLevel")), bool(_steps(self.decoder, "Strip"))
            schemes = [step.get("prepend_scheme") or "never" for step in _steps(self.pre_tokenizer, "Metaspace")]
            prepends = bool(_steps(self.normalizer, "Prepend")) or any(scheme != "never" for scheme in schemes)
        return {
            "token_postproc_method": "byte_level" if is_byte_level else "byte_fallback",
            "prepend_space_in_encode": prepends,
            "strip_space_in_decode": strips,
        }


def _steps(stage: dict[str, Any] | None, kind: str) -> list[dict[str, Any]]:
    """Return the steps of one type in a stage of the tokenizer, at any depth of nesting."""
    found, waiting = [], list[Any]([stage])
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict) and item.get("type") == kind:
            found.append(item)
        elif isinstance(item, dict):
            waiting += item.values()
    return found


class _NamedTemplate(BaseModel, defer_build=True):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None


def read_chat_template(folder: Path) -> str:
    """Return the chat template that transformers would apply, or "" if there is none."""
    if is_present(path := folder / "chat_template.jinja"):
        check_fetched(path)
        return read_text(path)
    stated = read_or_default(_TokenizerConfig, folder / "tokenizer_config.json").chat_template or ""
    if isinstance(stated, str):
        return stated
    return next((entry for entry in stated if entry.name == "default"), stated[0]).template


def copy_tokenizer(source: Path, target: Path) -> Any:
    """Copy the tokenizer's files and check each, since a damaged one would otherwise fail only in the runtime.

    Return what tokenizer.json holds, which is too slow to parse twice, or {} if there is none.
    """
    contents = {}
    for path in filter(is_present, (source / name for name in (*TOKENIZER_FILES, *COMPANION_FILES))):
        check_fetched(path)
        if path.suffix == ".json":  # rewritten, for the tokenizers library stops at a byte-order mark
            text, contents[path.name] = _bare_object(path)
            (target / path.name).write_bytes(text.encode())
            continue
        if path.suffix != ".model":
            read_text(path)  # which refuses what is empty or binary
        elif not path.stat().st_size:
            raise ModelError(f"{path} is empty. Fetch it again.")
        shutil.copyfile(path, target / path.name)
    return contents.get(TOKENIZER_NAME, {})


def _bare_object(path: Path) -> tuple[str, Any]:
    """Return the file's text and content if it is one JSON object with no title or code fence, as runtimes require."""
    text = read_text(path)
    content = json_in(path, text, as_config=dict)
    if not (text.lstrip().startswith("{") and text.rstrip().endswith("}")):
        raise ModelError(f"{path} must hold one JSON object and nothing else. Fetch or write it again.")
    return text, content
