"""Deployments to emit without a search, and a shell that tells which words a command's program gets."""

import os
import subprocess
from pathlib import Path

from served_models import LLAMA_8B

from dryfit._commands.serve.launch.site import Site
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.result import Deployment
from dryfit._hardware.gpus import find_gpu
from dryfit._serving.engines import engine_of
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Lengths, Load

HUB = Source("llama-3-8b", "meta-llama/Meta-Llama-3-8B")
AWKWARD = """/data/it's a "model" $(echo x) `echo y` *;\\"""
USERS = Load((Lengths(1000, 300),), concurrency=50)
# It prints each word, or the content of a file that the shell made for it, and ends each with a zero byte.
_ECHO = """#!/bin/bash
for word; do [[ $word == /dev/fd/* ]] && word=$(<"$word"); printf '%s\\0' "$word"; done
"""


def replica_of(engine="vllm", version=None, gpu="h100-sxm", **fields):
    return Replica(engine_of(engine, version), find_gpu(gpu), **fields)


def site_of(replica, folder="server", replicas=1, source=HUB, model=LLAMA_8B, load=USERS, offer=None):
    deployment = Deployment.model_construct(replicas=replicas, weight_bytes=2 * model.params // replica.gpus)
    return Site(Path(folder), deployment, source, model, replica, load, offer)


def write_programs(folder, text=_ECHO, names=("vllm", "sglang", "python", "trtllm-serve")):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def in_shell(line, programs, **variables):
    environment = {"PATH": f"{programs}:{os.defpath}", **variables}
    return subprocess.run(
        ["bash", "-c", line], env=environment, cwd=programs, capture_output=True, text=True, timeout=60
    )


def words_of(line, programs, **variables):
    done = in_shell(line, programs, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("\0")[:-1]
