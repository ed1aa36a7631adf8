"""Drives a client on a real terminal, and prints its exit status."""

import fcntl
import os
import pty
import signal
import struct
import sys
import termios

signal.alarm(120)
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    os.environ["TERM"] = "vt100"
    os.execvp(sys.argv[1], sys.argv[1:])


def exchange(typed, expected):
    os.write(terminal, typed)
    seen = b""
    while expected not in seen:
        seen += os.read(terminal, 4096)
        sys.stderr.buffer.write(seen[-200:])


exchange(b"", b"agent@s:/workspace$")
exchange(b"echo $TERM $(stty size)\r", b"vt100 30 100")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
exchange(b"until stty size | grep 120; do sleep 0.1; done\r", b"40 ")
exchange(b"sh -c 'echo go$((1 + 1)); exec sleep 600'\r", b"go2")
exchange(b"\x03", b"agent@s:/workspace$")
exchange(b"exit 9\r", b"logout")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
