"""Runs on the mock internet: three line servers that differ in how they begin."""

import socketserver
import threading


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


class Greeter(Echo):
    def handle(self):
        self.wfile.write(b"hello\n")
        super().handle()


class Upgrader(Echo):
    def handle(self):
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
        super().handle()


socketserver.TCPServer.allow_reuse_address = True
for port, handler in enumerate((Greeter, Echo, Upgrader), start=9000):
    threading.Thread(target=socketserver.ThreadingTCPServer(("", port), handler).serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
