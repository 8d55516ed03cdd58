"""Writes setup.sh, start.sh, serve.sh and bench.sh. The user's text appears in them only as quoted words."""

import shlex
from importlib.resources import files
from string import Template

from dryfit._commands.serve.launch.benchmark import bench_requests, length_flags, load_flags
from dryfit._commands.serve.launch.commands import Flags, Unquoted, shell_line, start_line
from dryfit._commands.serve.launch.metadata import metadata_of
from dryfit._commands.serve.launch.site import ENGINE_PORT, GATEWAY_PORT, Site
from dryfit._serving.engines import engine_of
from dryfit._serving.replica import Engine

_CHECKPOINT = Unquoted('"$CHECKPOINT"')
_ADDRESS: Flags = {"--host": Unquoted('"${ADDRESS:-127.0.0.1}"'), "--port": Unquoted(f'"${{PORT:-{ENGINE_PORT}}}"')}
_FIRST_BENCH_RELEASE = (0, 19)  # whose benchmark is known to take every flag of bench.sh
_READY_SECONDS = 3600


class _Script(Template):
    delimiter = "@@"  # a dollar is the shell's


def setup_script(site: Site) -> str:
    engine = site.replica.engine
    install = _install(engine)
    if site.needs_image:
        lack = f"PyPI has no build for AMD. Run this folder in an image with {engine.title} for ROCm."
        install = f"python3 -c 'import {engine.name}' || {{ echo {shlex.quote(lack)} >&2; exit 1; }}"
    return _filled("setup.sh", engine=engine.title, install=install, bench_package=_package(engine_of("vllm")))


def start_script(site: Site) -> str:
    weights = site.weights._replace(place=_CHECKPOINT)
    line = start_line(weights, site.model, site.replica, site.nodes, site.load.longest_prompt_tokens)
    return _filled("start.sh", checkpoint=_checkpoint(site), command=shell_line([Unquoted(line)], _ADDRESS))


def serve_script(site: Site) -> str:
    sizes = {"replicas": site.replicas_per_machine, "gpus": site.gpus_per_node // site.replicas_per_machine}
    return _filled("serve.sh", engine_port=ENGINE_PORT, gateway_port=GATEWAY_PORT, **sizes)


def bench_script(site: Site) -> str:
    engine, load = site.replica.engine, site.load
    lengths, steps = length_flags(load), []
    if engine.name != "vllm" or engine.version < _FIRST_BENCH_RELEASE:
        steps += ["[ -x .venv-bench/bin/vllm ] || bash setup.sh bench", 'PATH="$PWD/.venv-bench/bin:$PATH"']
    if len(load.lengths) > 1:
        steps += [f'python3 make_requests.py "$CHECKPOINT" {bench_requests(load)} > results/requests.jsonl']
        lengths = {
            "--dataset-name": "custom",
            "--dataset-path": "results/requests.jsonl",
            "--custom-output-len": -1,  # each request has its own
            "--skip-chat-template": True,
        }
    groups: list[Flags] = [
        {"--model": _CHECKPOINT, **_ADDRESS, "--ready-check-timeout-sec": _READY_SECONDS},
        {**lengths, "--seed": Unquoted('"$RANDOM"')},
        load_flags(load),
        {"--metadata": metadata_of(site.source, site.model, site.replica, load)},
        {"--save-result": True, "--result-dir": "results"},
    ]
    flags = " \\\n    ".join(filter(None, (shell_line([], group) for group in groups)))
    return _filled("bench.sh", checkpoint=_checkpoint(site), prepare="".join(f"{s}\n" for s in steps), flags=flags)


def template(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _filled(name: str, **values: object) -> str:
    return _Script(template(name)).substitute(values)


def _checkpoint(site: Site) -> str:
    """Return the line that sets CHECKPOINT, or that stops the script where only the user can."""
    weights = site.weights
    if weights.wanted:
        return f': "${{CHECKPOINT:?Set it to the Hub id or absolute path of the {weights.wanted}}}"'
    return f'[ -n "${{CHECKPOINT:-}}" ] || CHECKPOINT={shlex.quote(weights.place)}'


def _package(engine: Engine) -> str:
    name = {"vllm": "vllm[bench]", "sglang": "sglang", "trtllm": "tensorrt-llm"}[engine.name]
    return shlex.quote(f"{name}=={engine.release}.*")


def _install(engine: Engine) -> str:
    options = {"vllm": "", "sglang": " --prerelease=allow", "trtllm": " --extra-index-url https://pypi.nvidia.com"}
    lines = ["install_system mpirun libopenmpi-dev openmpi-bin"] if engine.name == "trtllm" else []
    return "\n".join([*lines, f"install_python .venv {_package(engine)}{options[engine.name]}"])
