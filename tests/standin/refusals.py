"""Runs in a guest. A refusal must be an error from the network: silence ends in a timeout."""

import socket
import struct
import sys

socket.setdefaulttimeout(30)
SITE, V6, *RESOLVERS = sys.argv[1:]


def look_up(resolver, record_type, transport):
    labels = b"".join(bytes([len(label)]) + label for label in b"secret-data.denied.test".split(b"."))
    query = struct.pack(">6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, record_type, 1)
    with socket.socket(type=transport) as link:
        link.connect((resolver, 53))
        prefix = struct.pack(">H", len(query)) if transport == socket.SOCK_STREAM else b""
        link.send(prefix + query)
        return link.recv(512)[len(prefix):]


def assert_refused(family, transport, address):
    with socket.socket(family, transport) as link:
        try:
            link.connect(address)
            link.send(b"\0")
            answer = link.recv(1)
        except ConnectionError:
            return
    raise AssertionError(f"{address} answered {answer!r}")


for resolver in RESOLVERS:
    for transport in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        assert look_up(resolver, 1, transport)[-4:-2] == bytes([198, 18])
        for aaaa_or_txt in (28, 16):
            assert look_up(resolver, aaaa_or_txt, transport)[6:8] == b"\0\0"

# More often than the kernel's default allowance for ICMP errors.
for _ in range(20):
    assert_refused(socket.AF_INET, socket.SOCK_DGRAM, ("www.origin.test", 443))
    assert_refused(socket.AF_INET6, socket.SOCK_DGRAM, (V6, 53))
assert_refused(socket.AF_INET6, socket.SOCK_STREAM, (V6, 443))
assert_refused(socket.AF_INET, socket.SOCK_STREAM, ("www.origin.test", 8443))
assert_refused(socket.AF_INET, socket.SOCK_STREAM, (RESOLVERS[1], 80))
assert_refused(socket.AF_INET, socket.SOCK_STREAM, (SITE, 7420))
print("all refused")
