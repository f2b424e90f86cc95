#!/usr/bin/env bash
# Starts deploy/docker-compose.yml with a binary built on this machine, and injects faults while a
# writer and a consumer work through the edge. Any error, loss or duplicate fails the test.
#
# Needs Linux, Docker, Compose, redis-cli and curl. Usage: tests/compose.sh [BRAID_PROGRAM]
set -euo pipefail
program=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."

readonly TIMEOUT_SECONDS=120 MAX_ENTRIES=50000 STREAM=events
export COMPOSE_PROJECT_NAME=braid-test-$$ COMPOSE_FILE=$PWD/deploy/docker-compose.yml
export BRAID_IMAGE=$COMPOSE_PROJECT_NAME BRAID_BINARY=host BRAID_RUST_IMAGE=scratch
export BRAID_RESP_PORT=0 BRAID_HTTP_PORT=0 BRAID_ALLOW_ORIGIN=https://match.example
readonly network=${COMPOSE_PROJECT_NAME}_default address_holder=$COMPOSE_PROJECT_NAME-address-holder
work_directory=$(mktemp -d)

if docker compose version &>/dev/null; then
    compose() { docker compose "$@"; }
else
    compose() { docker-compose "$@"; }
fi

clean_up() {
    local status=$?
    set +e
    touch "$work_directory/stop-writing" "$work_directory/stop-consuming"
    if [ "$status" -ne 0 ]; then compose logs --no-color --tail 30; fi
    {
        docker rm --force "$address_holder"
        compose down --volumes --timeout 1
        docker image rm "$BRAID_IMAGE"
        docker image prune --force --filter label=braid.stage=intermediate
    } &>/dev/null
    wait
    rm -rf "$work_directory" deploy/rootfs
    exit "$status"
}
trap clean_up EXIT

log_step() { echo "[${SECONDS}s] $*"; }
fail() { echo "FAILED: $*" >&2; exit 1; }
run_quietly() { "$@" &>"$work_directory/output" || { cat "$work_directory/output" >&2; fail "$*"; }; }
run_redis_cli() { timeout "$TIMEOUT_SECONDS" redis-cli -e -h 127.0.0.1 -p "$port" "$@"; }
inspect_container() { docker inspect --format "$2" "${containers[$1]}"; }
get_address() { inspect_container "$1" '{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}'; }
is_ready() { docker exec "${containers[$1]}" braid ready &>/dev/null; }
is_not_ready() { ! is_ready "$1"; }
is_healthy() { [ "$(inspect_container "$1" '{{.State.Health.Status}}')" = healthy ]; }
send_http_request() { curl --silent --noproxy '*' --max-time "$TIMEOUT_SECONDS" "http://$http$1" "${@:2}"; }
get_http_status() { send_http_request "$@" --output /dev/null --write-out '%{http_code}'; }
has_lines() { [ "$(wc -l <"$work_directory/$1")" -ge "$2" ]; }

wait_until() {
    local deadline=$((SECONDS + TIMEOUT_SECONDS))
    until "$@"; do
        if [ -s "$work_directory/errors" ]; then fail "a client saw: $(head -n 5 "$work_directory/errors")"; fi
        if [ "$SECONDS" -ge "$deadline" ]; then fail "timed out after $TIMEOUT_SECONDS s waiting for: $*"; fi
        sleep 0.2
    done
}

# Prints "ID NUMBER" for each acknowledged entry.
write_entries() {
    local number id
    for ((number = 1; number <= MAX_ENTRIES; number++)); do
        if [ -e "$work_directory/stop-writing" ]; then return; fi
        id=$(run_redis_cli XADD "$STREAM" '*' n "$number")
        echo "$id $number"
        sleep 0.02
    done
}

# Turns redis-cli's lines of ID, field and value into "ID NUMBER".
format_rows() { paste -d ' ' - - - | cut -d ' ' -f 1,3; }

# Prints "ID NUMBER" for each entry that the consumer has received and acknowledged.
consume_entries() {
    local rows ids
    until [ -e "$work_directory/stop-consuming" ]; do
        rows=$(run_redis_cli XREADGROUP GROUP workers one BLOCK 500 STREAMS "$STREAM" '>' | tail -n +2 | format_rows)
        if [ -z "$rows" ]; then continue; fi
        mapfile -t ids < <(cut -d ' ' -f 1 <<<"$rows")
        [ "$(run_redis_cli XACK "$STREAM" workers "${ids[@]}")" = "${#ids[@]}" ] || fail "XACK ${ids[*]}"
        echo "$rows"
    done
}

