"""A request's spans: the HTTP exchange, in it the model's work in the GenAI conventions, and in that each attempt."""

import os
import time
from importlib.metadata import version
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from tokenway.gateway.edge.telemetry.record import AttemptRecord, Record
from tokenway.gateway.schema import Chat, Request

_TO_ENGINES = TraceContextTextMapPropagator()  # and no baggage, which is a client's text


class Spans:
    """Makes the spans of one process, and sends them to the collector that the OTEL_ variables name."""

    def __init__(self) -> None:
        ours = Resource.create({"service.name": "tokenway", "service.version": version("tokenway")})
        resource = ours.merge(Resource({"process.pid": os.getpid()})).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("tokenway")
        self._open: dict[int, tuple[Span, Span]] = {}  # the exchange and the work, by the id of their record

    def began(self, record: Record, scope: Scope) -> dict[str, str]:
        """Opens a request's spans, and returns the headers that carry the trace on to engines."""
        method = scope["method"]
        exchange = self._tracer.start_span(
            f"{method} {record.route}",
            propagate.extract(Headers(scope=scope)),
            SpanKind.SERVER,
            {"http.request.method": method, "http.route": record.route, "url.scheme": scope["scheme"]},
        )
        work = self._tracer.start_span("inference", trace.set_span_in_context(exchange), SpanKind.CLIENT)
        headers: dict[str, str] = {}
        _TO_ENGINES.inject(headers, trace.set_span_in_context(work))
        self._open[id(record)] = exchange, work
        return headers

    def finished(self, record: Record) -> None:
        """Fills in a request's spans, and ends them."""
        exchange, work = self._open.pop(id(record))
        if not exchange.is_recording():
            return
        if record.placement.replica:  # otherwise no engine was asked, and a span that never ends is never sent
            work.update_name(f"{_operation(record)} {record.model}")
            for attempt in record.attempts:
                self._add_attempt(work, attempt)
            _end(work, record, _work_attributes(record))
        attributes = {
            "http.response.status_code": record.status,
            "tokenway.request_id": record.request_id,
            "tokenway.reply_id": record.reply_id,
            "user.id": record.user,
            "tokenway.outcome": record.outcome,
            "tokenway.code": record.code,
            "tokenway.key": record.key,
        }
        _end(exchange, record, attributes)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def _add_attempt(self, work: Span, attempt: AttemptRecord) -> None:
        span = self._tracer.start_span(
            f"attempt {attempt.replica}",
            trace.set_span_in_context(work),
            attributes={"tokenway.replica": attempt.replica, "tokenway.choice": attempt.choice},
            start_time=_unix_nanoseconds(attempt.began),
        )
        if attempt.cause:
            span.set_attribute("tokenway.cause", attempt.cause)
            span.set_status(StatusCode.ERROR, attempt.cause)
        span.end(_unix_nanoseconds(attempt.ended))


def _unix_nanoseconds(moment: float) -> int:
    """Converts a time from time.monotonic."""
    return time.time_ns() - int((time.monotonic() - moment) * 1e9)


def _end(span: Span, record: Record, attributes: dict[str, Any]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if record.status >= 500:
        span.set_attribute("error.type", record.code or str(record.status))
        span.set_status(StatusCode.ERROR)
    span.end()


def _operation(record: Record) -> str:
    if record.route.endswith(("/embeddings", "/rerank")):
        return record.route.rpartition("/")[2]
    return "chat" if record.request and isinstance(record.request.input, Chat) else "text_completion"


def _work_attributes(record: Record) -> dict[str, Any]:
    usage = record.usage
    placement = record.placement
    return {
        "gen_ai.operation.name": _operation(record),
        "gen_ai.provider.name": "tokenway",
        "gen_ai.request.model": record.model,
        "gen_ai.response.id": record.reply_id,
        "gen_ai.response.model": record.model,
        "gen_ai.response.finish_reasons": list(record.finishes) or None,
        "gen_ai.response.time_to_first_chunk": record.first_token and record.first_token - record.started,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "tokenway.replica": placement.replica,
        "tokenway.checkpoint": placement.checkpoint or None,
        "tokenway.queue_seconds": placement.queue_seconds,
        "tokenway.failovers": placement.failovers,
        **(_request_attributes(record.request) if record.request else {}),
    }


def _request_attributes(request: Request) -> dict[str, Any]:
    """The request's settings, as far as they are numbers: no prompt, answer or stop string leaves in a span."""
    sampling = request.sampling
    return {
        "gen_ai.request.stream": request.stream,
        "gen_ai.request.choice.count": request.n if request.n > 1 else None,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.seed": request.seed,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.top_k": sampling.top_k,
        "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
        "gen_ai.request.presence_penalty": sampling.presence_penalty,
    }
