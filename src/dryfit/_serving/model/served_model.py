"""A model as serving engines run it: layers of fused kernels, whose sizes are those of the undivided model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Part = Literal["attention", "state", "mlp", "router", "head"]
Split = Literal["outputs", "inputs", "none"]  # the axis of a weight that tensor parallelism divides


class Projection(NamedTuple):
    """A product of each token with a weight. Products that read the same input and are split alike are fused."""

    part: Part
    inputs: int
    outputs: int
    split: Split
    kv_outputs: int = 0  # the outputs that are keys and values, which are copied where ranks outnumber their heads
    names: tuple[str, ...] = ()  # of the modules that were fused, in the first layer that is like this one
    shares_weight: bool = False  # with an earlier layer, which holds it

    @property
    def params(self) -> int:
        return 0 if self.shares_weight else self.inputs * self.outputs


class Attention(NamedTuple):
    heads: int
    kv_heads: int  # 1 for latent attention
    key_size: int  # of one head
    value_size: int
    window_tokens: int | None = None
    is_chunked: bool = False  # the window is a fixed chunk, and does not slide
    latent_size: int | None = None  # what latent attention caches for a token, with its rotary part
    rotary_size: int = 0  # the part of `latent_size` that is no value
    selected_tokens: int | None = None  # sparse attention reads only so many, which an indexer picks
    index_heads: int = 0
    index_size: int = 0
    shares_cache: bool = False  # it reads an earlier layer's cache


class Experts(NamedTuple):
    """A layer's routed experts. Shared experts and the router are projections."""

    total: int
    chosen: int  # by each token
    inputs: int
    up_outputs: int  # of one expert, with its gate if it has one
    down_inputs: int

    @property
    def params(self) -> int:
        return self.total * self.inputs * (self.up_outputs + self.down_inputs)


class State(NamedTuple):
    """What a state-space or linear-attention layer keeps for each request, however long that is."""

    recurrent_elements: int
    recurrent_dtype: str
    convolution_elements: int
    channels: int  # of each token that the scan reads and writes
    scan_flops: int  # for each token of a prompt
    chunk_tokens: int = 1


class Elementwise(NamedTuple):
    """A fused kernel between products, such as a norm with its residual add.

    What is part of attention, a scan or the routed experts is not listed: the cache's write, the top-k, and so on.
    """

    elements: int  # read and written for each token
    is_split: bool  # by tensor parallelism


class Layer(NamedTuple):
    projections: tuple[Projection, ...]
    elementwise: tuple[Elementwise, ...]
    all_reduces: int  # of the hidden state, under tensor parallelism
    attention: Attention | None = None
    experts: Experts | None = None
    state: State | None = None
    other_params: int = 0  # norms, biases, convolutions

    @property
    def params(self) -> int:
        routed = self.experts.params if self.experts else 0
        return sum(each.params for each in self.projections) + routed + self.other_params


@dataclass(frozen=True)
class ServedModel:
    name: str
    model_type: str
    layers: tuple[Layer, ...]  # in order; layers that are alike are equal
    hidden_size: int
    head: Projection
    embedding_params: int
    is_tied: bool
    other_params: int  # of the decoder, outside the layers
    tower_params: int  # of image and audio encoders, which the engine loads too
    context_tokens: int | None  # the longest that the config allows
    dtype: str  # the checkpoint's own
    quantization: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's quantization_config
    renamed: Mapping[str, str] = field(default_factory=dict)  # the model's name for each of the checkpoint's modules
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def params(self) -> int:
        head = 0 if self.is_tied else self.head.inputs * self.head.outputs
        outside = self.embedding_params + head + self.other_params + self.tower_params
        return outside + sum(layer.params for layer in self.layers)