# Waits until every shard has a leader, and entries written after that have been consumed.
wait_for_progress() {
    wait_until is_ready edge
    wait_until has_lines consumed $(($(wc -l <"$work_directory/written") + 20))
}

# Prints the service that leads the stream's home shard.
get_home_leader() { echo "node$(run_redis_cli BRAID.PARTITIONS "$STREAM" | awk 'last == "leader" && !n++; { last = $0 }')"; }

start_cluster() {
    local service
    run_quietly compose up --detach --no-build
    for service in edge node{1..5}; do containers[$service]=$(compose ps -q "$service"); done
    for service in "${!containers[@]}"; do wait_until is_healthy "$service"; done
    port=$(docker port "${containers[edge]}" 6379 | cut -d : -f 2)
}

check_confined() {
    [ "$(inspect_container "$1" '{{.Config.User}}')" = 65532:65532 ] || fail "$1 runs as another user"
    if docker port "${containers[$1]}" | grep -v -e '-> 127.0.0.1:'; then fail "$1 is exposed"; fi
}

# Reads the stream's first entries from an edge: as a Redis client, and as a page with a token.
check_edge_reads() {
    local port http expected events
    port=$(docker port "${containers[$1]}" 6379 | cut -d : -f 2)
    http=$(docker port "${containers[$1]}" 6380)
    expected=$(head -n 20 "$work_directory/written")
    [ "$(run_redis_cli XRANGE "$STREAM" - + COUNT 20 | format_rows)" = "$expected" ] || fail "XRANGE on $1"
    # The event stream is endless, so curl fails when sed closes the pipe.
    events=$(send_http_request "/v1/streams/$STREAM/events?from=0&token=$token" --no-buffer --header "Origin: $BRAID_ALLOW_ORIGIN" |
        sed -nE 's/^data: \{"id":"(.*)","fields":\[\["n","(.*)"]]}$/\1 \2/p; / 20$/q' || true)
    [ "$events" = "$expected" ] || fail "the events of $1 were: $events"
}

# Scales to $1 extra edges, reads through each, and checks that no other container was replaced.
scale_extra_edges() {
    local extra id service
    run_quietly compose up --detach --no-build --scale "extra-edge=$1"
    mapfile -t extra < <(compose ps -q extra-edge | grep .)
    [ "${#extra[@]}" = "$1" ] || fail "there are ${#extra[@]} extra edges, not $1"
    for id in "${extra[@]}"; do
        containers[extra-edge]=$id
        wait_until is_ready extra-edge
        check_confined extra-edge
        check_edge_reads extra-edge
    done
    unset 'containers[extra-edge]'
    for service in "${!containers[@]}"; do wait_until is_ready "$service"; done
    wait_for_progress
}

check_stream() {
    run_redis_cli XRANGE "$STREAM" - + | format_rows | diff - "$work_directory/written" || fail "the stream is not what was written"
    [ "$(run_redis_cli XPENDING "$STREAM" workers | sed -n 1p)" = 0 ] || fail "an acknowledgement was lost"
    [ -z "$(run_redis_cli XREADGROUP GROUP workers one STREAMS "$STREAM" '>')" ] || fail "a delivery was lost"
}

log_step "building the image"
if [ -z "$program" ]; then
    # With these flags, `cargo test --workspace` has built all of it already.
    cargo build --workspace --all-targets --locked
    program=${CARGO_TARGET_DIR:-target}/debug/braid
fi
rm -rf deploy/rootfs
deploy/rootfs.sh "$program" deploy/rootfs
run_quietly compose build

log_step "starting the cluster"
declare -A containers
start_cluster
password=$(compose exec -T edge braid secret --show /secrets/password)
secret=$(compose exec -T edge braid secret --show /secrets/cluster-secret)
token_secret=$(compose exec -T edge braid secret --show /secrets/token-secret)

