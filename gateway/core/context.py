"""What one request is served with."""

from collections.abc import Mapping

from msgspec import Struct, field

from tokenway.gateway.access import Caller
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.schema import Priority


class Context(Struct, frozen=True):
    """A request's model and caller, and the list that its adjustments go into."""

    model: ServedModel
    caller: Caller = field(default_factory=Caller)
    adjustments: Adjustments = field(default_factory=Adjustments)
    cache_salt: str = ""  # part of every cache key, so that timing cannot show one API key what another has sent
    engine_headers: Mapping[str, str] = {}  # passed on to engines, for their logs
    replies_in_json: bool = False  # not objects for the Python API, so a large reply may be encoded part by part
    priority: Priority = "normal"
