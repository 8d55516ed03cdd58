#!/usr/bin/env bash
# Installs @@engine, which the prediction is for, into .venv.
# `setup.sh gateway` installs the nginx of serve.sh, and `setup.sh bench` the client of bench.sh.
set -euo pipefail
cd "$(dirname "$0")"
PATH="$PWD/.venv/bin:$PATH:$HOME/.local/bin:$PWD/.venv-uv/bin:/usr/sbin"

install_python() {  # FOLDER PACKAGE...
    command -v uv >/dev/null || { python3 -m venv .venv-uv && .venv-uv/bin/pip install uv; }
    uv venv --allow-existing --python 3.12 "$1"
    uv pip install --python "$@"
}

install_system() {  # PROGRAM PACKAGE...
    command -v "$1" >/dev/null && return
    local as_root=env
    [ "$(id -u)" = 0 ] || as_root=sudo
    $as_root apt-get update
    $as_root apt-get install --yes "${@:2}"
}

case "${1:-}" in
    gateway) install_system nginx nginx-light; install_system curl curl; exit ;;
    bench) install_python .venv-bench @@bench_package; exit ;;
esac

@@install
# A build that cannot run on this GPU or its driver fails here, before the weights are downloaded.
python3 -c 'import torch; print(torch.__version__, torch.cuda.get_device_name(), torch.ones(2).cuda().sum())'
