"""An OTLP receiver on loopback, over HTTP or Google's gRPC, that decodes with OpenTelemetry's own definitions.

It prints its port, serves until its standard input closes, and then prints what it received as JSON.
"""

import argparse
import gzip
import json
import ssl
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span


class Received:
    """What has arrived, summed as it comes."""

    def __init__(self) -> None:
        self.names: Counter[str] = Counter()
        self.ids: set[bytes] = set()
        self.referred_to: set[bytes] = set()
        self.trace_bytes: Counter[bytes] = Counter()
        self.phase_ns: Counter[str] = Counter()
        self.links: Counter[str] = Counter()
        self.resource: dict[str, str] = {}
        self.headers: dict[str, str] = {}
        self.values: dict[str, float] = {}
        self.requests_ns: list[tuple[int, int]] = []
        self.operations_ns: list[tuple[int, int]] = []

    def add_metrics(self, request: metrics.ExportMetricsServiceRequest) -> None:
        """Keeps each series' latest value, and of a histogram the sum of its buckets."""
        for metric in (each for group in request.resource_metrics for each in group.scope_metrics[0].metrics):
            kind = metric.WhichOneof("data")
            for point in getattr(metric, kind).data_points:
                labels = ",".join(sorted(f"{each.key}={each.value.string_value}" for each in point.attributes))
                value = sum(point.bucket_counts) if kind == "histogram" else point.as_double
                self.values[f"{metric.name},{labels},"] = value

    def add_traces(self, request: traces.ExportTraceServiceRequest) -> None:
        began_ns = time.time_ns()
        time.sleep(OPTIONS.delay)
        for group in request.resource_spans:
            self.resource = {each.key: each.value.string_value for each in group.resource.attributes}
            for scope in group.scope_spans:
                for span in scope.spans:
                    self.add_span(span)
        self.requests_ns.append((began_ns, time.time_ns()))

    def add_span(self, span: Span) -> None:
        self.names[span.name] += 1
        self.links[span.name] += len(span.links)
        self.ids.add(span.trace_id + span.span_id)
        self.trace_bytes[span.trace_id] += span.ByteSize()
        self.referred_to.update(link.trace_id + link.span_id for link in span.links)
        if span.parent_span_id:
            self.referred_to.add(span.trace_id + span.parent_span_id)
        else:
            self.operations_ns.append((span.start_time_unix_nano, span.end_time_unix_nano))
        for attribute in span.attributes:
            if attribute.key.endswith("_ns"):
                self.phase_ns[f"{span.name} {attribute.key}"] += attribute.value.int_value

    def summary(self) -> dict[str, Any]:
        return {
            "spans": self.names,
            "distinct": len(self.ids),
            "dangling": len(self.referred_to - self.ids),
            "links": self.links,
            "trace_bytes": {trace_id.hex(): size for trace_id, size in self.trace_bytes.items()},
            "phase_ns": self.phase_ns,
            "resource": self.resource,
            "headers": self.headers,
            "values": self.values,
            "requests_ns": self.requests_ns,
            "operations_ns": self.operations_ns,
        }


RECEIVED = Received()
OPTIONS = argparse.Namespace()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        match self.path, self.headers["Content-Type"]:
            case "/v1/traces", "application/x-protobuf":
                RECEIVED.add_traces(traces.ExportTraceServiceRequest.FromString(body))
            case "/v1/metrics", "application/x-protobuf" if not OPTIONS.no_metrics:
                RECEIVED.add_metrics(metrics.ExportMetricsServiceRequest.FromString(body))
            case _:
                self.send_error(404)
                return
        RECEIVED.headers = {name.lower(): value for name, value in self.headers.items()}
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are logged."""


class TraceService(traces_grpc.TraceServiceServicer):
    def Export(
        self, request: traces.ExportTraceServiceRequest, context: grpc.ServicerContext
    ) -> traces.ExportTraceServiceResponse:
        RECEIVED.headers = dict(context.invocation_metadata())
        answer = OPTIONS.answers.pop(0) if OPTIONS.answers else "OK"
        if answer == "REJECT":
            # So long a text is worth compressing, and gRPC compresses no other.
            rejection = traces.ExportTracePartialSuccess(rejected_spans=7, error_message="too old " * 100)
            return traces.ExportTraceServiceResponse(partial_success=rejection)
        if answer != "OK":
            context.abort(grpc.StatusCode[answer], "100% not today")
        RECEIVED.add_traces(request)
        return traces.ExportTraceServiceResponse()


class MetricsService(metrics_grpc.MetricsServiceServicer):
    def Export(
        self, request: metrics.ExportMetricsServiceRequest, _: grpc.ServicerContext
    ) -> metrics.ExportMetricsServiceResponse:
        RECEIVED.add_metrics(request)
        return metrics.ExportMetricsServiceResponse()


def serve_http() -> None:
    server = HTTPServer(("127.0.0.1", 0), Handler)
    if OPTIONS.tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=OPTIONS.tls[0])
        context.load_cert_chain(*OPTIONS.tls)
        context.verify_mode = ssl.CERT_REQUIRED
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
    server.shutdown()


def serve_grpc() -> None:
    server = grpc.server(ThreadPoolExecutor(1), compression=grpc.Compression.Gzip if OPTIONS.gzip else None)
    traces_grpc.add_TraceServiceServicer_to_server(TraceService(), server)
    if not OPTIONS.no_metrics:
        metrics_grpc.add_MetricsServiceServicer_to_server(MetricsService(), server)
    if OPTIONS.tls:
        certificate, key = (Path(path).read_bytes() for path in OPTIONS.tls)
        credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(None).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tls", nargs=2, metavar=("CERTIFICATE", "KEY"), help="also required of the client")
    parser.add_argument("--grpc", action="store_true")
    parser.add_argument("--gzip", action="store_true", help="compress gRPC's answers")
    parser.add_argument("--answers", nargs="*", help="gRPC's first answers to spans: statuses, or REJECT")
    parser.add_argument("--no-metrics", action="store_true", help="as Jaeger and Tempo")
    parser.add_argument("--delay", type=float, default=0, help="seconds to spend on each request with spans")
    parser.parse_args(namespace=OPTIONS)
    if OPTIONS.grpc:
        serve_grpc()
    else:
        serve_http()
    print(json.dumps(RECEIVED.summary()))


if __name__ == "__main__":
    main()
