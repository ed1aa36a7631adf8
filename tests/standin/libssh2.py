"""Leaves two libssh2 connections alone for a while, one idle and one with unread output, and then uses both.

libssh2 has no thread of its own, so neither connection answers anything in that time.
"""

import ctypes
import glob
import os
import socket
import sys
import time
from ctypes import c_size_t, c_void_p

library = ctypes.CDLL("libssh2.so.1")
library.libssh2_session_init_ex.restype = c_void_p
library.libssh2_channel_open_ex.restype = c_void_p
library.libssh2_channel_read_ex.restype = ctypes.c_ssize_t
WINDOW = 2 << 20


class Connection:
    def __init__(self, login: bytes) -> None:
        key = glob.glob(os.environ["XDG_CONFIG_HOME"] + "/paddock/ssh/*/id_ed25519")[0].encode()
        self.socket = socket.create_connection(("127.0.0.1", 2222))
        self.session = c_void_p(library.libssh2_session_init_ex(None, None, None, None))
        assert library.libssh2_session_handshake(self.session, self.socket.fileno()) == 0
        log_in = library.libssh2_userauth_publickey_fromfile_ex
        assert log_in(self.session, login, len(login), key + b".pub", key, None) == 0

    def start(self, command: bytes) -> c_void_p:
        channel = c_void_p(library.libssh2_channel_open_ex(self.session, b"session", 7, WINDOW, 32768, None, 0))
        assert channel and library.libssh2_channel_process_startup(channel, b"exec", 4, command, len(command)) == 0
        return channel


def read_all(channel: c_void_p) -> bytes:
    buffer = ctypes.create_string_buffer(1 << 16)
    output = bytearray()
    while (length := library.libssh2_channel_read_ex(channel, 0, buffer, c_size_t(len(buffer)))) > 0:
        output += buffer[:length]
    assert length == 0, length
    return bytes(output)


assert library.libssh2_init(0) == 0
idle = Connection(sys.argv[1].encode())
stalled = Connection(sys.argv[1].encode())
unread = stalled.start(b"head -c 8M /dev/zero")
time.sleep(float(sys.argv[2]))
print(len(read_all(unread)), read_all(idle.start(b"hostname")))
