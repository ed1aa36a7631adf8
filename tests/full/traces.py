"""Reads a saved image, and prints `clean` unless a layer or the configuration has a trace of the guest's trust."""
import base64
import re
import sys

# apt's log keeps what Java printed while it was being installed.
ANNOUNCEMENT = b"Picked up JAVA_TOOL_OPTIONS: -Djavax.net.ssl.trustStore=/dev/.paddock"

with open("/usr/local/share/ca-certificates/paddock.crt") as source:
    bodies = re.findall(r"BEGIN CERTIFICATE-----(.*?)-----END", source.read(), re.DOTALL)
traces = [b".paddock", b"Paddock's CAs", b"name=Paddock", b"GIT_SSL_CAINFO=/"]
for body in bodies:
    traces += [max(body.split()[2:], key=len).encode(), base64.b64decode(body)[-64:]]

found, tail, size = set(), b"", 0
while chunk := sys.stdin.buffer.read(1 << 20):
    text = (tail + chunk).replace(ANNOUNCEMENT, b"")
    found.update(trace for trace in traces if trace in text)
    tail = text[-100:]
    size += len(chunk)
print("clean" if bodies and size and not found else f"{found} in {size} bytes")