log_step "checking the defaults"
for service in "${!containers[@]}"; do check_confined "$service"; done
[ -z "$(compose ps -q extra-edge)" ] || fail "there is more than one edge"
[[ $(REDISCLI_AUTH='' run_redis_cli XLEN "$STREAM" 2>&1 || true) == *NOAUTH* ]] || fail "RESP needs no password"
http=$(docker port "${containers[edge]}" 6380)
[ "$(get_http_status /readyz) $(get_http_status /)" = "200 200" ] || fail "readiness or the console's page is not accessible"
[ "$(get_http_status /metrics) $(get_http_status "/v1/streams/$STREAM/entries")" = "401 401" ] || fail "HTTP needs no password"
get_origin_status() { get_http_status /readyz --header "Origin: $1"; }
[ "$(get_origin_status "$BRAID_ALLOW_ORIGIN") $(get_origin_status https://other.example)" = "200 403" ] ||
    fail "the list of origins is not BRAID_ALLOW_ORIGIN"
export REDISCLI_AUTH=$password

run_quietly run_redis_cli BRAID.STREAM "$STREAM" PARTITIONS 5
run_quietly run_redis_cli XGROUP CREATE "$STREAM" workers 0
touch "$work_directory/written" "$work_directory/consumed"
write_entries >>"$work_directory/written" 2>>"$work_directory/errors" &
writer=$!
consume_entries >>"$work_directory/consumed" 2>>"$work_directory/errors" &
consumer=$!
wait_for_progress

token=$(send_http_request /v1/tokens --header "Authorization: Bearer $password" --header 'Content-Type: application/json' \
    --data "{\"streams\": [\"$STREAM\"], \"ttl_seconds\": 3600}" | sed -E 's/.*"token":"([^"]*)".*/\1/')
for count in 2 1 0; do
    log_step "scaling the extra edges to $count"
    scale_extra_edges "$count"
done

target=$(get_home_leader)
log_step "killing $target, which leads the stream's home shard"
run_quietly docker kill "${containers[$target]}"
wait_for_progress
run_quietly docker start "${containers[$target]}"
wait_until is_ready "$target"
wait_for_progress

moved=$(get_home_leader)
log_step "disconnecting $moved, which leads it now"
old_address=$(get_address "$moved")
run_quietly docker network disconnect "$network" "${containers[$moved]}"
wait_until is_not_ready "$moved"
wait_for_progress

log_step "bringing $moved back at another address"
# Docker assigns the lowest free address, so this container takes the released one.
run_quietly docker run --detach --name "$address_holder" --network "$network" "$BRAID_IMAGE"
run_quietly docker network connect --alias "$moved" "$network" "${containers[$moved]}"
[ "$(get_address "$moved")" != "$old_address" ] || fail "$moved kept its address"
wait_until is_ready "$moved"
wait_for_progress

# The shards that the killed node shares with the moved node have a majority only with it.
for target in node{1..5}; do
    if [ "$target" = "$moved" ]; then continue; fi
    log_step "killing $target"
    run_quietly docker kill "${containers[$target]}"
    wait_for_progress
    run_quietly docker start "${containers[$target]}"
    wait_until is_ready "$target"
done

log_step "checking the history"
touch "$work_directory/stop-writing"
wait "$writer" || fail "the writer saw: $(cat "$work_directory/errors")"
wait_until has_lines consumed "$(wc -l <"$work_directory/written")"
touch "$work_directory/stop-consuming"
wait "$consumer" || fail "the consumer saw: $(cat "$work_directory/errors")"
diff "$work_directory/consumed" "$work_directory/written" || fail "the consumer did not get each entry once, in order"
check_stream
compose logs --no-color >"$work_directory/logs" 2>&1
if grep -qF -e "$password" -e "$secret" -e "$token_secret" -e "$token" "$work_directory/logs"; then fail "a secret is in the logs"; fi

log_step "killing every container, and creating new ones on the same volumes"
run_quietly docker kill "${containers[@]}"
run_quietly docker rm --force "$address_holder"
run_quietly compose down
unset BRAID_ALLOW_ORIGIN
start_cluster
check_stream
http=$(docker port "${containers[edge]}" 6380)
[ "$(get_origin_status https://match.example)" = 403 ] || fail "an origin is allowed by default"
[ "$(get_http_status "/v1/streams/$STREAM/entries?token=$token")" = 200 ] || fail "the token secret was lost"

log_step "passed: $(wc -l <"$work_directory/written") entries were written, consumed and kept"
