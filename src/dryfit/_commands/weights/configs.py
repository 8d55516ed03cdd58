"""Reads the JSON files beside a cache's shards: MLC's chat config and dryfit's origin file."""

import json
import math
import os
import stat
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import refuse_lfs_pointer
from dryfit._commands.weights.manifest import Count
from dryfit._commands.weights.result import Method
from dryfit._tables.json_file import Model, read_as

CHAT_CONFIG_NAME = "mlc-chat-config.json"
ORIGIN_NAME = "dryfit-origin.json"
# By their names in safetensors.
CHECKPOINT_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"},
}
_MAX_AXES, _MAX_ITEMS = 32, 2**48


def check_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Refuse a shape that numpy cannot hold. The file's size does not bound a tensor that has an empty axis."""
    if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_ITEMS:
        raise ValueError(f"a tensor may have {_MAX_AXES} axes and {_MAX_ITEMS:.1e} elements at most")
    return shape


def _check_dtype(dtype: str) -> str:
    if dtype not in CHECKPOINT_DTYPES.values():
        raise ValueError("the dtype is not known")
    return dtype


def _listed(stated: Any) -> Any:
    return stated if isinstance(stated, list) else [] if stated is None else [stated]


TokenId = Annotated[int, Field(ge=-1, lt=2**31, strict=True)]  # early Llama configs pad with -1
TokenIds = Annotated[list[TokenId], BeforeValidator(_listed)]  # files hold one, several or null
_PlainTensor = tuple[
    Annotated[tuple[Count, ...], AfterValidator(check_shape)], Annotated[str, AfterValidator(_check_dtype)]
]


class _StopTokens(BaseModel, defer_build=True):
    stop_token_ids: TokenIds = []


class ChatConfig(BaseModel, defer_build=True):
    """The fields of mlc-chat-config.json that dryfit reads. Files from 2023 have few of them."""

    model_type: str | None = None
    model_lib: str | None = None
    quantization: str | None = None
    settings: dict[str, Any] | None = Field(default=None, alias="model_config")
    vocab_size: Count | None = None
    conv_template: _StopTokens | str | None = None
    bos_token_id: TokenIds = []
    eos_token_id: TokenIds = []
    tokenizer_files: list[str] = []

    @property
    def quant(self) -> str | None:
        """The scheme's name. Older files have it only as the suffix of `model_lib`."""
        return self.quantization or (self.model_lib.rpartition("-")[2] if self.model_lib else None)

    @property
    def stop_token_ids(self) -> list[int]:
        return self.conv_template.stop_token_ids if isinstance(self.conv_template, _StopTokens) else []


class Origin(BaseModel):
    """The content of dryfit-origin.json, which records how the cache was packed. No runtime reads it."""

    format: Literal["dryfit-origin"] = "dryfit-origin"
    format_version: Literal[1] = 1
    quant: str
    method: Method
    config: dict[str, Any]  # the source's
    plain_tensors: dict[str, _PlainTensor] | None = None  # shapes and dtypes, under --keep-names


def json_text(content: dict[str, Any]) -> str:
    """Serialize a config, with infinity and NaN encoded as transformers does."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda name: {"__float__": name}), indent=2)


def is_present(path: Path) -> bool:
    """Return whether the path exists. A broken link counts, so that an interrupted download is reported."""
    return os.path.lexists(path)


def check_fetched(path: Path) -> None:
    """Refuse anything but a regular, downloaded file. Call it before opening, since a pipe would block."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DryfitError(f"{path} is not a file. Fetch it again.")
        refuse_lfs_pointer(path)
    except (OSError, ValueError) as error:  # the second is for a name that the system cannot spell
        raise DryfitError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from error


def read_fetched(kind: type[Model], path: Path) -> Model:
    check_fetched(path)
    return read_as(kind, path)


def read_or_default(kind: type[Model], path: Path) -> Model:
    return read_fetched(kind, path) if is_present(path) else kind()
