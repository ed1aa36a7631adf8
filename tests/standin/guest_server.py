"""In a guest: echoes on port 7000, and on 8000 shows a request's headers or echoes after an upgrade."""

import http.server
import socket
import socketserver
import threading


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := self.request.recv(65536):
            self.request.sendall(data)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path.startswith("/dev/"):
            # As development servers do, against other sites.
            own = "localhost:8000"
            if self.headers["Host"] != own or self.headers["Origin"] not in (None, f"http://{own}"):
                return self.send_error(403)
            if not self.headers["Upgrade"]:
                self.send_response(302)
                self.send_header("Location", f"http://{own}/app")
                self.send_header("Content-Length", 0)
                return self.end_headers()
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
            return
        body = f"{socket.gethostname()} {self.path} cookie={self.headers['Cookie']}".encode()
        self.send_response(200)
        self.send_header("Set-Cookie", "own=1")
        self.send_header("Set-Cookie", "tossed=1; Domain=origin.test")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


socketserver.ThreadingTCPServer.allow_reuse_address = True
echo = socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Echo)
threading.Thread(target=echo.serve_forever).start()
web = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Web)
print("listening", flush=True)
web.serve_forever()
