"""The options of `serve`. Those that share a name with a workload's option mean something else to an engine."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidateAs
from pydantic_core import PydanticCustomError

from dryfit._base.text_file import FilePath
from dryfit._commands.serve.splits import MAX_REPLICA_GPUS
from dryfit._console.shared_options import ENGINE, LIMITS, LOAD
from dryfit._serving.replica import EngineName, Quant
from dryfit._serving.scheduling.load import MAX_RATE, MAX_REQUESTS, MAX_USERS
from dryfit._workload import synonyms
from dryfit._workload.option import Option
from dryfit._workload.quantities import Length, Quantity
from dryfit._workload.synonyms import Synonyms
from dryfit._workload.workload import MAX_SEQ

DEFAULT_PROMPT_TOKENS, DEFAULT_ANSWER_TOKENS = 1024, 128  # as in `vllm bench serve`
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SECONDS_IN = {"": 1.0, "s": 1.0, "sec": 1.0, "ms": 1e-3, "min": 60.0}


def _in_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"([+-]?\d*\.?\d+(?:e[+-]?\d{1,3})?) ?([a-z]*)", value.strip().lower())
    if found is None or found[2] not in _SECONDS_IN:
        raise PydanticCustomError("duration", "it should be seconds, or a time such as 2s or 50ms")
    return float(f"{float(found[1]) * _SECONDS_IN[found[2]]:.12g}")


def _as_text(value: object) -> object:
    if isinstance(value, float):
        raise PydanticCustomError("release", "it should be a text, since the number 0.10 is also 0.1")
    return value


_Seconds = ValidateAs(Annotated[float, Field(gt=0, le=1e6), BeforeValidator(_in_seconds)], float)  # type: ignore[arg-type]
_ENGINES = Synonyms({"trtllm": "tensorrt-llm trt-llm tensorrt"})
_PRECISIONS = Synonyms(
    {"bf16": "bfloat16", "fp16": "float16 half", "fp32": "float32"},
    near={"fp8 int8 int4": "that is a format of weights. Give it to --quant"},
)
_QUANTS = Synonyms(
    {"int4": "awq gptq w4a16", "int8": "w8a8"},
    near={"nf4 nf4-double": "bitsandbytes is not modelled in engines. Use int4", "fp4": "use mxfp4 or nvfp4"},
)
_CACHE_DTYPES = Synonyms({"fp8": "fp8_e4m3 fp8_e5m2", "bf16": "bfloat16", "fp16": "float16", "auto": "model"})

Seq = Annotated[
    int | None,
    Field(ge=1, le=MAX_SEQ),
    Length,
    Option("Tokens in a prompt, or their cap with --data. 8k is 8192.", default=str(DEFAULT_PROMPT_TOKENS), group=LOAD),
]
NewTokens = Annotated[
    int | None,
    Field(ge=1, le=2**20),
    Length,
    Option("Tokens in an answer.", default=f"those of --data, else {DEFAULT_ANSWER_TOKENS}", group=LOAD),
]
SharedPrefix = Annotated[
    int | None, Field(ge=0, le=MAX_SEQ), Length, Option("Tokens of the prompt that all requests share.", group=LOAD)
]
Data = Annotated[
    FilePath | None,
    Option("Real requests, for their lengths: a file, a folder or a Hub id.", metavar="PATH_OR_ID", group=LOAD),
]
TokenizerName = Annotated[
    FilePath | None, Option("The tokenizer of --data.", default="the model's own", metavar="PATH_OR_ID", group=LOAD)
]
Concurrency = Annotated[
    int | None,
    Field(ge=1, le=MAX_USERS),
    Quantity,
    Option("Users who each wait for their answer, and then ask again.", default="a full engine", group=LOAD),
]
Rate = Annotated[
    float | None, Field(ge=1e-6, le=MAX_RATE), Option("Requests a second, which arrive at random.", group=LOAD)
]
Requests = Annotated[
    int | None,
    Field(ge=1, le=MAX_REQUESTS),
    Quantity,
    Option("Requests in all, as in a benchmark that starts idle.", default="no end", group=LOAD),
]
Seed = Annotated[
    int | None, Field(ge=0, le=2**32 - 1), Option("For the arrivals and the lengths.", default="0", group=LOAD)
]

Ttft = Annotated[
    float | str | None,
    _Seconds,
    Option("The longest mean time to the first token, such as 2s or 500ms.", metavar="TIME", group=LIMITS),
]
Tpot = Annotated[
    float | str | None,
    _Seconds,
    Option("The longest mean time for each later token, such as 50ms.", metavar="TIME", group=LIMITS),
]

EngineChoice = Annotated[
    EngineName | None, Option("The serving engine.", default="vllm", synonyms=_ENGINES, group=ENGINE)
]
EngineVersion = Annotated[
    str | None,
    BeforeValidator(_as_text),
    Option("Its release, such as 0.19.", default="the newest known", metavar="X.Y", group=ENGINE),
]
MaxModelLen = Annotated[
    int | None,
    Field(ge=2, le=MAX_SEQ),
    Length,
    Option("The longest request that it accepts.", default="the model's context, or what fits", group=ENGINE),
]
MaxBatchedTokens = Annotated[
    int | None, Field(ge=1, le=MAX_SEQ), Length, Option("Tokens in one step.", default="its own", group=ENGINE)
]
MaxSeqs = Annotated[
    int | None, Field(ge=1, le=2**16), Option("Requests that run at once.", default="its own", group=ENGINE)
]
MemoryFraction = Annotated[
    float | None,
    Field(gt=0, le=1),
    Option("Its share of memory, as that engine means it.", default="its own", metavar="SHARE", group=ENGINE),
]

ServedPrecision = Annotated[
    Literal["bf16", "fp16", "fp32"] | None,
    Option("The dtype of what is not quantized.", default="the engine's", synonyms=_PRECISIONS, group="precision"),
]
ServedQuant = Annotated[
    Quant | None, Option("The weights' format.", default="the checkpoint's own", synonyms=_QUANTS, group="precision")
]
KvDtype = Annotated[
    Literal["auto", "fp8", "bf16", "fp16"] | None,
    Option(
        "The cache's dtype.", default="auto, which is the engine's choice", synonyms=_CACHE_DTYPES, group="precision"
    ),
]

ReplicaGpus = Annotated[
    int | None,
    Field(ge=1, le=MAX_REPLICA_GPUS),
    Option("The GPUs of one replica. With --gpu, it pins the set-up.", default="searched", group="cluster"),
]
ReplicaParallel = Annotated[
    str | None,
    Option(
        "tensor, pipeline, expert, or a product such as tensor=4,pipeline=2. expert shares the GPUs of tensor.",
        default="searched",
        metavar="KINDS",
        synonyms=synonyms.PARALLEL_KINDS,
        group="cluster",
    ),
    Field(min_length=1),
]
