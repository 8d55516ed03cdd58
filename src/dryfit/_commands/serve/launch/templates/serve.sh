#!/usr/bin/env bash
# Starts this machine's replicas, and a gateway to them on port @@gateway_port of every address. If one ends, all do.
# The gateway takes only /v1/ with `Authorization: Bearer $API_KEY`, since the engines' own keys leave paths open.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
PATH="$PATH:/usr/sbin"
replicas=@@replicas gpus=@@gpus first_port=${PORT:-@@engine_port}

# The other machines of a replica that spans several only compute.
[ "${NODE_RANK:-0}" = 0 ] || exec bash "$here/start.sh" "$@"

fail() { echo "$1" >&2; exit 1; }
[[ ${API_KEY:-} =~ ^[A-Za-z0-9._-]{16,}$ ]] || fail 'Set API_KEY to 16 or more letters and digits: openssl rand -hex 24'
hash nginx curl || fail 'Run first: bash setup.sh gateway'
IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((replicas * gpus - 1)))}"
[ "${#cards[@]}" -ge $((replicas * gpus)) ] || fail "CUDA_VISIBLE_DEVICES must name $((replicas * gpus)) GPUs."

private=$(mktemp -d) pids=() servers=
trap 'kill "${pids[@]}" 2>/dev/null || true; rm -rf "$private"' EXIT
for ((index = 0; index < replicas; index++)); do
    own=$(IFS=,; echo "${cards[*]:index * gpus:gpus}")
    ADDRESS=127.0.0.1 PORT=$((first_port + index)) CUDA_VISIBLE_DEVICES=$own bash "$here/start.sh" "$@" &
    pids+=($!)
    servers+="server 127.0.0.1:$((first_port + index)); "
done
for ((index = 0; index < replicas; index++)); do
    until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$((first_port + index))/health"; do
        for pid in "${pids[@]}"; do kill -0 "$pid" 2>/dev/null || fail 'A replica did not start.'; done
        sleep 1
    done
done

cat >"$private/nginx.conf" <<END
daemon off;
$([ "$(id -u)" != 0 ] || echo "user nobody $(id -gn nobody);")
pid nginx.pid;
error_log stderr;
events { worker_connections 32768; }
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 64m;
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_request_buffering off;
    proxy_read_timeout 1h;
    upstream replicas { least_conn; $servers}
    server {
        listen ${GATEWAY:-@@gateway_port};
        location = /health { proxy_pass http://replicas; }
        location /v1/ {
            if (\$http_authorization != "Bearer $API_KEY") { return 401; }
            proxy_pass http://replicas/v1/;
        }
        location / { return 404; }
    }
}
END
ulimit -n hard || true  # each request holds two sockets
nginx -p "$private" -c nginx.conf &
pids+=($!)
wait -n || true
fail 'A replica or the gateway ended.'
