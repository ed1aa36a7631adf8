"""Relays a host's link, so that either end can be made to look like another release.

Each line of the file `edits` is a regular expression, a space, and a replacement for its first group.
The replacement has the group's length, so no frame changes its size. What the server sends is kept in
`to-host.bin`.
"""

import asyncio
import re
from pathlib import Path

PREFACE_BYTES = 24
DATA = 0


def edited(payload):
    payload = bytearray(payload)
    for line in Path("edits").read_bytes().splitlines():
        pattern, replacement = line.split()
        for match in list(re.finditer(pattern, bytes(payload))):
            assert len(match[1]) == len(replacement)
            payload[match.start(1):match.end(1)] = replacement
    return payload


async def relay(reader, writer, is_from_server):
    try:
        writer.write(await reader.readuntil(b"\r\n\r\n"))
        if is_from_server:
            writer.write(await reader.readexactly(PREFACE_BYTES))
        while True:
            head = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(head[:3], "big"))
            if head[3] == DATA:
                payload = edited(payload)
                if is_from_server:
                    with open("to-host.bin", "ab") as kept:
                        kept.write(payload)
            writer.write(head + payload)
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def link(from_host, to_host):
    from_server, to_server = await asyncio.open_connection("127.0.0.1", 7420)
    print("linked", flush=True)
    await asyncio.gather(relay(from_host, to_server, False), relay(from_server, to_host, True))


async def main():
    server = await asyncio.start_server(link, "127.0.0.1", 7430)
    await server.serve_forever()


asyncio.run(main())
