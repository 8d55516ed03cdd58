#!/usr/bin/env bash
# Starts one replica, as it was predicted. Further arguments go to the engine.
# It asks for no key, so it listens to this machine only. serve.sh opens it to others.
set -euo pipefail
cd "$(dirname "$0")"
PATH="$PWD/.venv/bin:$PATH"
@@checkpoint
exec @@command "$@"
