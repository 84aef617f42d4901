"""/openapi.json, made from the table of routes and its structs."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from msgspec import Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from tokenway.gateway.dialects.shared.errors import ErrorReply
from tokenway.gateway.dialects.shared.unsupported import harmless_values, refused_of
from tokenway.gateway.edge.api.routes import API, DirectRoute, PostRoute
from tokenway.gateway.http_errors import HttpError

Json = dict[str, Any]

_ERRORS = {
    "400": "The request is malformed, or cannot be honoured. The message names the field and the cause.",
    "401": "The key is missing or wrong.",
    "403": "The key may not do this.",
    "404": "There is no such model or response, or the key may not use it.",
    "409": "The name is taken, or belongs to the config file.",
    "413": "The body is too large.",
    "422": "The answer breaks a part of the request's schema that no engine of the model can enforce.",
    "429": "The key has reached a limit. `Retry-After` gives the seconds to wait.",
    "503": "No engine can take the request. `Retry-After` gives the seconds to wait.",
    "default": "Another error.",
}
_EVENTS = "With `stream: true`, server-sent events whose data is JSON. An error after the first event is an event too."
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def serve_openapi(_: Request) -> Response:
    return Response(_encoded_document(), media_type="application/json")


@cache
def _encoded_document() -> bytes:
    return msgspec.json.encode(document(API))


def document(routes: Sequence[DirectRoute | PostRoute]) -> Json:
    schemas = _Schemas()
    paths: Json = {}
    for route in routes:
        paths.setdefault(route.name, {})[route.method.lower()] = _operation(route, schemas)
    not_ready = _reply("No model has an engine that is up, or the server is shutting down.", schemas.of(ErrorReply))
    paths["/health"] = _probe("health", "The process is alive.", {})
    paths["/ready"] = _probe("ready", "The server can take requests.", {"503": not_ready})
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenway", "version": version("tokenway")},
        "servers": [{"url": "."}],  # relative to this document, so it is right behind a path prefix
        "security": [*({name: []} for name in _KEYS), {}],  # a server without keys asks for none
        "paths": paths,
        "components": {"schemas": schemas.components, "securitySchemes": _KEYS},
    }


def _operation(route: DirectRoute | PostRoute, schemas: "_Schemas") -> Json:
    success = _reply("The reply.", schemas.of(route.reply))
    if isinstance(route, PostRoute) and "stream" in route.body.__struct_fields__:
        success["content"]["text/event-stream"] = {"schema": {"description": _EVENTS}}
    example_error = route.error(HttpError("", 400))
    error = schemas.of(type(example_error))
    words = re.findall(r"\w+", route.name.removeprefix("/v1"))
    is_main = isinstance(route, PostRoute) or route.method == "GET"  # of those that share its path
    operation: Json = {
        "operationId": "_".join(words if is_main else [route.method.lower(), *words]),
        "responses": {"200": success} | {status: _reply(cause, error) for status, cause in _ERRORS.items()},
    }
    places = dict.fromkeys(re.findall(r"{(\w+)}", route.name), "path")
    if isinstance(route, DirectRoute):
        places |= dict.fromkeys(route.query, "query")
    if places:
        operation["parameters"] = [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ]
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json(schemas.of(route.body))}
    return operation


def _probe(name: str, meaning: str, failures: Json) -> Json:
    status = {"type": "object", "properties": {"status": {"type": "string"}}, "required": ["status"]}
    return {"get": {"operationId": name, "security": [], "responses": {"200": _reply(meaning, status), **failures}}}


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": _json(schema)}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


class _Schemas:
    """Makes JSON Schemas of types, and collects that of each struct in `components`.

    msgspec describes only what it could decode, and replies have unions of structs that it could not. So structs and
    unions are walked here, and the rest is left to it.
    """

    def __init__(self) -> None:
        self.components: Json = {}
        self._names: dict[type, str] = {}

    def of(self, annotation: Any) -> Json:
        if isinstance(annotation, type) and issubclass(annotation, Struct):
            name = self._names.get(annotation) or self._add(annotation)
            return {"$ref": f"#/components/schemas/{name}"}
        bare, *limits = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
        origin = get_origin(bare)
        members = get_args(bare)
        if origin in (Union, UnionType):
            options = [self.of(member) for member in members if member is not UnsetType]
            return options[0] if len(options) == 1 else {"anyOf": options}
        if origin in (list, Sequence) or (origin is tuple and ... in members):
            return _plain(list, limits) | {"items": self.of(members[0])}
        if origin in (dict, Mapping):
            keys = {"propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"}} if members[0] is int else {}
            return _plain(dict, limits) | keys | {"additionalProperties": self.of(members[1])}
        return _plain(bare, limits)

    def _add(self, struct: type[Struct]) -> str:
        """Adds a struct to the components, and returns its name there."""
        name = struct.__name__
        if name in self.components:  # two dialects use it
            name = f"{struct.__module__.rpartition('.')[2]}.{name}"
        self._names[struct] = name
        schema = self.components[name] = {"type": "object"}  # before its fields, which may refer to it

        fields = msgspec.structs.fields(struct)
        config = struct.__struct_config__
        tag = {config.tag_field: {"const": config.tag}} if config.tag_field else {}
        properties = tag | {field.encode_name: self.of(field.type) for field in fields}
        for field_name, (harmless, remedy) in refused_of(struct).items():
            allowed = [None] if harmless is None else [*harmless_values(harmless), None]
            properties[field_name] = {"enum": allowed, "description": f"Not supported: {remedy}."}
        required = [field.encode_name for field in fields if field.required]
        schema |= {"properties": properties, "required": [*tag, *required]}
        if config.forbid_unknown_fields:
            schema["additionalProperties"] = False
        return name


def _plain(annotation: Any, limits: Sequence[object]) -> Json:
    return msgspec.json.schema(Annotated[annotation, *limits] if limits else annotation)
