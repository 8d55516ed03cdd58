"""What a language model's config says of its decoder, and a short generation does not show."""

from pydantic import BaseModel, PositiveInt, ValidationError

from dryfit._base.errors import DryfitError, first_problem
from dryfit._ir.trace import Trace

DECODER_FACT = "decoder"


class Window(BaseModel, defer_build=True):
    tokens: PositiveInt
    is_chunked: bool = False


class Decoder(BaseModel, defer_build=True):
    model_type: str
    hidden_size: PositiveInt | None = None  # of one residual stream, where a model has several
    is_encoder_decoder: bool = False
    states_dtype: bool = True  # or else the weights are in float32 only because that is torch's default
    windows: list[Window | None] = []  # of each layer
    selected_tokens: PositiveInt | None = None  # by sparse attention
    full_layers: list[int] = []  # that attend to every token, in a model with sparse attention
    recurrent_dtype: str | None = None
    scaled_context_tokens: PositiveInt | None = None  # where rotary scaling reaches beyond the stated context


def decoder_of(trace: Trace) -> Decoder | None:
    """Return the facts of a transformers model that was traced as it generated."""
    if DECODER_FACT not in trace.facts:
        return None
    try:
        return Decoder.model_validate(trace.facts[DECODER_FACT])
    except ValidationError as error:
        raise DryfitError(
            f"The trace's facts are damaged ({first_problem(error)}). Make it again with `dryfit trace`."
        ) from error
