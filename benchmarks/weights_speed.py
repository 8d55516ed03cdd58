"""Times `dryfit weights pack` beside `llama-quantize --pure` Q4_0, file to file, and records each one's peak memory.

    python benchmarks/weights_speed.py PATH/TO/llama-quantize [--scratch DIR]

Both are whole commands, start-up included, on the same weights in the same dtype, with the same threads and a warm
page cache. Both formats take 4.5 bits. dryfit also hashes its shards and waits until they are on the disk.
It needs about 13 GB of scratch space.
"""

import argparse
import compileall
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import numpy as np

import dryfit
from dryfit._base.csv_file import csv_text
from dryfit._commands.weights.architecture import architecture_of
from dryfit._commands.weights.find_source import find_source
from dryfit._commands.weights.floats import as_float32

RESULTS = Path(__file__).parent / "results" / "weights_speed.csv"
_LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SYNTHETIC = {  # the first layers of Llama 3.2 1B, and of Llama 3 8B
    "synthetic-1gb": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "tie_word_embeddings": True},
    "synthetic-5gb": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 7},
}
MODELS = ("openai-community/gpt2", *SYNTHETIC)


def write_synthetic(folder: Path, config: dict[str, object]) -> None:
    """Write a bfloat16 checkpoint of normally distributed values, which repeat every 16 million."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    normal = np.random.default_rng(0).standard_normal(2**24 + 1, np.float32) * 0.02
    values = (normal.view(np.uint32) >> 16).astype(np.uint16)
    parts = [part for weight in architecture_of(folder.name, config).weights() for part in weight.parts]
    header, offset = {}, 0
    for name, shape in parts:
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset + 2 * math.prod(shape)]}
        offset += 2 * math.prod(shape)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, offset // 2, len(values)):
            file.write(values[: offset // 2 - start].data)


def prepare(model: str, scratch: Path) -> tuple[Path, int]:
    """Writes the same tensors as GGUF. Returns the folder of the safetensors, and the bytes of the weights."""
    if model in SYNTHETIC:
        write_synthetic(scratch / model, SYNTHETIC[model])
    source = find_source(scratch / model if model in SYNTHETIC else model, keep_names=False)
    sizes = source.architecture
    writer = gguf.GGUFWriter(scratch / "source.gguf", sizes.model_type)
    writer.add_block_count(sizes.layers)
    writer.add_context_length(sizes.positions)
    writer.add_embedding_length(sizes.hidden_size)
    writer.add_feed_forward_length(sizes.mlp_size)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_heads)
    writer.add_vocab_size(sizes.vocab_size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == sizes.model_type)
    names = gguf.get_tensor_name_map(architecture, sizes.layers)
    transposed = {part.name for weight in source.weights() if weight.transposed_parts for part in weight.parts}
    for name, tensor in source.tensors.items():
        values = tensor.read().T.copy() if name in transposed else tensor.read()
        is_narrow = tensor.dtype == "bfloat16" and values.ndim == 2
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            values if is_narrow else as_float32(values, tensor.dtype),
            raw_dtype=gguf.GGMLQuantizationType.BF16 if is_narrow else None,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return source.folder, source.nbytes


def measure(command: list[object], output: Path) -> tuple[float, int, str]:
    """Run a command, and return its seconds, its peak resident bytes and what it printed."""
    output.mkdir()
    os.sync()  # so that no run pays for the writes of the one before
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    shutil.rmtree(output)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), printed


def compare(model: str, scratch: Path, peer: Path, thread_counts: list[int], repeats: int) -> list[dict[str, object]]:
    with ProcessPoolExecutor(1) as apart:  # a child starts with its parent's peak memory, so the parent stays small
        folder, source_bytes = apart.submit(prepare, model, scratch).result()
    output, rows = scratch / "output", []
    pack = [sys.executable, "-m", "dryfit", "weights", "pack", folder, output, "--quant", "q4f16_1", "--json"]
    for threads in thread_counts:
        commands = {
            "llama-quantize": [peer, "--pure", scratch / "source.gguf", output / "q4.gguf", "Q4_0", threads],
            "dryfit mlc": [*pack, "--method", "mlc", "--threads", threads],
            "dryfit refined": [*pack, "--threads", threads],
        }
        measure(commands["dryfit mlc"], output)  # warms the caches
        rounds = [{tool: measure(command, output) for tool, command in commands.items()} for _ in range(repeats)]
        medians = {tool: statistics.median(runs[tool][0] for runs in rounds) for tool in commands}
        for tool, median in medians.items():
            seconds, peaks, printed = zip(*(runs[tool] for runs in rounds), strict=True)
            packing = [json.loads(text)["seconds"] for text in printed if tool.startswith("dryfit")]
            row = {"model": model, "source_bytes": source_bytes, "threads": threads, "tool": tool}
            row |= {"seconds": median, "fastest_seconds": min(seconds), "slowest_seconds": max(seconds)}
            row |= {"seconds_after_start_up": statistics.median(packing) if packing else None}
            row |= {"speed_ratio": medians["llama-quantize"] / median, "peak_bytes": max(peaks)}
            rows.append({name: round(value, 2) if isinstance(value, float) else value for name, value in row.items()})
            print(*rows[-1].values(), sep="\t", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_quantize", type=Path)
    parser.add_argument("--scratch", type=Path, help="Default: the temporary folder.")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options, rows = parser.parse_args(), []
    compileall.compile_dir(Path(dryfit.__file__).parent, quiet=1)  # as pip does, but not for an editable install
    for model in options.models:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            rows += compare(model, Path(scratch), options.llama_quantize, options.threads, options.repeats)
    options.output.write_text(csv_text(rows))


if __name__ == "__main__":
    main()
