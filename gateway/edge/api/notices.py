"""What a successful reply tells beside its body: the fields that were adjusted, and the weights that wrote it."""

import string
from urllib.parse import quote

from tokenway.gateway.adjustments import Adjustments, fields_of, summarize
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.fleet.placement import common_checkpoint
from tokenway.gateway.operations import Prepared

_SAFE_IN_HEADERS = string.punctuation.replace("%", "")


class Notices:
    """Tells the client of each adjusted field once: in a header if it is known by then, or else in the next event."""

    def __init__(self, prepared: Prepared, adjustments: Adjustments) -> None:
        self._prepared = prepared
        self._adjustments = adjustments.made  # it grows as the work goes on
        self._adjustments_told = 0
        self._fields_told: list[str] = []

    def headers(self) -> dict[str, str]:
        """Call it as the reply's head goes out."""
        headers = {}
        if self._adjustments:
            headers["x-tokenway-adjusted"] = ", ".join(self._take_new_fields())
        if checkpoint := self._checkpoint():
            headers["x-tokenway-checkpoint"] = quote(checkpoint, safe=_SAFE_IN_HEADERS)
        return headers

    def added_to(self, events: bytes) -> bytes:
        """Names the fields that have been adjusted since, in the first of these events, in every dialect alike."""
        if len(self._adjustments) > self._adjustments_told and (fields := self._take_new_fields()):
            return events.replace(b"data: {", b'data: {"tokenway_adjusted":%b,' % encode(fields), 1)
        return events

    def _take_new_fields(self) -> list[str]:
        """Gives the adjusted fields that the client has not been told of. From now on it counts as told."""
        self._adjustments_told = len(self._adjustments)
        fields = fields_of(summarize(self._adjustments, self._prepared.field_names))
        new = [field for field in fields if field not in self._fields_told]
        self._fields_told += new
        return new

    def _checkpoint(self) -> str:
        stream = self._prepared.stream
        if stream and not stream.generation.first_token_at:
            return ""  # a comment has begun it, and it can still move to any checkpoint
        return common_checkpoint(self._prepared.work.leases) if self._prepared.work else ""
