"""Talks WebSocket and two-way gRPC with a placeholder, waiting for each answer before it goes on."""

import asyncio
import os
import queue

import grpc
import websockets

credential = "Bearer " + os.environ["TOKEN"]


async def over_websocket():
    url = "wss://api.origin.test:8002"
    async with websockets.connect(url, extra_headers={"Authorization": credential}) as socket:
        for message in ["one", "two"]:
            await socket.send(message)
            print(await socket.recv())


asyncio.run(over_websocket())

with open("guest.crt", "rb") as roots:
    trust = grpc.ssl_channel_credentials(roots.read())
with grpc.secure_channel("api.origin.test:8003", trust) as channel:
    outbox = queue.Queue()
    call = channel.stream_stream("/test/Talk")(iter(outbox.get, None), metadata=[("authorization", credential)])
    for message in [b"three", b"four"]:
        outbox.put(message)
        print(next(call).decode())
    outbox.put(None)
    print(list(call), call.code().name, dict(call.trailing_metadata())["echo"] == credential)
