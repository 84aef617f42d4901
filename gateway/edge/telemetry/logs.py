"""One line for each event: JSON for a collector, plain text on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

import msgspec

from tokenway.gateway.config import LogSettings
from tokenway.gateway.edge.telemetry.record import Record

log = logging.getLogger("tokenway")


class Logs(logging.Handler):
    def __init__(self, settings: LogSettings) -> None:
        super().__init__()
        logging.basicConfig(handlers=[self], format="%(message)s", level=logging.WARNING, force=True)
        logging.captureWarnings(True)
        self.configure(settings)

    def configure(self, settings: LogSettings) -> None:
        log.setLevel(settings.level.upper())
        self._json = settings.format == "json" or (settings.format == "auto" and not sys.stderr.isatty())

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record.levelname.lower(), self.format(record), {"logger": record.name} if self._json else {})

    def request(self, record: Record) -> None:
        """Written directly: the logging module would double what a line costs."""
        failed = (outcome := record.outcome) == "error"
        if not log.isEnabledFor(logging.WARNING if failed else logging.INFO):
            return
        placement, usage = record.placement, record.usage
        fields = {
            "request_id": record.request_id,
            "route": record.route,
            "status": record.status,
            "outcome": outcome,
            "code": record.code,
            "adjusted": [f"{each.field}: {each.kind}" for each in record.adjustments],
            "model": record.model,
            "key": record.key,
            "replica": placement.replica,
            "checkpoint": placement.checkpoint or None,
            "failovers": placement.failovers,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "queue_ms": _milliseconds(placement.queue_seconds),
            "first_token_ms": record.first_token and _milliseconds(record.first_token - record.started),
            "duration_ms": _milliseconds(record.ended - record.started),
        }
        self._write("warning" if failed else "info", "request", fields)

    def _write(self, level: str, message: str, fields: dict[str, Any]) -> None:
        now = datetime.now(UTC)
        if self._json:
            message = message.encode(errors="replace").decode()  # a file name may not be Unicode
            line = msgspec.json.encode({"time": now, "level": level, "message": message, **fields}).decode()
        else:
            pairs = (f" {name}={json.dumps(value)}" for name, value in fields.items() if value)
            line = f"{now.astimezone():%H:%M:%S} {level:7} {message}{''.join(pairs)}"
        sys.stderr.write(line + "\n")


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
