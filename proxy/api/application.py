"""Puts the routes together, behind one check of access and one shape of error."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.api.access import add_cors_headers, check_access, preflight_response
from proxy.api.actions import ActionRoutes
from proxy.api.bodies import BodyReader
from proxy.api.chat_page import ChatPageRoutes, Picks
from proxy.api.holds import HoldRoutes
from proxy.api.inference import InferenceRoutes
from proxy.api.models import ModelRoutes
from proxy.api.relay import Relay
from proxy.api.requests import RequestRoutes
from proxy.api.responses import Access, Route, error_response, json_response
from proxy.api.resumable import ResumableStreams
from proxy.api.routing import loggable
from proxy.api.status import StatusRoutes
from proxy.api.status_page import status_page_routes
from proxy.api.sweep_holds import SweepHoldRoutes
from proxy.backends.cards import CardGate
from proxy.backends.dispatcher import Dispatcher
from proxy.backends.prefill import HandOvers
from proxy.backends.server_states import ServerStates
from proxy.catalog.metadata import LoadReports, MetadataCache
from proxy.catalog.models import Catalog
from proxy.errors import ApiError
from proxy.gpu.sampler import Sampler
from proxy.kv.manager import KvManager
from proxy.observe.history import History
from proxy.observe.logs import LogBuffer
from proxy.process.child import Supervisor
from proxy.records import Observers

_METRICS_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class HttpApi:
    """The aiohttp application with every route, and the relay behind them."""

    def __init__(
        self,
        *,
        catalog: Callable[[], Catalog],
        config_problem: Callable[[], str | None],
        holds_file: Path,
        dispatcher: Dispatcher,
        hand_overs: HandOvers,
        gate: CardGate,
        supervisor: Supervisor,
        kv: KvManager,
        sampler: Sampler,
        reports: LoadReports,
        history: History,
        logs: LogBuffer,
        observers: Observers,
        next_request_id: Callable[[], int],
        scrape: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._catalog = catalog
        bodies = BodyReader(catalog)
        picks, servers = Picks(catalog, dispatcher), ServerStates(dispatcher)
        streams = ResumableStreams(bodies, on_early_stop=picks.withdraw)
        self.relay = relay = Relay(
            catalog, dispatcher, hand_overs, kv, streams, observers, next_request_id
        )
        inference = InferenceRoutes(catalog, dispatcher, relay, bodies)
        holds = HoldRoutes(catalog, dispatcher, relay, bodies, holds_file)
        metadata = MetadataCache(reports)
        routes = [
            *inference.routes(),
            *streams.routes(),
            *ModelRoutes(
                catalog, dispatcher, metadata, servers, picks, bodies, inference.get_by_query
            ).routes(),
            *StatusRoutes(
                catalog,
                config_problem,
                dispatcher,
                servers,
                relay,
                holds,
                kv,
                sampler,
                history,
                logs,
            ).routes(),
            *ActionRoutes(catalog, dispatcher, relay, bodies).routes(),
            *RequestRoutes(dispatcher, relay, history).routes(),
            *holds.routes(),
            *SweepHoldRoutes(catalog, dispatcher, gate, bodies).routes(),
            *_monitoring_routes(scrape),
            *status_page_routes(),
            *ChatPageRoutes(catalog, supervisor).routes(),
        ]
        self.application = web.Application(middlewares=[self._guard])
        self.application.on_response_prepare.append(self._add_cors_headers)
        self.application.on_startup.append(holds.restore)
        self._access: dict[web.AbstractRoute, Access] = {}
        for route in routes:
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                added = self.application.router.add_route(method, route.path, route.handler)
                self._access[added] = route.access

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        access = self._access.get(request.match_info.route, Access.USE)
        try:
            check_access(request, access, self._catalog().config)
            if request.method == "OPTIONS":
                return preflight_response(request)
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPClientError as error:
            refusal = _unknown_route(request, error)
        # Pages and monitors poll with GET, and would fill the history with one mistake.
        is_unknown = request.match_info.http_exception is not None
        if is_unknown or (request.method == "POST" and not request.path.startswith("/api/")):
            self.relay.note_refusal(request, refusal)
        return error_response(refusal)

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        add_cors_headers(request, response, self._catalog().config)


def _monitoring_routes(scrape: Callable[[], Awaitable[bytes]]) -> list[Route]:
    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": _METRICS_FORMAT})

    return [
        Route("GET", "/health", health, Access.OPEN),
        Route("GET", "/v1/health", health, Access.OPEN),
        Route("GET", "/metrics", metrics),
    ]


def _unknown_route(request: web.Request, error: web.HTTPClientError) -> ApiError:
    kind = "not_found_error" if error.status == 404 else "invalid_request_error"
    message = f"{request.method} {loggable(request.path)}: {error.reason}"
    allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    return ApiError(error.status, kind, message, allow)
