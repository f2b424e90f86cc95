#!/usr/bin/env bash
# Records a release's data directories and archives in VERSION.tar.gz, for tests/releases.rs.
#
# Two nodes bootstrap a cluster, and a third joins. Every data type is written in three phases: before
# the join, before the last checkpoint, and after it. Each NAME.commands file has inline commands, and
# NAME.replies has the release's replies. No recorded reply may depend on the date.
#
# Usage: tests/releases/record.sh BRAID_PROGRAM VERSION
set -euo pipefail
program=$(realpath "$1") version=$2 output_file=$(realpath "$(dirname "$0")")/$2.tar.gz work_directory=$(mktemp -d)
cd "$work_directory"
process_ids=()
trap 'kill -9 "${process_ids[@]}" 2>/dev/null || true; rm -rf "$work_directory"' EXIT

readonly TIMEOUT_SECONDS=60 PHASES=(bootstrapped checkpointed logged)
readonly YEAR_9999_UNIX_MS=253370764800000 MILLENNIUM_MS=31556952000000
# The catalog stores the peer addresses. No test listens on this host, so they never reach another node.
readonly HOST=127.77.0.1

fail() { echo "record.sh: $*" >&2; exit 1; }

wait_until() {
    local deadline=$((SECONDS + TIMEOUT_SECONDS))
    until "$@" &>/dev/null; do
        if ((SECONDS >= deadline)); then fail "timed out after $TIMEOUT_SECONDS s waiting for: $*"; fi
        sleep 0.1
    done
}

# Prints the first of ten consecutive TCP ports that no socket uses.
find_free_ports() {
    local first used
    for first in $(seq 20000 10 30000 | shuf); do
        used=$(printf ':%04X \n' $(seq "$first" $((first + 9))))
        if ! grep -qsF "$used" /proc/net/tcp /proc/net/tcp6; then echo "$first" && return; fi
    done
    fail "no ten consecutive ports are free between 20000 and 30000"
}

base_port=$(find_free_ports)
declare -a resp http peer
for id in 1 2 3; do
    resp[id]=$HOST:$((base_port + id)) http[id]=$HOST:$((base_port + 3 + id)) peer[id]=$HOST:$((base_port + 6 + id))
done

start_nodes() {
    local id membership
    for id; do
        membership=(--peers "1=${peer[1]},2=${peer[2]}")
        if ((id == 3)); then membership=(--join "${peer[1]}"); fi
        "$program" serve --data-dir "node-$id" --node-id "$id" --log warn "${membership[@]}" \
            --resp "${resp[id]}" --http "${http[id]}" --peer "${peer[id]}" &
        process_ids+=($!)
    done
    for id; do wait_until "$program" ready --http "${http[id]}"; done
}

kill_nodes() {
    kill -9 "${process_ids[@]}"
    wait "${process_ids[@]}" 2>/dev/null || true
    process_ids=()
}

# Sends standard input to node 1, and prints the replies. An error reply ends the script.
send_commands() {
    exec 3<>"/dev/tcp/${resp[1]/://}"
    { cat; echo QUIT; } >&3
    # The last five bytes are the reply to QUIT.
    head --bytes=-5 <&3 >last.replies
    if grep -a '^-[A-Z]' last.replies >&2; then fail "a command failed"; fi
    cat last.replies
}

# Three shards with three replicas each, and no move in progress.
is_rebalanced() {
    local status
    status=$(send_commands <<<BRAID.CLUSTER | tr -d '\r')
    [[ $(grep -cx lag <<<"$status") == 9 && $status != *steps-left* ]]
}

is_checkpointed() { grep -q "$2" "node-$1/state.redb"; }

