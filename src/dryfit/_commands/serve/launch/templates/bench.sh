#!/usr/bin/env bash
# Waits for this machine's first replica, and puts its share of the load on it. Further arguments go to the benchmark.
# Each run draws new prompts, since those of an earlier one would be found in the prefix cache.
set -euo pipefail
@@checkpoint
cd "$(dirname "$0")"
PATH="$PWD/.venv/bin:$PATH"
mkdir -p results
@@{prepare}vllm bench serve @@flags "$@"
echo 'To set it beside the prediction: dryfit show prediction.json results/*.json'
