"""Gives the commands that `serve` prints and emits to an engine's own parsers, and compares what they read.

    python benchmarks/serving_commands.py vllm|sglang

The engine must be importable, and needs no GPU. Each line goes through bash first, so its quoting is checked too.
A case fails if the parser rejects it, or reads a value that is not the replica's. Nothing is served or downloaded.
The counts for this release replace its rows in results/serving_commands.csv.
"""

import argparse
import csv
import math
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from launch_cases import AWKWARD, HUB, replica_of, site_of, words_of, write_programs
from served_models import QWEN3_MOE

from dryfit._commands.serve.launch.benchmark import bench_command, bench_requests
from dryfit._commands.serve.launch.commands import command_warnings, joins_machines, start_command
from dryfit._commands.serve.launch.scripts import bench_script, start_script
from dryfit._commands.serve.launch.source import Source
from dryfit._serving.replica import Settings
from dryfit._serving.scheduling.load import Lengths, Load

CASES = 300
RESULTS = Path(__file__).with_name("results") / "serving_commands.csv"
FP8_WITH_CACHE = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
SOURCES = (HUB, HUB._replace(revision="refs/pr/1"), Source(AWKWARD, AWKWARD), Source("config.json", None))


def random_site(engine, release, rng):
    pick, tensor = rng.choice, rng.choice((1, 2, 4, 8))
    replica = replica_of(
        engine,
        release,
        tensor=tensor,
        pipeline=pick((1, 1, 2)),
        expert=pick((1, tensor)),
        dtype=pick(("bfloat16", "float16")),
        quant=pick((None, None, "fp8", "int4", "nvfp4")),
        has_fp8_cache=pick((False, True)),
        settings=Settings(pick((None, 9000)), pick((None, 16_384)), pick((None, 48)), pick((None, 0.87))),
    )
    lengths = pick(([(1000, 300)], [(1, 1)], [(200, 20), (900, 400), (3000, 100)]))
    load = Load(
        tuple(Lengths(*pair) for pair in lengths),
        pick((0, lengths[0][0] // 2, lengths[0][0])),
        pick((None, 1, 50)),
        pick((None, 1e-5, 12.5)),
        pick((None, 77)),
    )
    model = replace(QWEN3_MOE, quantization=pick(({}, {}, FP8_WITH_CACHE)))
    return site_of(replica, source=pick(SOURCES), model=model, load=load)


def replica_values(site, is_last_node):
    """Return what the parser must read, in dryfit's words. None is a setting that must be left at its default."""
    replica, is_fp8_already = site.replica, bool(site.model.quantization)
    is_own = replica.quant in (None, "fp8")
    has_weights = is_own and site.source.checkpoint
    is_cache_stated = not any("fp8 cache" in note for note in command_warnings(site.source, site.model, replica))
    nodes = site.nodes if joins_machines(replica.engine) else 1
    return {
        "model": site.source.checkpoint if has_weights else site.weights.place,
        "revision": site.source.revision if has_weights else None,
        "tensor": replica.tensor,
        "pipeline": replica.pipeline,
        "expert": replica.expert,
        "dtype": replica.dtype,
        "quantizes": replica.quant == "fp8" and not is_fp8_already,
        "has_fp8_cache": replica.has_fp8_cache or (is_fp8_already and is_own and not is_cache_stated),
        "nodes": (nodes, nodes - 1 if is_last_node else 0),
        **replica.settings._asdict(),
    }


class Vllm:
    def __init__(self):
        import vllm.platforms
        from vllm.platforms.cpu import CpuPlatform

        vllm.platforms._current_platform = CpuPlatform()
        from vllm.benchmarks.serve import add_cli_args
        from vllm.entrypoints.cli import serve

        self.parser, self.bench = serve.FlexibleArgumentParser(), serve.FlexibleArgumentParser()
        serve.ServeSubcommand().subparser_init(self.parser.add_subparsers(dest="subparser"))
        add_cli_args(self.bench)
        self.check = serve.ServeSubcommand().validate
        self.defaults = self.parser.parse_args(["serve", "model"])

    def read(self, words):
        args = self.parser.parse_args(words)
        self.check(args)
        rank = getattr(args, "node_rank", 0)
        assert args.headless == (rank > 0)
        limits = ("max_model_len", "max_num_batched_tokens", "max_num_seqs", "gpu_memory_utilization")
        return args, {
            "model": args.model_tag,
            "tensor": args.tensor_parallel_size,
            "pipeline": args.pipeline_parallel_size,
            "expert": args.tensor_parallel_size if args.enable_expert_parallel else 1,
            "nodes": (getattr(args, "nnodes", 1), rank),
            **changed(args, self.defaults, limits),
        }


class Sglang:
    def __init__(self):
        from sglang.srt.server_args import ServerArgs

        self.parser, self.bench = argparse.ArgumentParser(), None
        ServerArgs.add_cli_args(self.parser)
        self.defaults = self.parser.parse_args(["--model-path", "model"])

    def read(self, words):
        args = self.parser.parse_args(words[words.index("--model-path") :])
        limits = ("context_length", "chunked_prefill_size", "max_running_requests", "mem_fraction_static")
        degrees = {
            kind: getattr(args, f"{kind[0]}p_size", None) or getattr(args, f"{kind}_parallel_size")
            for kind in ("tensor", "pipeline", "expert")
        }
        place = {"model": args.model_path, "nodes": (args.nnodes, args.node_rank)}
        return args, place | degrees | changed(args, self.defaults, limits)


def changed(args, defaults, names):
    return {
        field: None if getattr(args, name) == getattr(defaults, name) else getattr(args, name)
        for field, name in zip(Settings._fields, names, strict=True)
    }


def check_start(engine, words, site, is_last_node):
    args, read = engine.read(words)
    follows_checkpoint = (
        args.kv_cache_dtype == "auto" and site.model.quantization and site.replica.quant in (None, "fp8")
    )
    read |= {
        "revision": args.revision,
        "dtype": site.model.dtype if args.dtype == "auto" else args.dtype,
        "quantizes": args.quantization in ("fp8", "fp8_per_tensor"),
        "has_fp8_cache": args.kv_cache_dtype.startswith("fp8") or bool(follows_checkpoint),
    }
    wanted = replica_values(site, is_last_node)
    assert read == wanted, {key: (read[key], wanted[key]) for key in wanted if read[key] != wanted[key]}


def check_bench(engine, words, site):
    args, load = engine.bench.parse_args(words[2:]), site.load
    assert (args.model, args.max_concurrency) == (site.weights.place, load.concurrency)
    assert (args.request_rate, args.num_prompts) == (load.rate or math.inf, bench_requests(load))
    assert args.save_result and args.ignore_eos and "dryfit_gpu=h100-sxm" in args.metadata
    if args.dataset_name == "random":
        assert args.random_prefix_len + args.random_input_len == round(load.mean_prompt_tokens)
        assert load.shared_prefix_tokens - args.random_prefix_len in (0, 1)
        assert args.random_output_len == round(load.mean_answer_tokens)
    else:
        assert args.dataset_name == "custom" and len(load.lengths) > 1


def checks(engine, site, folder, is_last_node):
    """Yield each kind of line with the call that checks it."""
    programs = write_programs(folder / "bin", names=("vllm", "sglang", "python"))
    write_programs(programs, "#!/bin/sh\n", ["python3"])
    write_programs(folder / ".venv-bench/bin", names=["vllm"])
    variables = {"NODE_RANK": str((site.nodes - 1) * is_last_node), "MASTER_ADDR": "first"}
    variables |= {"CHECKPOINT": site.weights.place} if site.weights.wanted else {}
    (folder / "start.sh").write_text(start_script(site))
    (folder / "bench.sh").write_text(bench_script(site))
    described = site.source, site.model, site.replica
    for kind, line in (("start", start_command(*described, site.nodes)), ("start.sh", "bash ../start.sh")):
        yield kind, check_start, (engine, words_of(line, programs, **variables), site, is_last_node)
    lines = {"bench": bench_command(*described, site.load), "bench.sh": "bash ../bench.sh"}
    if ".venv-bench" in bench_script(site):  # it then runs the newest release's benchmark
        del lines["bench.sh"]
    for kind, line in lines.items() if engine.bench else ():
        yield kind, check_bench, (engine, words_of(line, programs, **variables), site)


def main(name):
    engine, release, rng = {"vllm": Vllm, "sglang": Sglang}[name](), version(name), random.Random(0)
    tried, failed = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(CASES):
            site = random_site(name, release, rng)
            for kind, check, arguments in checks(engine, site, Path(folder), rng.random() < 0.5):
                tried[kind] += 1
                try:
                    check(*arguments)
                except (AssertionError, SystemExit, ValueError) as error:
                    failed[kind] += 1
                    print(f"{kind}: {error!r} in {arguments[1]}")
    rows = list(csv.reader(RESULTS.read_text().splitlines()))[1:] if RESULTS.exists() else []
    new = [[name, release, kind, tried[kind], failed[kind]] for kind in tried]
    with RESULTS.open("w", newline="") as file:
        kept = [row for row in rows if row[:2] != [name, release]]
        header = ["engine", "release", "line", "cases", "failures"]
        csv.writer(file, lineterminator="\n").writerows([header, *sorted(kept + new, key=lambda row: row[:3])])
    print(*new, sep="\n")
    return any(failed.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
