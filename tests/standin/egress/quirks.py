"""Runs on the mock internet: servers that misbehave, or that speak something other than HTTPS."""

import os
import socket
import socketserver
import ssl
import struct
import threading
import time


def tls_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("origin.crt", "origin.key")
    return context


class Resetter(socketserver.BaseRequestHandler):
    """Sends half of an answer that only its end would delimit."""

    def handle(self) -> None:
        self.request.recv(4096)
        self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\nhalf")
        while not os.path.exists("reset-now"):
            time.sleep(0.02)
        self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.request.close()


class Mute(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        threading.Event().wait()


class TlsEcho(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with tls_context().wrap_socket(self.request, server_side=True) as secured:
            secured.sendall(secured.recv(100))


class WantsCertificate(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        context = tls_context()
        context.verify_mode = ssl.CERT_REQUIRED
        # Keeps the socket open, so that its alert is not lost to a reset.
        with self.request.dup():
            try:
                context.wrap_socket(self.request, server_side=True)
            except OSError:
                threading.Event().wait()


socketserver.TCPServer.allow_reuse_address = True
for port, handler in enumerate((Resetter, Mute, TlsEcho, WantsCertificate), start=9100):
    server = socketserver.ThreadingTCPServer(("", port), handler)
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
