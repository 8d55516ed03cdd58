"""The results of the `weights` commands."""

from typing import Literal

from dryfit._results.base import Record, Result

Method = Literal["refined", "mlc"]
ProblemKind = Literal[
    "path", "missing", "lfs-pointer", "truncated", "size", "md5", "overlap", "overrun", "repeat", "record", "manifest",
    "config",
]  # fmt: skip


class SchemeSize(Record):
    quant: str
    nbytes: int  # of the shards
    memory_bytes: int  # once loaded: more, where float32 is stored as bfloat16
    bits_per_param: float  # in memory, as the manifest counts it
    tensor_count: int
    shard_count: int


class PlannedTensor(Record):
    name: str
    weight: str  # the parameter that it stands for
    shape: list[int]
    dtype: str
    nbytes: int
    shard: str
    offset: int


class Shard(Record):
    path: str
    nbytes: int
    tensor_count: int
    md5: str | None


class WeightPlan(Result):
    """The planned layout of a cache. Without a scheme, `schemes` compares them all and the other lists are empty."""

    format: Literal["dryfit-weights-plan"] = "dryfit-weights-plan"
    legacy: bool
    params: int
    nbytes: int | None
    bits_per_param: float | None
    schemes: list[SchemeSize]
    shards: list[Shard]
    tensors: list[PlannedTensor]


class Packed(Result):
    format: Literal["dryfit-weights-pack"] = "dryfit-weights-pack"
    directory: str
    method: Method
    legacy: bool
    params: int
    source_bytes: int
    nbytes: int
    bits_per_param: float
    seconds: float
    threads: int
    shards: list[Shard]
    files: list[str]


class Problem(Record):
    kind: ProblemKind
    file: str
    tensor: str | None = None
    message: str


class Verified(Result):
    format: Literal["dryfit-weights-verify"] = "dryfit-weights-verify"
    ok: bool
    manifest: str
    nbytes: int
    tensor_count: int
    shard_count: int
    hashed_shard_count: int
    problems: list[Problem]


class Unpacked(Result):
    format: Literal["dryfit-weights-unpack"] = "dryfit-weights-unpack"
    directory: str
    dtype: str
    nbytes: int
    tensor_count: int
    files: list[str]


class TensorError(Record):
    name: str
    relative_rmse: float  # the error's norm over the weight's
    max_error: float


class CacheQuality(Record):
    """How far one cache is from its source. The figures from `perplexity` on are null without a text."""

    name: str
    quant: str
    method: Method | None  # null for another tool's cache
    nbytes: int
    bits_per_param: float
    relative_rmse: float
    worst_tensors: list[TensorError]
    perplexity: float | None = None
    kl: float | None = None  # from the source, in nats a token
    kl_standard_error: float | None = None
    top_token_agreement: float | None = None


class Evaluation(Result):
    format: Literal["dryfit-weights-eval"] = "dryfit-weights-eval"
    source_bytes: int
    source_perplexity: float | None
    tokens: int  # those that were predicted
    window: int | None
    caches: list[CacheQuality]


class ManifestSummary(Result):
    """What `show` infers from a manifest without its shards. A figure is None if it cannot be inferred.

    A tied head is stored twice, and only newer manifests say how many parameters the model has. For the others,
    `params` counts all that is stored, and `bits_per_param_if_tied` counts the head once.
    """

    format: Literal["dryfit-weights-manifest"] = "dryfit-weights-manifest"
    quant: str | None
    legacy: bool
    params: int | None
    nbytes: int
    bits_per_param: float | None
    bits_per_param_if_tied: float | None
    tensor_count: int
    shard_count: int
    shards: list[Shard]
