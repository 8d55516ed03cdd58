"""The `vllm bench serve` line that puts a load on a replica of any engine, and saves what `show` reads."""

import math
import statistics

from dryfit._commands.serve.launch.commands import DEFAULT_PORTS, Flags, shell_line
from dryfit._commands.serve.launch.metadata import metadata_of
from dryfit._commands.serve.launch.source import Source, weights_for
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.closed import REQUESTS_PER_USER
from dryfit._serving.scheduling.load import Load

_ARRIVAL_SECONDS = 180
_FEWEST_REQUESTS = 20
_QUEUED_REQUESTS = 1000


def bench_command(source: Source, model: ServedModel, replica: Replica, load: Load) -> str:
    """Return a shell's line, for one replica's share of the load."""
    port = DEFAULT_PORTS[replica.engine.name]
    flags: Flags = {
        "--model": weights_for(source, model, replica).place,
        "--port": port != DEFAULT_PORTS["vllm"] and port,
        **length_flags(load),
        **load_flags(load),
        "--save-result": True,
        "--metadata": metadata_of(source, model, replica, load),
    }
    return shell_line(["vllm", "bench", "serve"], flags)


def bench_requests(load: Load) -> int:
    """Return how many requests to send. An endless load gets enough for its start and end to weigh little."""
    if load.requests:
        return load.requests
    if load.rate:
        return max(math.ceil(_ARRIVAL_SECONDS * load.rate), _FEWEST_REQUESTS)
    return max(REQUESTS_PER_USER * load.concurrency, _FEWEST_REQUESTS) if load.concurrency else _QUEUED_REQUESTS


def load_flags(load: Load) -> Flags:
    return {
        "--num-prompts": bench_requests(load),
        "--max-concurrency": load.concurrency,
        "--request-rate": load.rate and f"{load.rate:.6g}",
        "--ignore-eos": True,
        "--temperature": 0,  # or else the checkpoint's own sampling is timed too
    }


def length_flags(load: Load) -> Flags:
    """The benchmark adds its prefix to the input's length, and needs a token of each request's own."""
    prompt_tokens = round(load.mean_prompt_tokens)
    prefix_tokens = min(load.shared_prefix_tokens, prompt_tokens - 1)
    return {
        "--dataset-name": "random",
        "--random-input-len": prompt_tokens - prefix_tokens,
        "--random-output-len": round(load.mean_answer_tokens),
        "--random-prefix-len": prefix_tokens or None,
        "--random-range-ratio": _range_ratio(load) or None,
    }


def _range_ratio(load: Load) -> float:
    """Return r such that an even draw from mean x (1 ± r) varies as the lengths do, and stays below the longest."""
    mean_tokens = load.mean_prompt_tokens + load.mean_answer_tokens
    half_width = math.sqrt(3) * statistics.pstdev(map(sum, load.lengths))
    room = load.longest_request_tokens - mean_tokens - 3  # the means and both upper bounds are rounded
    return max(0, math.floor(100 * min(half_width, room, 0.9 * mean_tokens) / mean_tokens)) / 100