print_stream_writes() {
    local n
    echo "BRAID.STREAM keyed-$1 PARTITIONS 3 PARTITION-BY k MAX-BYTES 1000000"
    echo "BRAID.STREAM jobs-$1 PARTITIONS 2 KEEP-UNREAD YES MAX-AGE $MILLENNIUM_MS"
    for n in {1..40}; do
        printf 'XADD plain-%s %s-1 bytes "\\x00\\xff"\n' "$1" "$n"
        echo "XADD keyed-$1 1-$n k $((n % 7)) n $n"
        echo "XADD jobs-$1 * n $n"
    done
    cat <<COMMANDS
XDEL plain-$1 20-1
XTRIM plain-$1 MAXLEN 35
XCFGSET plain-$1 IDMP-DURATION 500 IDMP-MAXSIZE 20
PEXPIREAT plain-$1 $YEAR_9999_UNIX_MS
XGROUP CREATE plain-$1 g 0
XREADGROUP GROUP g a COUNT 9 STREAMS plain-$1 >
XACK plain-$1 g 7-1
XCLAIM plain-$1 g b 0 9-1
XNACK plain-$1 g FAIL IDS 1 10-1
XGROUP CREATECONSUMER plain-$1 g idle
XGROUP CREATE keyed-$1 g 0
BRAID.GROUP keyed-$1 g ORDERED YES MAX-DELIVERIES 3 DEAD-LETTER dead-$1
XREADGROUP GROUP g a COUNT 5 STREAMS keyed-$1 >
XGROUP CREATE jobs-$1 g 0
BRAID.GROUP jobs-$1 g ACK-TIMEOUT $MILLENNIUM_MS CONSUMER-EXPIRY $MILLENNIUM_MS
XREADGROUP GROUP g a COUNT 5 STREAMS jobs-$1 >
XADD failing-$1 1-1 n 1
XGROUP CREATE failing-$1 g 0
BRAID.GROUP failing-$1 g MAX-DELIVERIES 1 DEAD-LETTER dead-$1
XREADGROUP GROUP g a STREAMS failing-$1 >
XNACK failing-$1 g FATAL IDS 1 1-1
XREAD BLOCK 10000 STREAMS dead-$1 0
XADD idempotent-$1 IDMP producer one * n 1
COMMANDS
}

# The copies, moves and renames use several names, so that some of them cross home shards.
print_other_writes() {
    local n
    echo "RPUSH list-$1 $(seq -s ' ' 400)"
    echo "ZADD sorted-$1 -inf low $(for n in {1..400}; do printf '%s.5 m%s ' $((n % 9)) "$n"; done)"
    for n in 1 2 3; do
        echo "COPY failing-$1 temporary-$1"
        echo "RENAME temporary-$1 copy-$n-$1"
        printf '%s\n' MULTI "LMOVE list-$1 moved-$n-$1 LEFT RIGHT" "INCR counter-$1" EXEC
    done
    cat <<COMMANDS
SET text-$1 value PXAT $YEAR_9999_UNIX_MS
SET deleted-$1 value
DEL deleted-$1
SELECT 15
SET text-$1 "\\x00\\xff"
SELECT 0
ACL SETUSER user-$1 on >password-$1 %R~*-$1 &news +@read
COMMANDS
}

# More entries of one partition key than an ORDERED group's window holds, so that the key is parked.
print_parking_writes() {
    printf '%s\n' "BRAID.STREAM parked PARTITION-BY k" "XGROUP CREATE parked g 0" "BRAID.GROUP parked g ORDERED YES"
    printf 'XADD parked * k stuck\n%.0s' {1..9000}
    printf '%s\n' "XADD parked * k other" "XREADGROUP GROUP g a COUNT 5 STREAMS parked >"
}

# Commands that have another effect since 0.1.0. Its log must still replay with the old effect.
print_version_1_writes() {
    cat <<COMMANDS
BRAID.STREAM {a}first PARTITION-BY k
XADD {a}first 1-1 k ada
XADD {a}first 1-2 k ada
XGROUP CREATE {a}first g 1-1
BRAID.GROUP {a}first g ORDERED YES DEAD-LETTER {a}second
XREADGROUP GROUP g a STREAMS {a}first >
XNACK {a}first g FAIL IDS 1 1-2
XGROUP SETID {a}first g 0
RENAME {a}first {a}second
RENAME {a}second {a}third
COMMANDS
}

