"""Builds an environment with the lowest versions that pyproject.toml allows, and compares its figures with this one's.

    python benchmarks/floor.py FOLDER [NAME==VERSION ...]

The environment is made in FOLDER, and can then run the tests too. NAME==VERSION replaces a floor. torch is linked from
this environment and not downloaded, so its own floor is not tried. The rows go to benchmarks/results/floor.csv.
"""

import csv
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/floor.csv"
LINKED = re.compile(r"torch|torchvision|triton|(nvidia|cuda)[-_].*")
EXTRAS = ("vision", "lora", "diffusion")
FOR_TESTS = (
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "datasets",
    "sentence-transformers",
    "bitsandbytes",
    "hatchling",
    "pyarrow==21.0.0",  # later ones need numpy 2, and do not tell pip
)

SIZES = {"hidden_size": 1024, "num_hidden_layers": 4, "vocab_size": 32000, "dtype": "bfloat16"}
DECODER = SIZES | {"intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
CONFIGS = {
    "mixtral": DECODER | {"model_type": "mixtral"},
    "gpt_oss": DECODER | {"model_type": "gpt_oss", "num_local_experts": 8},
    "mamba2": SIZES | {"model_type": "mamba2", "num_heads": 32},
    "mamba": SIZES | {"model_type": "mamba"},
    "qwen3_next": DECODER | {"model_type": "qwen3_next", "num_experts": 16},
    "llava": {"model_type": "llava", "text_config": DECODER | {"model_type": "llama"}, "image_token_index": 31999},
}
GENERATE = {"mode": "generate", "new_tokens": 64}
CASES = [
    ("gpt2", {}),
    ("t5-small", {}),
    ("llama-3.2-1b", {"precision": "amp-bf16"}),
    ("llama-3.2-1b", {"checkpointing": True}),
    ("llama-3.2-1b", {"lora": 16, "quant": "nf4"}),
    ("llama-3.2-1b", {"gpus": 4, "parallel": "fsdp"}),
    ("llama-3.2-1b", GENERATE),
    ("mixtral", {}),
    ("mixtral", {"precision": "amp-bf16"}),
    ("mixtral", {"lora": 16, "lora_targets": "q_proj,w1,w2,w3"}),
    ("mixtral", GENERATE),
    ("gpt_oss", {}),
    ("mamba2", {}),
    ("mamba", {"mode": "infer"}),
    ("qwen3_next", {}),
    ("llava", {"image": 336, "seq": 1024}),
]


def floors() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for name in EXTRAS for line in project["optional-dependencies"][name])]
    return {
        name: version for name, _, version in (line.partition(">=") for line in lines) if not LINKED.fullmatch(name)
    }


def build(folder: Path, versions: dict[str, str]) -> Path:
    """Return the new environment's Python, once pip agrees that its versions go together."""
    venv.create(folder, with_pip=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in metadata.distributions():
        if LINKED.fullmatch(package.name):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
    python = folder / "bin/python"
    torchrun = folder / "bin/torchrun"  # the linked torch's own would start this environment's Python
    torchrun.write_text(f'#!/bin/sh\nexec "{python}" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    pins = [f"{name}=={version}" for name, version in versions.items()]
    subprocess.run([python, "-m", "pip", "install", "--no-compile", "--editable", ROOT, *pins, *FOR_TESTS], check=True)
    subprocess.run([python, "-m", "pip", "check"], check=True)
    return python


def figures() -> list[list[object]]:
    """Return each case's weight bytes, peak and warnings in this environment, or why it is refused."""
    import dryfit

    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, options in CASES:
            config = Path(folder, f"{name}.json")
            config.write_text(json.dumps(CONFIGS.get(name)))
            options = {"gpu": "h100-sxm", "batch": 4, "seq": 512, "no_cache": True} | options
            try:
                result = dryfit.memory(config if name in CONFIGS else name, **options)
                rows.append([result.breakdown.weights, result.peak_allocated_bytes, "; ".join(result.warnings)])
            except dryfit.DryfitError as error:
                rows.append([None, None, str(error).replace(folder, "")])
    return rows


def figures_under(python: Path | str) -> list[list[object]]:
    run = subprocess.run([python, __file__, "--figures"], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(run.stdout)


def main(folder: str, *pins: str) -> None:
    python = build(Path(folder).resolve(), floors() | dict(pin.split("==") for pin in pins))
    with RESULTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        columns = ("weight_bytes", "peak_bytes", "warnings")
        writer.writerow(["model", "options", *columns, *(f"floor_{column}" for column in columns)])
        for (name, options), now, old in zip(CASES, figures(), figures_under(python), strict=True):
            flags = " ".join(f"{key}={value}" for key, value in options.items())
            writer.writerow([name, flags, *now, *old])
            change = f"{old[1] / now[1] - 1:+.1%}" if old[1] and now[1] else "refused"
            print(f"{name:14}{flags:42}{change:>9}  {old[2] if old[2] != now[2] else ''}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--figures"]:
        print(json.dumps(figures()))
    elif sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
