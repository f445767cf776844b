"""Request ids, JSON logs and traces, from a real server to collectors on loopback."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from headrace.api.grpc.schema import inference_service
from headrace.cli import main
from headrace.errors import StartupError
from headrace.protocol.request import Request
from headrace.serving.monitoring import otlp as exporters
from headrace.serving.monitoring.course import Course
from headrace.serving.monitoring.identity import identify
from headrace.serving.monitoring.tracing import Tracing
from tests.serving.fixtures import HEADRACE, KEY, NAME, PATIENCE, Server, wait_for

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = {}  # by request id, each with its attributes

    def Export(self, request, context=None):
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                pairs = [*span.attributes, *resource.resource.attributes]
                found = {each.key.removeprefix("gen_ai."): plain(each.value) for each in pairs}
                self.spans[found["request.id"]] = span, found
        return otlp.ExportTraceServiceResponse()


def plain(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [plain(each) for each in inner.values] if value.HasField("array_value") else inner


@pytest.fixture(scope="module")
def run(tmp_path_factory, toy_model):
    """One server's whole life. It is stopped at once, so its spans must be sent as it exits."""
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint = f"grpc://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    flags = ["--port", "0", "--grpc-port", "0", "--api-key", KEY, "--served-model-name", NAME]
    flags += ["--device", "cpu", "--log-format", "json", "--enable-log-requests"]
    log_path = tmp_path_factory.mktemp("monitored") / "server.log"
    with log_path.open("w") as log:
        command = [*HEADRACE, "serve", *toy_model, *flags, "--otlp-traces-endpoint", endpoint]
        process = subprocess.Popen(command, stderr=log)
    try:
        server = JsonServer(process, log_path)
        with server.http, server.sdk:
            replies = make_requests(server)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
        receiver.stop(0)
    lines = [json.loads(line) for line in server.log.splitlines()]
    return SimpleNamespace(
        replies=replies, log=server.log, lines=lines, spans=collector.spans, pid=process.pid
    )


class JsonServer(Server):
    def _find_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r'Serving on (\S+)"', self.log)
        return found and found[1]


def make_requests(server):
    def complete(name, fields=None, **headers):
        body = {"prompt": [9876] * 20, "max_tokens": 3} | (fields or {})
        headers["x-request-id"] = name
        return server.http.post("/v1/completions?secret=in-query", json=body, headers=headers)

    replies = {
        "alone": complete("alone", {"stream": True}, traceparent="nonsense"),
        "child": complete(
            "child", {"n": 2, "temperature": 0.5}, traceparent=TRACEPARENT, tracestate="a=b"
        ),
        "unsampled": complete("unsampled", traceparent=TRACEPARENT[:-1] + "0"),
        "bad": complete("bad", {"prompt": "a private prompt"}),
        "stranger": complete("stranger", authorization="Bearer a-wrong-key"),
        "unsound": complete('"quoted" ' + "x" * 200),
        "lost": server.http.get("/a-private-path"),
    }
    generate = inference_service().methods_by_name["Generate"]
    request = GetMessageClass(generate.input_type)(
        token_ids={"ids": [1, 2]}, sampling_params={"max_tokens": 2}
    )
    metadata = [("x-api-key", KEY), ("x-request-id", "over-grpc"), ("traceparent", TRACEPARENT)]
    with grpc.insecure_channel(re.search(r'gRPC on (\S+)"', server.log)[1]) as channel:
        call = channel.unary_stream(f"/{inference_service().full_name}/Generate")
        assert list(call(request.SerializeToString(), metadata=metadata, timeout=PATIENCE))
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"\0 not HTTP\r\n\r\n")  # of which uvicorn's own logger complains
        connection.recv(100)
    return replies | {"metrics": server.http.get("/metrics")}


def test_an_id_comes_back_on_every_answer_and_an_unsound_one_is_replaced(run):
    ids = {name: reply.headers["x-request-id"] for name, reply in run.replies.items()}
    made = [ids.pop(name) for name in ("unsound", "lost", "metrics")]
    assert all(name == given for name, given in ids.items())
    assert len(set(made)) == 3 and all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_the_log_has_each_request_by_its_id(run):
    by_id = {line.get("request_id"): line for line in run.lines}
    ended = {"model": NAME, "finish_reasons": ["length"], "trace_id": TRACE, "level": "info"}
    assert by_id["child"].items() >= (ended | {"prompt_tokens": 20, "generated_tokens": 6}).items()
    assert by_id["over-grpc"].items() >= ended.items()
    assert 0 < by_id["child"]["prefill_seconds"] <= by_id["child"]["e2e_seconds"]
    assert (by_id["bad"]["route"], by_id["bad"]["status"]) == ("/v1/completions", 400)
    assert by_id["stranger"]["status"] == 401


