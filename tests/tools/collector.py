"""An OTLP/HTTP receiver, which reads what it gets with OpenTelemetry's own definitions and prints it.

Logs that another collector has passed on go to collected.jsonl.
"""

import gzip
import http.server

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def service(group):
    return next(it.value.string_value for it in group.resource.attributes if it.key == "service.name")


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in group.scope_spans for span in scope.spans):
                    print("span", service(group), span.name, span.trace_id.hex(), span.span_id.hex())
        elif self.path == "/v1/metrics":
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                    print("metric", service(group), metric.name)
        elif self.headers["Content-Type"] == "application/x-protobuf":
            request = ExportLogsServiceRequest.FromString(gzip.decompress(body))
            with open("collected.jsonl", "a") as file:
                print(json_format.MessageToJson(request, indent=None), file=file)
        else:
            for line in body.splitlines():
                for group in json_format.Parse(line, ExportLogsServiceRequest()).resource_logs:
                    print("log", service(group), len(group.scope_logs[0].log_records))
        print(end="", flush=True)
        self.send_response(200)
        self.end_headers()


server = http.server.HTTPServer(("127.0.0.1", 4318), Collector)
print("ready", flush=True)
server.serve_forever()
