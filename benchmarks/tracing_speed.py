"""Measures how fast dryfit traces, as a ratio to PyTorch's own tools in the same run.

./run python benchmarks/tracing_speed.py
"""

import resource
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

import dryfit

ROUNDS = 5
TOKENS = torch.full((1, 2048), 5)


def llama(layers: int, width: int, intermediate: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": intermediate, "num_attention_heads": width // 128}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8, vocab_size=128256, **sizes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


def median_seconds(*contenders: Callable[[], object], rounds: int = ROUNDS) -> list[float]:
    """Return each job's median time.

    The jobs alternate, so that drift affects all alike. The first round is a warm-up.
    """
    seconds = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for times, contender in zip(seconds, contenders, strict=True):
            started = time.perf_counter()
            contender()
            times.append(time.perf_counter() - started)
    return [statistics.median(times[1:]) for times in seconds]


def against_flop_counter() -> None:
    model = llama(80, 8192, 28672).eval()

    def count() -> int:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(TOKENS.to("meta"))
        return counter.get_total_flops()

    def profile() -> int:
        return dryfit.profile(model, args=(TOKENS,)).forward_flops

    flops = profile()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    ours, theirs = median_seconds(profile, count)
    print(f"profile, Llama-70B: {ours:.2f} s, FlopCounterMode {theirs:.2f} s: {theirs / ours:.1f} times as fast")
    print(f"  the process peaked at {peak_gb:.2f} GB; same FLOPs: {flops == count()}")


def memory_of(model: torch.nn.Module) -> dryfit.Memory:
    return dryfit.memory(model, kwargs={"input_ids": TOKENS, "labels": TOKENS})


def against_memtracker() -> None:
    model = llama(32, 4096, 14336)

    def track() -> None:
        """Track two steps, as dryfit does, since the optimizer's state appears only at the end of the first."""
        tokens, optimizer, tracker = TOKENS.to("meta"), torch.optim.AdamW(model.parameters()), MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                tracker.reset_mod_stats()
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    ours, theirs = median_seconds(lambda: memory_of(model), track, rounds=3)
    print(f"memory, 32-layer Llama: {ours:.2f} s, MemTracker {theirs:.1f} s: {theirs / ours:.0f} times as fast")


if __name__ == "__main__":
    against_flop_counter()
    against_memtracker()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
