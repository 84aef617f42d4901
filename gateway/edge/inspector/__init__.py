"""The inspector: a page of static files that shows a model's tokens through the public API."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # attached images
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to turn any string into markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new ones
}


def inspector_routes() -> list[Route]:
    return [
        Route("/" if file.name == "index.html" else f"/inspector/{file.name}", partial(_serve, file))
        for file in _FOLDER.iterdir()
        if file.suffix in _MEDIA_TYPES
    ]


def _serve(file: Path, _: Request) -> Response:
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
