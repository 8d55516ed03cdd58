"""Writes setup.sh, requirements.txt and launch.sh. They hold the plan's numbers, and none of the user's text."""

import re

from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.rental import Rental
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._ir.scans import kernel_packages

# What train.py was written for. The version that made the trace takes the place of the first three.
_VERSIONS = {
    "torch": "2.14.1",
    "transformers": "5.27.1",
    "peft": "0.22.0",
    "accelerate": "1.16.0",
    "datasets": "5.2.0",
    "fsspec": "2026.9.0",
    "s3fs": "2026.9.0",
    "gcsfs": "2026.12.0",
    "bitsandbytes": "0.51.0",
    "deepspeed": "0.20.4",
    "flash-linear-attention": "0.6.2",
}
# These build against the installed torch, so setup.sh installs them after requirements.txt.
_COMPILED_VERSIONS = {"causal-conv1d": "1.7.0", "mamba-ssm": "2.3.2.post1"}
SCAN_PACKAGES = ("flash-linear-attention", *_COMPILED_VERSIONS)
ONE_GPU = 'export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"'
_PORT = '"${MASTER_PORT:-29500}"'
_FIRST_CUDA_13_CAPABILITY = 75
_FIRST_BLACKWELL_CAPABILITY = 100  # which CUDA 12.6 does not know
_BUILD_BY_DRIVER = """\
# CUDA 13 needs driver 580 or later, and a rented machine may have an older one.
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -n 1)
if [ "${driver%%.*}" -ge 580 ]; then build=cu130; else build=cu126; fi"""
_SETUP = """\
#!/bin/sh
# Installs the versions that the plan is for into .venv. TORCH_BUILD names another build of torch, such as cu128.
set -eu
cd "$(dirname "$0")"
{choose_build}
PATH="$PWD/.venv/bin:$PATH:$HOME/.local/bin"
if command -v uv >/dev/null; then
    uv venv --allow-existing --python 3.12 .venv
else
    python3 -m venv .venv
    .venv/bin/pip install uv
fi
uv pip install --python .venv torch=={torch} --index-url "https://download.pytorch.org/whl/${{TORCH_BUILD:-$build}}"
uv pip install --python .venv -r requirements.txt
{install_compiled}# A build that cannot run on this GPU fails here, before the weights are downloaded.
.venv/bin/python -c 'import torch; print(torch.__version__, torch.cuda.get_device_name(), torch.ones(2).cuda().sum())'
"""


def _version(job: EmittedJob, package: str) -> str:
    """A build from source or a nightly one is on no index, so only a release is pinned as traced."""
    release = re.fullmatch(r"(\d+\.\d+\.\d+)(\+\w+)?", job.trace.versions.get(package, ""))
    if package == "torch" and not _runs_cuda_13(job):  # later releases may have no CUDA 12.6 build
        return _VERSIONS[package]
    return release[1] if release and job.request.spec.kind != "trace" else _VERSIONS[package]


def _runs_cuda_13(job: EmittedJob) -> bool:
    return (job.gpu.capability or 0) >= _FIRST_CUDA_13_CAPABILITY


def requirements(job: EmittedJob, rental: Rental) -> str:
    workload, bucket = job.workload, job.request.bucket if rental.bucket == "direct" else None
    methods = {workload.quant, checkpoint_method(job.trace)}
    is_needed = {
        "peft": workload.lora,
        "s3fs": bucket and bucket.startswith("s3:"),
        "gcsfs": bucket and bucket.startswith("gs:"),
        "bitsandbytes": methods & {"nf4", "nf4-double", "int8", "bitsandbytes"} or workload.optimizer == "adamw-8bit",
        "deepspeed": job.uses_deepspeed,
        "flash-linear-attention": "flash-linear-attention" in kernel_packages(job.trace.facts),
    }
    # Each release of transformers works with only some of kernels, so it is left to choose.
    names = {"transformers": "transformers[kernels]"} if "fp8" in methods else {}
    needed = (name for name in _VERSIONS if is_needed.get(name, True))
    return "".join(f"{names.get(name, name)}=={_version(job, name)}\n" for name in needed)


def compiled_packages(job: EmittedJob) -> list[str]:
    return [name for name in _COMPILED_VERSIONS if name in kernel_packages(job.trace.facts)]


def _install_compiled(job: EmittedJob) -> str:
    pins = " ".join(f"{name}=={_COMPILED_VERSIONS[name]}" for name in compiled_packages(job))
    lines = [
        "# Without these kernels transformers takes a path that needs far more memory than the plan's.",
        "uv pip install --python .venv setuptools wheel packaging ninja",
        f"uv pip install --python .venv --no-build-isolation {pins}",
    ]
    return "".join(f"{line}\n" for line in lines) if pins else ""


def setup_script(job: EmittedJob) -> str:
    """Each of torch's indexes has wheels for x86 and, with CUDA, for the Arm of a GH200; uv picks between them."""
    capability = job.gpu.capability
    if capability is None:
        choose_build = "build=rocm7.2"
    elif not _runs_cuda_13(job):
        choose_build = "build=cu126  # CUDA 13 dropped this GPU"
    else:
        choose_build = "build=cu130" if capability >= _FIRST_BLACKWELL_CAPABILITY else _BUILD_BY_DRIVER
    torch = _version(job, "torch")
    return _SETUP.format(choose_build=choose_build, torch=torch, install_compiled=_install_compiled(job))


def launch_script(job: EmittedJob) -> str:
    lines = [
        "#!/bin/sh",
        "# Trains, or resumes from the last complete checkpoint. With --smoke it only measures a few steps.",
        "# Further arguments override those in trainer_args.json, such as --learning_rate 2e-5.",
        *(["# Run it on each node, with NODE_RANK and MASTER_ADDR set."] if job.nodes > 1 else []),
        "set -eu",
        'cd "$(dirname "$0")"',
        'PATH="$PWD/.venv/bin:$PATH"',
    ]
    return "\n".join([*lines, f'{_launcher(job)} train.py "$@"', ""])


def _launcher(job: EmittedJob) -> str:
    if job.workload.gpus == 1:  # under torchrun Trainer would add DDP, whose buckets are not in the plan
        return f"{ONE_GPU}\nexec python3"
    if job.uses_fsdp:
        return f"exec accelerate launch {accelerate_arguments(job, 'accelerate.yaml')}"
    return f"exec torchrun {torchrun_arguments(job)}"


def accelerate_arguments(job: EmittedJob, config_file: str) -> str:
    place = ' --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR"' if job.nodes > 1 else ""
    return f"--config_file {config_file} --main_process_port {_PORT}{place}"


def torchrun_arguments(job: EmittedJob) -> str:
    place = "--standalone --local-addr 127.0.0.1"
    if job.nodes > 1:
        place = f'--nnodes {job.nodes} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port {_PORT}'
    return f"{place} --nproc-per-node {job.gpus_per_node}"
