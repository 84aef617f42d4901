"""The Starlette application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.gateway.dialects.shared.errors import openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.endpoint import Endpoint
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.inspector import inspector_routes
from tokenway.gateway.edge.openapi import serve_openapi
from tokenway.gateway.edge.routes import API
from tokenway.gateway.edge.telemetry.exposition import metrics_route
from tokenway.gateway.errors import ApiError


def create_app(gateway: Gateway) -> ASGIApp:
    async def health(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(_: Request) -> Response:
        if gateway.ready:
            return JSONResponse({"status": "ready"})
        cause = "the server is shutting down" if gateway.draining else "no model has an engine that is up"
        return _error_response(ApiError(cause, status=503, code="not_ready", retry_after=1))

    settings = gateway.config.server
    routes: list[BaseRoute] = [Route(route.path, Endpoint(gateway, route), methods=[route.method]) for route in API]
    routes += [Route("/health", health), Route("/ready", ready), Route("/openapi.json", serve_openapi)]
    if settings.inspector:
        routes += inspector_routes()
    if settings.metrics_port is None:
        routes.append(metrics_route(gateway.metrics, workers=settings.workers))
    routed = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    routed.router.redirect_slashes = False  # behind a proxy, a redirect would point at the pod
    streaming = {(route.method, route.path): Endpoint(gateway, route) for route in API if route.streams}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Every token would pass through each of Starlette's layers twice, so routes that stream go around them."""
        await streaming.get((scope["method"], scope["path"]), routed)(scope, receive, send)

    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app, settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["*"]
    )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']!r:.200}"
    return _error_response(ApiError(message, status=error.status_code, code="unknown_route", headers=error.headers))


def _error_response(error: ApiError) -> Response:
    return Response(encode(openai_error(error)), error.status, error.headers, "application/json")