def test_the_lines_of_the_engine_and_of_uvicorn_are_json_too(run):
    (loaded,) = (line for line in run.lines if line["message"].startswith("Loaded"))
    assert loaded["pid"] != run.pid and "request_id" not in loaded
    assert any("Invalid HTTP request" in line["message"] for line in run.lines)


def test_nothing_private_is_logged_traced_or_counted(run):
    told = run.log + repr([found for _, found in run.spans.values()]) + run.replies["metrics"].text
    for private in (KEY, "wrong-key", "private", "in-query", "9876, 9876", "quoted"):
        assert private not in told


def test_http_answers_are_counted_by_route_and_status(run):
    counted = 'headrace:http_requests_total{{route="{}",status="{}"}} {}.0\n'.format
    for route, status, total in ("/v1/completions", 200, 4), ("none", 401, 1), ("none", 404, 1):
        assert counted(route, status, total) in run.replies["metrics"].text


def test_a_span_has_vllms_attributes_and_its_callers_trace(run):
    span, found = run.spans["child"]
    assert (span.name, span.kind, span.trace_state) == ("llm_request", span.SPAN_KIND_SERVER, "a=b")
    for each in (span, run.spans["over-grpc"][0]):
        assert (each.trace_id.hex(), each.parent_span_id.hex()) == (TRACE, PARENT)
    expected = {
        "service.name": "headrace",
        "response.model": NAME,
        "response.finish_reasons": ["length"],
        "request.n": 2,
        "request.max_tokens": 3,
        "request.temperature": 0.5,
        "request.top_p": 1.0,
        "usage.prompt_tokens": 20,
        "usage.cached_tokens": 16,
        "usage.completion_tokens": 6,
    }
    assert {name: found[name] for name in expected} == expected
    queue, prefill, decode, inference = (
        found[f"latency.time_in_{phase}"]
        for phase in ("queue", "model_prefill", "model_decode", "model_inference")
    )
    assert 0 < queue + prefill < found["latency.time_to_first_token"] < found["latency.e2e"]
    assert inference == prefill + decode
    length = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert length == pytest.approx(found["latency.e2e"])


def test_a_caller_chooses_whether_to_sample_and_a_broken_traceparent_starts_a_trace(run):
    assert "unsampled" not in run.spans
    span, _ = run.spans["alone"]
    assert not span.parent_span_id and span.trace_id.hex() != TRACE


def test_an_endpoint_with_a_path_is_reached_over_http_and_a_failure_marks_its_span():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    def fail():
        identify([(b"x-request-id", b"failed")])
        course = Course("m", "sql", SimpleNamespace(requests=[Request(0, [1], 1)]), 0.0)
        course.cut_short = "error"
        tracing.record(course)

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        tracing = Tracing(f"http://127.0.0.1:{receiver.server_port}/v1/traces")
        Context().run(fail)
        tracing.close()
        span, found = wait_for(lambda: collector.spans.get("failed"))
    assert (span.status.code, found["response.model"]) == (span.status.STATUS_CODE_ERROR, "sql")


@pytest.mark.parametrize(
    "endpoint", ["http://", "127.0.0.1:port", "ftp://127.0.0.1", "http://[", "127.0.0.1/v1"]
)
def test_a_bad_endpoint_is_refused_before_the_model_is_looked_for(endpoint, capsys):
    assert main(["serve", "./no-such-model", "--otlp-traces-endpoint", endpoint]) == 1
    assert "otlp_traces_endpoint" in capsys.readouterr().err


def test_an_unknown_protocol_and_a_missing_extra_are_named(monkeypatch):
    monkeypatch.setattr(exporters, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match="the otel extra"):
        exporters.find_exporter("127.0.0.1:4317")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(StartupError, match="OTEL_EXPORTER_OTLP_PROTOCOL is 'http/json'"):
        exporters.find_exporter("127.0.0.1:4317")


STRAYS = """
import logging, sys, warnings
from headrace.log import configure_logging
early = logging.getLogger("early")
early.addHandler(logging.StreamHandler())
early.propagate = False
configure_logging("info", "json")
early.warning("one\\ntwo")
warnings.warn("old")
sys.stderr.write("\\r 1%"), sys.stderr.write("\\r100%"), sys.stderr.write("\\n")
try:
    1 / 0
except ZeroDivisionError:
    logging.getLogger("headrace.x").exception("It failed")
print("error: the end", file=sys.stderr)
"""


def test_warnings_bars_tracebacks_and_prints_are_a_json_line_each():
    done = subprocess.run([sys.executable, "-c", STRAYS], capture_output=True, check=True)
    early, warning, bar, failure, last = map(json.loads, done.stderr.splitlines())
    assert (early["logger"], early["message"]) == ("early", "one\ntwo")
    assert warning["level"] == "warning" and "UserWarning: old" in warning["message"]
    assert (bar["level"], bar["message"]) == ("info", "100%")
    assert failure["exception"].endswith("ZeroDivisionError: division by zero")
    assert (last["level"], last["message"]) == ("error", "error: the end")
