"""Whether to trace. OpenTelemetry is imported only if the standard variables ask for it."""

import os
from typing import TYPE_CHECKING

from tokenway.gateway.edge.telemetry.logs import log

if TYPE_CHECKING:
    from tokenway.gateway.edge.telemetry.spans import Spans


def start_tracing() -> "Spans | None":
    """Gives the maker of spans, or None for no tracing.

    A platform may set the variables for every pod, so what cannot be honoured is a warning and not an error.
    """
    endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    exporter = _setting("TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if exporter == "none" or _setting("SDK_DISABLED") == "true":
        return None
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if (exporter, protocol) != ("otlp", "http/protobuf"):
        log.warning("tracing is off: it needs OTEL_TRACES_EXPORTER=otlp and OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf")
        return None
    try:
        from tokenway.gateway.edge.telemetry.spans import Spans
    except ModuleNotFoundError:
        log.warning("tracing is off: it needs tokenway's [otel] extra")
        return None
    return Spans()


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
