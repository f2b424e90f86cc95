"""A producer, a group worker and a tailing reader in walrus, for `braid-lab interop`."""

import itertools
import sys

from walrus import Database


def run_producer(database: Database, key: str) -> None:
    stream = database.Stream(key)
    for number in itertools.count():
        print(stream.add({"n": number}).decode(), number, flush=True)


def run_worker(database: Database, key: str) -> None:
    group = database.consumer_group("workers", [key])
    # walrus creates the stream by adding and deleting the entry 0-1.
    group.create()
    stream = group.streams[key]
    while True:
        for entry_id, fields in stream.read(count=10, block=1000):
            print(entry_id.decode(), int(fields[b"n"]), flush=True)
            if stream.ack(entry_id) != 1:
                sys.exit("an entry was not pending")


def run_reader(database: Database, key: str) -> None:
    stream, last_id = database.Stream(key), None
    while True:
        for entry_id, fields in stream.read(block=1000, last_id=last_id):
            print(entry_id.decode(), int(fields[b"n"]), flush=True)
            last_id = entry_id


if __name__ == "__main__":
    role, port, name = sys.argv[1:]
    {"produce": run_producer, "work": run_worker, "tail": run_reader}[role](
        Database("127.0.0.1", int(port)), name
    )
