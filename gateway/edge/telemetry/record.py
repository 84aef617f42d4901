"""What is known about one request once it is over. Logs, metrics and traces are all made from this."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tokenway.gateway.adjustments import Adjustment
from tokenway.gateway.core import Generation, Work
from tokenway.gateway.fleet import Placement
from tokenway.gateway.schema import Request, Usage

Outcome = Literal["ok", "refused", "error", "cancelled"]


class Record(Struct, kw_only=True):
    """Only `request_id`, `request` and the causes of `adjustments` hold a client's text."""

    request_id: str
    route: str
    started: float  # times are from time.monotonic
    first_token: float | None = None
    ended: float = 0.0
    model: str | None = None  # its configured name, never an alias
    key: str | None = None  # its name
    request: Request | None = None
    status: int = 200  # of the error, even one sent in mid-stream; 499 when the client has left
    code: str | None = None
    usage: Usage = field(default_factory=Usage)  # what was spent, whatever the outcome
    finishes: Sequence[str] = ()
    placement: Placement = Placement()
    adjustments: Sequence[Adjustment] = ()
    is_poll: bool = False  # an answered request for the status

    def note(self, work: Work) -> None:
        self.usage, self.placement = work.usage, work.placement
        if isinstance(work, Generation):
            self.request, self.first_token, self.finishes = work.request, work.first_token_at, work.finishes

    @property
    def outcome(self) -> Outcome:
        if self.status == 499:
            return "cancelled"
        if self.status < 400:
            return "ok"
        return "refused" if self.status < 500 or self.code == "overloaded" else "error"
