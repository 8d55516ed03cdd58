"""The two files beside a manifest that say what a cache holds: MLC's chat config, and dryfit's note of its origin."""

from typing import Any, Literal

from pydantic import BaseModel

from dryfit._formats.weight_manifest import Count
from dryfit._record.weight_results import Method

CHAT_CONFIG_NAME = "mlc-chat-config.json"
ORIGIN_NAME = "dryfit-origin.json"
TOKENIZER_FILES = (
    "tokenizer.model",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
)
# MLC does not read these, but an unpacked model should have them.
COMPANION_FILES = ("special_tokens_map.json", "chat_template.jinja", "generation_config.json")
TokenIds = int | list[int] | None


class _Stops(BaseModel):
    stop_token_ids: list[int] = []


class ChatConfig(BaseModel):
    """What is read of it. Files of 2023 have hardly any of this."""

    model_config = {
        "protected_namespaces": (),
        "alias_generator": lambda name: name.replace("settings", "model_config"),
    }

    model_type: str | None = None
    model_lib: str | None = None
    quantization: str | None = None
    settings: dict[str, Any] | None = None
    vocab_size: int | None = None
    conv_template: _Stops | str | None = None
    bos_token_id: TokenIds = None
    eos_token_id: TokenIds = None
    tokenizer_files: list[str] = []

    @property
    def quant(self) -> str | None:
        """Before it had a key of its own, it ended the library's name."""
        return self.quantization or (self.model_lib.rpartition("-")[2] if self.model_lib else None)

    @property
    def stop_token_ids(self) -> list[int]:
        return self.conv_template.stop_token_ids if isinstance(self.conv_template, _Stops) else []


class Origin(BaseModel):
    """What MLC's own files do not say. No runtime reads it."""

    format: Literal["dryfit-origin"] = "dryfit-origin"
    format_version: Literal[1] = 1
    quant: str
    method: Method
    config: dict[str, Any]  # the source's
    plain_tensors: dict[str, tuple[tuple[Count, ...], str]] | None = None  # shapes and dtypes, under --keep-names


def token_ids(stated: Any) -> list[int]:
    return [number for number in (stated if isinstance(stated, list) else [stated]) if isinstance(number, int)]
