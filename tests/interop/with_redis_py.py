"""A producer, a group worker and a tailing reader in redis-py, for `braid-lab interop`."""

import itertools
import sys
from typing import Any

from redis import Redis


def print_entry(entry_id: Any, number: int) -> None:
    print(entry_id.decode(), number, flush=True)


def get_entries(reply: Any) -> list[tuple[bytes, dict[bytes, bytes]]]:
    return [entry for _key, entries in reply for entry in entries]


def run_producer(redis: Redis, key: str) -> None:
    for number in itertools.count():
        print_entry(redis.xadd(key, {"n": number}), number)


def run_worker(redis: Redis, key: str) -> None:
    redis.xgroup_create(key, "workers", mkstream=True)
    while True:
        reply = redis.xreadgroup("workers", "python", {key: ">"}, count=10, block=1000)
        # A pipeline is a MULTI block by default.
        with redis.pipeline() as transaction:
            for entry_id, fields in get_entries(reply):
                print_entry(entry_id, int(fields[b"n"]))
                transaction.xack(key, "workers", entry_id)
            if any(acknowledged != 1 for acknowledged in transaction.execute()):
                sys.exit("an entry was not pending")


def run_reader(redis: Redis, key: str) -> None:
    last_id = b"0"
    while True:
        for entry_id, fields in get_entries(redis.xread({key: last_id}, block=1000)):
            print_entry(entry_id, int(fields[b"n"]))
            last_id = entry_id


if __name__ == "__main__":
    role, port, stream = sys.argv[1:]
    {"produce": run_producer, "work": run_worker, "tail": run_reader}[role](
        Redis("127.0.0.1", int(port)), stream
    )
