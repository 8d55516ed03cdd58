"""Measures how fast dryfit traces, as a ratio to PyTorch's own tools in the same run.

    ./run python benchmarks/tracing_speed.py [--only profile]

Each way of counting FLOPs gets fresh processes, in turn, so that none warms another's imports or caches. The model is
built before the clock starts, and the garbage collector is left on.
"""

import argparse
import compileall
import gc
import multiprocessing
import resource
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import dryfit

ROUNDS = 3
WITHOUT_GRADIENTS, WITH_GRADIENTS = "FlopCounterMode under no_grad", "FlopCounterMode with gradients"
LATER, FIRST, FIRST_WITH_IMPORT = "later calls", "first call", "first call with its import"
TOKENS = torch.full((1, 2048), 5)


def llama(layers: int, width: int, intermediate: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": intermediate, "num_attention_heads": width // 128}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8, vocab_size=128256, **sizes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


def median_seconds(*contenders: Callable[[], object]) -> list[float]:
    """Return each job's median time.

    The jobs alternate, so that drift affects all alike. The first round is a warm-up.
    """
    seconds = [[] for _ in contenders]
    for _ in range(ROUNDS + 1):
        for times, contender in zip(seconds, contenders, strict=True):
            started = time.perf_counter()
            contender()
            times.append(time.perf_counter() - started)
    return [statistics.median(times[1:]) for times in seconds]


def time_counting(contender: str) -> dict[str, float]:
    """Build Llama-70B in this fresh process, and time a contender's import, its first call and its later ones."""
    model = llama(80, 8192, 28672).eval()
    started = time.perf_counter()
    if contender == "profile":
        from dryfit import profile

        def count() -> int:
            return profile(model, args=(TOKENS,)).forward_flops
    else:
        from torch.utils.flop_counter import FlopCounterMode

        def count() -> int:
            with torch.set_grad_enabled(contender == WITH_GRADIENTS), FlopCounterMode(display=False) as counter:
                model(TOKENS.to("meta"))
            return counter.get_total_flops()

    imported = time.perf_counter()
    flops = count()
    finished = time.perf_counter()
    return {
        FIRST_WITH_IMPORT: finished - started,
        FIRST: finished - imported,
        LATER: statistics.median(timeit.repeat(count, "gc.enable()", repeat=3, number=1, globals={"gc": gc})),
        "flops": flops,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def against_flop_counter(processes: int) -> None:
    runs = {contender: [] for contender in ("profile", WITHOUT_GRADIENTS, WITH_GRADIENTS)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for _ in range(processes):
            for contender, timings in runs.items():
                timings.append(fresh.submit(time_counting, contender).result())
    for call in (LATER, FIRST, FIRST_WITH_IMPORT):
        seconds = {name: statistics.median(each[call] for each in timings) for name, timings in runs.items()}
        ours = seconds.pop("profile")
        peers = "; ".join(f"{name} {theirs:.2f} s, {theirs / ours:.1f} times" for name, theirs in seconds.items())
        print(f"profile, Llama-70B, {call}: {ours:.2f} s; {peers}")
    is_same = len({each["flops"] for timings in runs.values() for each in timings}) == 1
    print(f"  profile's process peaked at {runs['profile'][0]['peak_gb']:.2f} GB; same FLOPs: {is_same}")


def memory_of(model: torch.nn.Module) -> "dryfit.Memory":
    return dryfit.memory(model, kwargs={"input_ids": TOKENS, "labels": TOKENS})


def against_memtracker() -> None:
    from torch.distributed._tools.mem_tracker import MemTracker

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

    ours, theirs = median_seconds(lambda: memory_of(model), track)
    print(f"memory, 32-layer Llama: {ours:.2f} s, MemTracker {theirs:.1f} s: {theirs / ours:.0f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["profile", "memory"])
    parser.add_argument("--processes", type=int, default=3, help="Fresh processes for each way of counting.")
    options = parser.parse_args()
    compileall.compile_dir(Path(dryfit.__file__).parent, quiet=1)  # as pip does, but not for an editable install
    if options.only != "memory":
        against_flop_counter(options.processes)
    if options.only != "profile":
        against_memtracker()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
