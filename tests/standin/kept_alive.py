"""Makes one request for each line of input, all on one connection. A line is the Host to send."""

import http.client
import os
import sys

link = http.client.HTTPSConnection("api.origin.test")
link.connect()
link.auto_open = False
for host in sys.stdin:
    link.request("GET", "/app/", headers={"Host": host.strip(), "Authorization": os.environ["TOKEN"]})
    answer = link.getresponse()
    print(answer.status, answer.read().decode().strip()[:150], flush=True)
