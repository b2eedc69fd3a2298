"""Loading and unloading under /api. Each answers with a line of JSON for each step of progress."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from proxy.api.bodies import BodyReader, model_named_in
from proxy.api.relay import Relay
from proxy.api.responses import Route, json_lines
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Catalog, Model
from proxy.errors import ApiError, cancelled
from proxy.scheduler.view import ModelState

Steps = AsyncIterator[dict[str, Any]]

_REPORT_INTERVAL = 0.25
_POLL_INTERVAL = 0.02


class ActionRoutes:
    """What the operator does to models. Hanging up calls nothing off."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        relay: Relay,
        bodies: BodyReader,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._relay = relay
        self._bodies = bodies

    def routes(self) -> list[Route]:
        return [Route("POST", "/api/load", self._load), Route("POST", "/api/unload", self._unload)]

    async def _load(self, request: web.Request) -> web.StreamResponse:
        name = model_named_in(await self._bodies.read_object(request))
        return await json_lines(request, self._loading(self._dispatcher.choose(name).model))

    async def _loading(self, model: Model) -> Steps:
        name, began = model.name, time.monotonic()
        await self._dispatcher.prepare(model)
        load = self._dispatcher.load(name)
        was_loaded = load.done()
        while not load.done():
            view = self._dispatcher.model_view(name)
            if loading := next((b for b in view.backends if b.state is ModelState.LOADING), None):
                yield {
                    "event": "loading",
                    "model": name,
                    "cards": loading.cards,
                    "seconds": loading.seconds,
                    "progress": self._dispatcher.backend(loading.id).load_progress,
                    "expected_seconds": view.load_seconds,
                }
            elif view.wait:
                yield {"event": "waiting", **asdict(view.wait)}
            await asyncio.wait([load], timeout=_REPORT_INTERVAL)  # which never cancels the load
        if load.cancelled():
            raise ApiError(409, "unavailable_error", f"{name} was unloaded before it had loaded")
        yield {
            "event": "loaded",
            "model": name,
            "cards": load.result().info.cards,
            "seconds": time.monotonic() - began,
            "already": was_loaded,
            "remote": model.is_remote,
        }

    async def _unload(self, request: web.Request) -> web.StreamResponse:
        body, catalog = await self._bodies.read_object(request), self._catalog()
        if body.get("all") is True and "model" not in body:
            models = list(catalog.models.values())
        else:
            models = [target.model for target in catalog.resolve(model_named_in(body))]
        names = self._dispatcher.unload(models)
        ended = self._end_requests(models) if body.get("force") is True else 0
        return await json_lines(request, self._unloading(names, ended))

    def _end_requests(self, models: list[Model]) -> int:
        """End the models' requests. Those that wait go too, or they would load the models again."""
        names = {model.name for model in models if not model.is_remote}
        doomed = [e for e in self._relay.exchanges.values() if e.call.model.name in names]
        for exchange in doomed:
            exchange.interrupt(cancelled("the operator ended this reply, and unloaded its model"))
        return len(doomed)

    async def _unloading(self, names: list[str], ended_requests: int) -> Steps:
        """Follow the models' present backends only, since a request may bring a model back."""
        began, reported, view = time.monotonic(), 0.0, self._dispatcher.view()
        ids = [id_ for id_ in view.backends if self._dispatcher.backend(id_).info.model in names]
        while left := [view.backends[id_] for id_ in ids if id_ in view.backends]:
            if time.monotonic() - reported >= _REPORT_INTERVAL:
                reported = time.monotonic()
                causes = dict.fromkeys(filter(None, (backend.leaving_cause for backend in left)))
                yield {"event": "unloading", "cause": "; ".join(causes)}
            await asyncio.sleep(_POLL_INTERVAL)
            view = self._dispatcher.view()
        models = [view.models[name] for name in names if name in view.models]
        yield {
            "event": "unloaded",
            "models": names,
            "ended_requests": ended_requests,
            "wanted_again": [model.name for model in models if model.wait or model.backends],
            "seconds": time.monotonic() - began,
        }
