"""An OTLP collector on loopback, over gRPC and HTTP, that keeps what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as pb_grpc

from kvplane.common.listening import SERVER_OPTIONS
from support.processes import eventually


def _plain(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [_plain(item) for item in inner.values] if value.HasField("array_value") else inner


def _attributes(message):
    return {pair.key: _plain(pair.value) for pair in message.attributes}


def _span(span, resource):
    links = {
        (_attributes(link)["kvplane.link"], link.trace_id.hex(), link.span_id.hex())
        for link in span.links
    }
    return SimpleNamespace(
        raw=span,
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        attributes=_attributes(span),
        links=links,
        resource=_attributes(resource),
    )


class Collector(pb_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if found := self.path == "/v1/traces":
                    collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if found else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(2), options=SERVER_OPTIONS)
        pb_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self._grpc.start()

    def Export(self, request, context):
        for group in request.resource_spans:
            self.spans += [_span(s, group.resource) for g in group.scope_spans for s in g.spans]
        return pb.ExportTraceServiceResponse()

    def wait_for(self, name, trace_id):
        def found():
            return [span for span in self.spans if (span.name, span.trace_id) == (name, trace_id)]

        [span] = eventually(found)
        return span

    def children(self, parent):
        found = (span for span in self.spans if span.parent == parent.id)
        return sorted(found, key=lambda span: span.start)

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0)
