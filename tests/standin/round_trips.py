"""Prints how many of 200 small round trips took as long as a delayed ACK, through a port or a command."""

import socket
import subprocess
import sys
import time

if sys.argv[1].isdigit():
    peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    send, receive = peer.sendall, peer.recv
else:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    send, receive = child.stdin.write, child.stdout.read

delayed = 0
for _ in range(200):
    started = time.monotonic()
    # Two writes and then a read is what Nagle's algorithm holds back.
    send(b"a")
    time.sleep(0.001)
    send(b"b")
    while not receive(2).endswith(b"b"):
        pass
    delayed += 0.035 < time.monotonic() - started < 0.06
print(delayed)
if not sys.argv[1].isdigit():
    child.kill()
