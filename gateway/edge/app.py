"""The ASGI application: one router, with no layer between it and a stream."""

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.exchange import Exchange
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.inspector import inspector_routes
from tokenway.gateway.edge.openapi import serve_openapi
from tokenway.gateway.edge.paths import PathNormalizer
from tokenway.gateway.edge.responder import Responder
from tokenway.gateway.edge.routes import API, GetRoute, PostRoute
from tokenway.gateway.edge.telemetry.exposition import metrics_route


class _Endpoint:
    def __init__(self, gateway: Gateway, route: GetRoute | PostRoute) -> None:
        self._gateway, self._route = gateway, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _responder(self._gateway, self._route, scope, receive, send).respond()


def _responder(gateway: Gateway, route: GetRoute | PostRoute, scope: Scope, receive: Receive, send: Send) -> Responder:
    return Responder(gateway, route, Exchange(scope, receive, send, gateway.config.clients), scope)


def create_app(gateway: Gateway) -> ASGIApp:
    async def health(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(_: Request) -> Response:
        if gateway.ready:
            return JSONResponse({"status": "ready"})
        cause = "the server is shutting down" if gateway.draining else "no model has an engine that is up"
        return _error_response(HttpError(cause, 503, code="not_ready", retry_after=1))

    settings = gateway.config.server
    routes = [Route(route.path, _Endpoint(gateway, route), methods=[route.method]) for route in API]
    posts = {route.path: route for route in API if isinstance(route, PostRoute)}
    routes += [Route("/health", health), Route("/ready", ready), Route("/openapi.json", serve_openapi)]
    if settings.inspector:
        routes += inspector_routes()
    if settings.metrics_port is None:
        routes.append(metrics_route(gateway.metrics, workers=settings.workers))
    router = Router(routes, redirect_slashes=False)  # behind a proxy, a redirect would point at the pod
    normalize = PathNormalizer(route.path for route in routes)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (route := posts.get(scope["path"])):  # most requests need no router
            await _responder(gateway, route, scope, receive, send).respond()
            return
        try:
            # Told of an app, the router raises in place of a plain reply.
            await router({**scope, "app": app, "path": normalize(scope["path"])}, receive, send)
        except HTTPException as error:
            message = f"there is no route {scope['method']} {scope['path']!r:.200}"
            refusal = HttpError(message, error.status_code, code="unknown_route", headers=error.headers)
            await _error_response(refusal)(scope, receive, send)

    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app, settings.cors_origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"], expose_headers=["*"]
    )


def _error_response(error: HttpError) -> Response:
    return Response(encode(openai_error(error)), error.status, error.headers, "application/json")