# Reads whose replies an archive preserves.
print_key_reads() {
    local key n
    for key in {plain,keyed,jobs,failing,copy-1,copy-2,copy-3}-"$1"; do
        printf '%s\n' "XRANGE $key - +" "XINFO GROUPS $key" "XPENDING $key g" "BRAID.PENDING $key g - 100" \
            "BRAID.GROUP $key g" "PEXPIRETIME $key"
    done
    # The other streams' partition counts follow the number of nodes.
    printf '%s\n' "BRAID.STREAM keyed-$1" "BRAID.STREAM jobs-$1"
    for n in 1 2 3; do echo "LRANGE moved-$n-$1 0 -1"; done
    printf '%s\n' "XRANGE dead-$1 - +" "XRANGE idempotent-$1 - +" "LRANGE list-$1 0 -1" \
        "ZRANGE sorted-$1 0 -1 WITHSCORES" "GET counter-$1" "GET text-$1" "PEXPIRETIME text-$1" \
        "EXISTS deleted-$1" "SELECT 15" "GET text-$1" "SELECT 0" DBSIZE "XLEN parked"
}

# Reads whose replies only the data directories preserve.
print_cluster_reads() {
    printf '%s\n' "XINFO STREAM plain-$1 FULL" "XINFO STREAM keyed-$1 FULL" "CONFIG GET stream-idmp-maxsize" \
        "ACL GETUSER user-$1" "AUTH user-$1 password-$1" "ACL WHOAMI" "GET text-$1" RESET
}

# Writes that depend on the recorded state.
print_later_writes() {
    cat <<COMMANDS
XADD plain-$1 40-* n 41
XREADGROUP GROUP g c COUNT 2 STREAMS plain-$1 >
XREADGROUP GROUP g c COUNT 10 STREAMS keyed-$1 >
XACK keyed-$1 g 1-1 1-2
XREADGROUP GROUP g c COUNT 10 STREAMS keyed-$1 >
XTRIM jobs-$1 MAXLEN 0
XREADGROUP GROUP g c STREAMS parked >
LMOVE list-$1 moved-1-$1 RIGHT LEFT
ZPOPMIN sorted-$1 3
INCR counter-$1
COMMANDS
}

write_phase() { { print_stream_writes "$1"; print_other_writes "$1"; } | send_commands >/dev/null; }

for phase in "${PHASES[@]}"; do
    print_key_reads "$phase" >>key-reads.commands
    print_cluster_reads "$phase" >>cluster-reads.commands
    print_later_writes "$phase" >>writes.commands
done

start_nodes 1 2
write_phase bootstrapped
start_nodes 3
wait_until is_rebalanced
{ echo "CONFIG SET stream-idmp-maxsize 77"; print_parking_writes; } | send_commands >/dev/null
write_phase checkpointed
for id in 1 2 3; do wait_until is_checkpointed "$id" user-checkpointed; done
sleep 4 # A checkpoint is due 3 s after a change, so every Raft group has one by then.
write_phase logged
if [[ $version == 0.1.0 ]]; then
    print_version_1_writes | send_commands >/dev/null
    echo "XPENDING {a}third g" >>cluster-reads.commands
fi
for name in key-reads cluster-reads; do send_commands <"$name.commands" >"$name.replies"; done
kill_nodes
for id in 1 2 3; do
    if is_checkpointed "$id" text-logged; then fail "node $id checkpointed the last phase; run this again"; fi
done
mkdir fixture
cp -R node-* fixture

start_nodes 1 2 3
for name in key-reads cluster-reads; do
    send_commands <"$name.commands" | cmp - "$name.replies" || fail "$name.replies changed in a restart"
done
"$program" export fixture/archive.jsonl --all --resp "${resp[1]}"
"$program" export fixture/archive.jsonl.gz --all --compress --resp "${resp[1]}"
send_commands <writes.commands >writes.replies
kill_nodes

cp {key-reads,cluster-reads,writes}.{commands,replies} fixture
tar --create --owner 0 --group 0 --sort name --directory fixture . | gzip --best --no-name >"$output_file"
