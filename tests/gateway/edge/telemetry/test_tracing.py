import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.gateway.edge.telemetry.watching import ask, config, engine, hanging_then_well
from tests.support.gateway import gateway, wait_for

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
UNTRACED = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}


@contextmanager
def otlp_receiver():
    """Yields its URL, and the list that it decodes batches into."""
    batches = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
            body = self.rfile.read(int(self.headers["content-length"]))
            batches.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}", batches
        finally:
            receiver.shutdown()


def spans_of(batches):
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    return sorted(spans, key=lambda span: span.start_time_unix_nano)


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


@pytest.mark.slow
def test_spans_join_the_clients_trace_and_the_engine_joins_ours():
    with otlp_receiver() as (url, batches), engine() as fake:
        env = UNTRACED | {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_SERVICE_NAME": "edge", "NO_PROXY": "127.0.0.1"}
        with gateway("--workers", 2, config=config({"a": fake}), env=env) as server:
            headers = SAMPLED | {"tracestate": "vendor=1", "baggage": "note=private"}
            usage = ask(server, "private", headers=headers, temperature=0.5).json()["usage"]
            passed_on = fake.asked_with
            ask(server, headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
            assert ask(server, model="private", headers={"traceparent": "nonsense"}).status_code == 404
            fake.fail_with = 500
            error = ask(server).json()["error"]

    spans = [span for span in spans_of(batches) if not span.name.startswith("attempt")]
    exchange, work, refused, failed, failed_work = spans
    assert attributes(batches[0].resource)["service.name"] == "edge"
    assert (exchange.name, exchange.kind) == ("POST /v1/chat/completions", Span.SPAN_KIND_SERVER)
    assert (exchange.trace_id.hex(), exchange.parent_span_id.hex()) == (TRACE, PARENT)
    assert (work.name, work.parent_span_id) == ("chat chat", exchange.span_id)
    assert passed_on["traceparent"] == f"00-{TRACE}-{work.span_id.hex()}-01"
    assert passed_on["tracestate"] == "vendor=1"
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "chat",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "tokenway.replica": "a",
    }.items() <= attributes(work).items()
    assert (refused.parent_span_id, refused.status.code) == (b"", Status.STATUS_CODE_UNSET)
    assert failed.status.code == failed_work.status.code == Status.STATUS_CODE_ERROR
    assert attributes(failed)["error.type"] == error["code"]
    assert "private" not in f"{batches}{passed_on}"
    assert "secret-of" not in str(batches)


@pytest.mark.slow
def test_each_attempt_has_a_span_and_the_log_leads_to_the_trace():
    with otlp_receiver() as (url, batches), hanging_then_well() as settings:
        env = UNTRACED | {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "NO_PROXY": "127.0.0.1"}
        with gateway(config=settings, env=env) as server:
            reply_id = ask(server, user="ann").json()["id"]
            wait_for(lambda: reply_id in server.output, "the log line")
            [line] = [json.loads(line) for line in server.output.splitlines() if reply_id in line]

    exchange, work, hung, finished = spans_of(batches)
    assert line["trace_id"] == exchange.trace_id.hex()
    assert attributes(exchange)["user.id"] == "ann"
    assert attributes(work)["gen_ai.response.id"] == reply_id
    assert hung.parent_span_id == finished.parent_span_id == work.span_id
    cause = "timed out: the engine went silent"
    assert attributes(hung) == {"tokenway.replica": "b", "tokenway.choice": 0, "tokenway.cause": cause}
    assert attributes(finished) == {"tokenway.replica": "a", "tokenway.choice": 0}
    assert (hung.status.code, finished.status.code) == (Status.STATUS_CODE_ERROR, Status.STATUS_CODE_UNSET)
    assert hung.end_time_unix_nano - hung.start_time_unix_nano >= 0.3e9


@pytest.mark.slow
def test_when_off_nothing_is_imported_and_the_clients_trace_still_reaches_the_engine():
    env = UNTRACED | {"PYTHONPROFILEIMPORTTIME": "1"}
    with engine() as fake, gateway(config=config({"a": fake}), env=env) as server:
        ask(server, headers=SAMPLED).raise_for_status()
        assert fake.asked_with["traceparent"] == SAMPLED["traceparent"]
        assert "prometheus_client" in server.output
        assert "opentelemetry" not in server.output


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ({}, "[otel] extra"),
    ],
)
def test_tracing_stays_off_when_told_to_and_says_why_when_it_cannot_start(variables, warning):
    program = (
        "import sys; sys.modules['opentelemetry'] = None\n"
        "from tokenway.gateway.edge.telemetry.tracing import start_tracing\n"
        "assert start_tracing() is None"
    )
    env = UNTRACED | {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", **variables}
    said = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stderr
    assert warning in said if warning else not said
