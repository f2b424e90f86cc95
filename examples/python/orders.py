"""Appends three orders, subscribes to the stream, and consumes the orders in a group.

Usage: python orders.py [ADDRESS], with BRAID_PASSWORD set if the cluster has one.
"""

import os
import sys
from queue import SimpleQueue

import grpc
from braid.v1 import braid_pb2 as pb
from braid.v1.braid_pb2_grpc import BraidStub

ITEMS = [b"tea", b"milk", b"scones"]
PASSWORD = os.environ.get("BRAID_PASSWORD")
AUTH = (("authorization", f"Bearer {PASSWORD}"),) if PASSWORD else ()


def append_orders(braid: BraidStub) -> None:
    producer = braid.OpenProducer(pb.OpenProducerRequest(stream="orders"), metadata=AUTH).producer
    batch = pb.AppendRequest(
        stream="orders",
        entries=[pb.NewEntry(fields=[pb.Field(name=b"item", value=item)]) for item in ITEMS],
        # If the call fails, the sequence number makes it safe to retry the batch on any node.
        sequence=pb.Sequence(producer=producer, number=1),
    )
    braid.Append(batch, metadata=AUTH)


def read_orders(braid: BraidStub) -> None:
    remaining = len(ITEMS)
    for page in braid.Subscribe(
        pb.SubscribeRequest(stream="orders", last=remaining), metadata=AUTH
    ):
        for entry in page.entries:
            print("saw", entry.id)
            remaining -= 1
        if remaining <= 0:
            break


def consume_orders(braid: BraidStub) -> None:
    requests: SimpleQueue[pb.ConsumeRequest | None] = SimpleQueue()
    requests.put(pb.ConsumeRequest(join=pb.Join(stream="orders", group="packers", consumer="py")))
    remaining = len(ITEMS)
    for response in braid.Consume(iter(requests.get, None), metadata=AUTH):
        for order in response.entries:
            print("packed", repr(order.fields[0].value))
            requests.put(pb.ConsumeRequest(ack=[order.id]))
        remaining -= len(response.acked)
        if remaining <= 0:
            requests.put(None)


def main() -> None:
    with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:6380") as channel:
        braid = BraidStub(channel)
        try:
            braid.CreateGroup(
                pb.CreateGroupRequest(stream="orders", group="packers"), metadata=AUTH
            )
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise
        append_orders(braid)
        read_orders(braid)
        consume_orders(braid)


if __name__ == "__main__":
    main()
