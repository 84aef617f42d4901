"""One line for each event: JSON for a collector, plain text on a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any

import msgspec

from tokenway.gateway.config import LogSettings
from tokenway.gateway.edge.telemetry.record import AttemptRecord, Record

log = logging.getLogger("tokenway")


class Logs(logging.Handler):
    """Writes all of the process's log to standard error, from the moment that it is made."""

    def __init__(self, settings: LogSettings) -> None:
        super().__init__()
        logging.basicConfig(handlers=[self], format="%(message)s", level=logging.WARNING, force=True)
        logging.captureWarnings(True)
        self.configure(settings)
        _tame_hub_client(shows_progress=not self.writes_json)

    def configure(self, settings: LogSettings) -> None:
        log.setLevel(settings.level.upper())
        self.writes_json = settings.format == "json" or (settings.format == "auto" and not sys.stderr.isatty())

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"logger": record.name} if self.writes_json else {}
        self._write(record.levelname.lower(), self.format(record), fields)

    def request(self, record: Record) -> None:
        """Writes a request's line. It passes by the logging module, which would add 5% to the cost of a short chat."""
        has_failed = record.outcome == "error"
        if not log.isEnabledFor(logging.WARNING if has_failed else logging.INFO):
            return
        fields = _fields_of(record)
        if not self.writes_json and not any(attempt.cause for attempt in record.attempts):
            del fields["attempts"]  # a person reads this, and `replica` says it all
        self._write("warning" if has_failed else "info", "request", fields)

    def _write(self, level: str, message: str, fields: dict[str, Any]) -> None:
        now = datetime.now(UTC)
        if self.writes_json:
            message = message.encode(errors="replace").decode()  # a file name may not be Unicode
            line = msgspec.json.encode({"time": now, "level": level, "message": message, **fields}).decode()
        else:
            pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items() if value)
            line = f"{now.astimezone():%H:%M:%S} {level:7} {message}{pairs}"
        sys.stderr.write(line + "\n")


def _tame_hub_client(*, shows_progress: bool) -> None:
    """Keeps the Hub's client from writing past the log. It is imported later or never, so it is not told directly."""
    hubs_log = logging.getLogger("huggingface_hub")
    hubs_log.handlers.clear()
    hubs_log.addHandler = lambda hdlr: None  # type: ignore[method-assign]
    if not shows_progress:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def _fields_of(record: Record) -> dict[str, Any]:
    placement = record.placement
    usage = record.usage
    return {
        "request_id": record.request_id,
        "reply_id": record.reply_id,
        "trace_id": record.trace_id,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "code": record.code,
        "finish_reasons": list(dict.fromkeys(record.finishes)),
        "adjusted": [f"{each.field}: {each.kind}" for each in record.adjustments],
        "interventions": list(dict.fromkeys(record.interventions)),
        "model": record.model,
        "key": record.key,
        "team": record.team,
        "user": record.user,
        "replica": placement.replica,
        "checkpoint": placement.checkpoint or None,
        "failovers": placement.failovers,
        "pauses": placement.pauses,
        "attempts": [_attempt_fields(attempt, record.started) for attempt in record.attempts],
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        "queue_ms": _milliseconds(placement.queue_seconds),
        "first_token_ms": _milliseconds(record.first_token - record.started) if record.first_token else None,
        "duration_ms": _milliseconds(record.ended - record.started),
    }


def _attempt_fields(attempt: AttemptRecord, request_started: float) -> dict[str, Any]:
    return {
        "choice": attempt.choice,
        "replica": attempt.replica,
        "start_ms": _milliseconds(attempt.began - request_started),
        "duration_ms": _milliseconds(attempt.ended - attempt.began),
        "cause": attempt.cause,
    }


def _milliseconds(seconds: float) -> float:
    return round(seconds * 10_000) / 10
