"""The ASGI application: one router, with no layer between it and a stream."""

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.access import OriginCheck, presented_key, require_admin
from tokenway.gateway.edge.exchange import Exchange
from tokenway.gateway.edge.gateway import Gateway
from tokenway.gateway.edge.inspector import inspector_routes
from tokenway.gateway.edge.openapi import serve_openapi
from tokenway.gateway.edge.paths import PathNormalizer
from tokenway.gateway.edge.responder import Responder
from tokenway.gateway.edge.routes import API, GetRoute, PostRoute
from tokenway.gateway.edge.telemetry.exposition import metrics_page


class _Endpoint:
    def __init__(self, gateway: Gateway, route: GetRoute | PostRoute) -> None:
        self._gateway, self._route = gateway, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _responder(self._gateway, self._route, scope, receive, send).respond()


def _responder(gateway: Gateway, route: GetRoute | PostRoute, scope: Scope, receive: Receive, send: Send) -> Responder:
    return Responder(gateway, route, Exchange(scope, receive, send, gateway.config.clients), scope)


def create_app(gateway: Gateway, origins: OriginCheck) -> ASGIApp:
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
        routes.append(_metrics_for_admins(gateway))
    router = Router(routes, redirect_slashes=False)  # behind a proxy, a redirect would point at the pod
    normalize = PathNormalizer(route.path for route in routes)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Probes show nothing, and a proxy sends them under any name.
        is_exposed = gateway.keyring.is_open and scope["path"] not in ("/health", "/ready")
        if is_exposed and (refusal := origins.refusal(dict(scope["headers"]))):
            await _error_response(refusal)(scope, receive, send)
            return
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


def create_metrics_app(gateway: Gateway, origins: OriginCheck) -> ASGIApp:
    """For a port of its own, which asks for no key."""
    page = metrics_page(gateway.metrics, workers=gateway.workers)

    async def scrape(request: Request) -> Response:
        refusal = origins.refusal(dict(request.scope["headers"]))
        return _error_response(refusal) if refusal else await page(request)

    return Router([Route("/metrics", scrape)])


def _metrics_for_admins(gateway: Gateway) -> Route:
    """For the API's port, where every key would see the names and the use of all the others."""
    page = metrics_page(gateway.metrics, workers=gateway.workers)

    async def scrape(request: Request) -> Response:
        presented = presented_key(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))
        try:
            require_admin(gateway.keyring.identify(presented), "without --metrics-port, /metrics")
        except HttpError as error:
            return _error_response(error)
        return await page(request)

    return Route("/metrics", scrape)


def _error_response(error: HttpError) -> Response:
    return Response(encode(openai_error(error)), error.status, error.headers, "application/json")
