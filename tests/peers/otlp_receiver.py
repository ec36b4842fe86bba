"""An OTLP/HTTP receiver on loopback that decodes with OpenTelemetry's own definitions.

It prints its port, serves until its standard input closes, and then prints what it received as JSON.
"""

import argparse
import gzip
import json
import ssl
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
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

    def add_request(self, body: bytes) -> None:
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = {each.key: each.value.string_value for each in group.resource.attributes}
            for scope in group.scope_spans:
                for span in scope.spans:
                    self.add_span(span)

    def add_span(self, span: Span) -> None:
        self.names[span.name] += 1
        self.links[span.name] += len(span.links)
        self.ids.add(span.trace_id + span.span_id)
        self.trace_bytes[span.trace_id] += span.ByteSize()
        self.referred_to.update(link.trace_id + link.span_id for link in span.links)
        if span.parent_span_id:
            self.referred_to.add(span.trace_id + span.parent_span_id)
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
        }


RECEIVED = Received()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if (self.path, self.headers["Content-Type"]) != ("/v1/traces", "application/x-protobuf"):
            self.send_error(404)
            return
        RECEIVED.headers = {name.lower(): value for name, value in self.headers.items()}
        RECEIVED.add_request(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are logged."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tls", nargs=2, metavar=("CERTIFICATE", "KEY"), help="also required of the client")
    tls = parser.parse_args().tls
    server = HTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls[0])
        context.load_cert_chain(*tls)
        context.verify_mode = ssl.CERT_REQUIRED
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
    server.shutdown()
    print(json.dumps(RECEIVED.summary()))


if __name__ == "__main__":
    main()
