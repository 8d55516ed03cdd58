"""The time of an engine's step: the GPU's kernels, and as much of the host's work as they do not hide."""

from collections import Counter
from collections.abc import Sequence

from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.sharding import stages
from dryfit._serving.step import Chunk, StepTimes
from dryfit._serving.timing.card import Card
from dryfit._serving.timing.constants import Constants, serving_constants
from dryfit._serving.timing.host import host_of, padded_tokens
from dryfit._serving.timing.stage import stage_of

_TOKENIZING_SECONDS = 2e-6  # for each token, with a fast tokenizer on one core


class _TabulatedTimes:
    def __init__(self, model: ServedModel, replica: Replica, constants: Constants) -> None:
        card = Card.of(replica, constants)
        *earlier, last = (Counter(layers) for layers in stages(model, replica))
        # A stage whose layers the last one has too cannot be the slowest.
        rivals = {tuple(layers.items()) for layers in earlier if not layers <= last}
        self._stages = [stage_of(dict(layers), False, model, replica, card) for layers in rivals]
        self._stages.append(stage_of(last, True, model, replica, card))
        self._host = host_of(replica, constants)
        self._exposed_share = constants["exposed_host_share"] if self._host.is_overlapped else 1.0
        eager_seconds = self._stages[-1].eager_launches * self._host.launch_seconds
        delivery_seconds = constants[f"{replica.engine.name}_delivery_passes"] * eager_seconds
        self._admission_seconds = constants["admission_seconds"] + delivery_seconds

    def step_seconds(self, decodes: int, mean_context_tokens: float, chunks: Sequence[Chunk] = ()) -> float:
        host, tokens = self._host, decodes
        for chunk in chunks:
            tokens += chunk.tokens
        is_whole = not chunks and tokens <= host.whole_graph_tokens
        is_piecewise = tokens <= host.piecewise_graph_tokens
        if is_whole or is_piecewise:
            tokens = min(padded_tokens(tokens), host.whole_graph_tokens or host.piecewise_graph_tokens)
        host_seconds = host.step_seconds + (decodes + len(chunks)) * host.request_seconds
        exposed_seconds = host_seconds * self._exposed_share
        slowest = 0.0
        for stage in self._stages:
            launches = 0 if is_whole else stage.piecewise_launches if is_piecewise else stage.eager_launches
            hidden_seconds = host_seconds - exposed_seconds + launches * host.launch_seconds
            gpu_seconds = stage.gpu_seconds(tokens, decodes, mean_context_tokens, chunks)
            # Neither side works evenly through a step, so the shorter is not quite hidden.
            slowest = max(slowest, (gpu_seconds**4 + hidden_seconds**4) ** 0.25)
        return slowest + exposed_seconds

    def admission_seconds(self, prompt_tokens: int) -> float:
        return self._admission_seconds + prompt_tokens * _TOKENIZING_SECONDS


def step_times(model: ServedModel, replica: Replica, constants: Constants | None = None) -> StepTimes:
    """Tabulate the steps of a model on a replica. Only a fit passes constants of its own."""
    return _TabulatedTimes(model, replica, constants or serving_constants())
