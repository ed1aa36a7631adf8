"""With a connection open through a local port, prints TCP_NODELAY for each TCP connection of Paddock's.

Each line has the option's value, the local port and the peer's port.
"""

import ctypes
import glob
import os
import socket
import sys

PIDFD_GETFD = 438

forwarded = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
forwarded.sendall(b"a")
assert forwarded.recv(1) == b"a"

for path in glob.glob("/proc/[0-9]*/fd/*"):
    _, _, pid, _, number = path.split("/")
    try:
        with open(f"/proc/{pid}/comm") as name:
            if name.read().strip() not in ("paddock", "testbed", "paddock-guest"):
                continue
        process = os.pidfd_open(int(pid))
        borrowed = ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(number), 0)
        link = socket.socket(fileno=borrowed)
        if link.proto == socket.IPPROTO_TCP:
            option = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            print(option, link.getsockname()[1], link.getpeername()[1])
    except (OSError, ValueError):
        # The descriptor is no connected socket, or has just been closed.
        continue
