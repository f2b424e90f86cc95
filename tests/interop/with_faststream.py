"""FastStream on streams, lists and channels, for `braid-lab interop`."""

import asyncio
import itertools
import logging
import sys

from faststream.redis import RedisBroker, RedisStreamMessage, StreamSub


async def produce_entries(broker: RedisBroker, key: str) -> None:
    await broker.connect()
    for number in itertools.count():
        entry_id = await broker.publish(number, stream=key)
        print(entry_id.decode(), number, flush=True)


async def send_messages(broker: RedisBroker, role: str, key: str) -> None:
    await broker.connect()
    for number in itertools.count():
        if role == "push":
            await broker.publish(number, list=key)
        else:
            await broker.publish(number, channel=key)
        print("sent", number, flush=True)
        # Publishing has no backpressure, so throttle it for the subscriber.
        await asyncio.sleep(0.002)


async def receive_messages(broker: RedisBroker, role: str, key: str) -> None:
    async def print_message(number: int) -> None:
        print("received", number, flush=True)

    subscriber = broker.subscriber(list=key) if role == "pop" else broker.subscriber(channel=key)
    subscriber(print_message)
    await broker.start()
    await asyncio.Event().wait()


async def consume_entries(broker: RedisBroker, subscription: StreamSub) -> None:
    async def print_message(number: int, message: RedisStreamMessage) -> None:
        print(message.raw_message["message_ids"][0].decode(), number, flush=True)

    broker.subscriber(stream=subscription)(print_message)
    await broker.start()
    await asyncio.Event().wait()


async def main(role: str, port: str, key: str) -> None:
    # FastStream logs an error and continues. This logger prints only errors, which fails the run.
    broker = RedisBroker(f"redis://127.0.0.1:{port}", logger=logging.getLogger())
    if role == "produce":
        await produce_entries(broker, key)
    elif role in ("push", "publish"):
        await send_messages(broker, role, key)
    elif role in ("pop", "listen"):
        await receive_messages(broker, role, key)
    elif role == "work":
        await consume_entries(broker, StreamSub(key, group="workers", consumer="faststream"))
    else:
        await consume_entries(broker, StreamSub(key, last_id="0"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
