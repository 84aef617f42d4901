"""Which of the API's routes a line is for."""

from collections.abc import Set

import msgspec
from msgspec import Struct

from tokenway.gateway import operations
from tokenway.gateway.edge.api.paths import PathNormalizer
from tokenway.gateway.edge.api.routes import API, PostRoute
from tokenway.gateway.errors import InvalidRequestError, bad_field

ROUTES = {route.path: route for route in API if isinstance(route, PostRoute)}
_normalize = PathNormalizer(ROUTES)
_NEVER_INFERRED = (operations.count_tokens, operations.tokenize, operations.detokenize)  # they take a chat's fields
_CHANGE_NO_ANSWER = frozenset({"model", "metadata", "service_tier", "store", "stream", "stream_options", "user"})


class _Shape(Struct, frozen=True):
    """The fields of a route's body."""

    path: str
    known: frozenset[str]
    required: frozenset[str]

    def fits(self, given: Set[str]) -> bool:
        # The Responses API requires nothing, since a stored response can stand in for its input.
        return self.required <= given if self.required else "input" in given & self.known


def _shape(route: PostRoute) -> _Shape:
    fields = msgspec.structs.fields(route.body)
    required = frozenset(field.encode_name for field in fields if field.required)
    return _Shape(route.path, frozenset(field.encode_name for field in fields), required)


_SHAPES = [_shape(route) for route in ROUTES.values() if route.operation not in _NEVER_INFERRED]


def named_route(url: str, param: str = "url") -> str:
    if (path := _normalize(url)) not in ROUTES:
        raise bad_field(param, f"there is no route {url!r:.200}. Choose from: {', '.join(ROUTES)}")
    return path


def inferred_route(given: Set[str]) -> str:
    """The route for a body with these fields. Of routes that fit equally well, it is the first in the API's table.

    A guess must cost nothing, so it is refused if the route would ignore a field that another one reads.
    """
    fitting = [shape for shape in _SHAPES if shape.fits(given)]
    if not fitting:
        message = "it has no `url`, and no field that shows its route, such as `messages`, `prompt` or `input`"
        raise InvalidRequestError(message)

    def fit(shape: _Shape) -> tuple[bool, int, bool]:
        only_its_own = shape.required.difference(*(other.known for other in fitting if other.known != shape.known))
        return bool(only_its_own), len(given & shape.known), bool(shape.required)

    best = max(fitting, key=fit)
    for field in sorted(given - best.known - _CHANGE_NO_ANSWER):
        if readers := [shape.path for shape in _SHAPES if field in shape.known]:
            cause = f"{readers[0]} reads this, but the line's other fields are those of {best.path}, which does not"
            raise bad_field(field, f"{cause}. Write the line for one route")
    return best.path
