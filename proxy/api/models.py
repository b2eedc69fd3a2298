"""Listing, loading and unloading models, in the dialect of llama.cpp's router."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from aiohttp import web

from proxy.api.access import KEY, is_own_page
from proxy.api.bodies import BodyReader, model_named_in
from proxy.api.responses import UNBUFFERED, Access, Route, data_event, json_response
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.metadata import Metadata, MetadataCache, offered_names
from proxy.catalog.models import Catalog, Model
from proxy.errors import bad_request
from proxy.scheduler.view import ModelState, ModelView

_SUCCESS = {"success": True}
_FEED_INTERVAL = 0.25
# A load that waits for its cards is `loading`, since llama.cpp's page gives up on `unloaded`.
_ROUTER_STATUS = {
    ModelState.UNLOADED: "unloaded",
    ModelState.FAILED: "unloaded",
    ModelState.UNLOADING: "unloaded",
    ModelState.WAITING: "loading",
    ModelState.LOADING: "loading",
    ModelState.LOADED: "loaded",
}


class _Status(NamedTuple):
    """What /models/sse has told a client of one model."""

    value: str
    failed_at: float


class ModelRoutes:
    """The routes that Open WebUI and llama.cpp's chat page use to show and pick models."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        metadata: MetadataCache,
        bodies: BodyReader,
        get_from_backend: Callable[[web.Request], Awaitable[web.StreamResponse]],
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._metadata = metadata
        self._bodies = bodies
        self._get_from_backend = get_from_backend
        self._started = int(time.time())
        self._release = version("llama-dealer")

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/models", self._list, Access.USE),
            Route("GET", "/models", self._list, Access.USE),
            Route("GET", "/v1/models/{name:.+}", self._describe, Access.USE),
            Route("GET", "/models/sse", self._follow, Access.USE),
            Route("GET", "/props", self._props, Access.USE),
            Route("POST", "/models/load", self._load, Access.USE),
            Route("POST", "/models/unload", self._unload),
            Route("POST", "/models", _refuse_change),
            Route("DELETE", "/models", _refuse_change),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        entries = await self._entries(offered_names(self._catalog()))
        return json_response({"object": "list", "data": entries})

    async def _describe(self, request: web.Request) -> web.Response:
        return json_response((await self._entries([request.match_info["name"]]))[0])

    async def _entries(self, names: Sequence[str]) -> list[dict[str, Any]]:
        # The states come first, since the configuration may be reloaded while the files are read.
        models = [self._dispatcher.choose(name).model for name in names]
        views = [self._dispatcher.model_view(model.name) for model in models]
        metadata = await self._metadata.metadata(self._catalog(), names)
        return [
            self._entry(name, model, view, metadata[name])
            for name, model, view in zip(names, models, views, strict=True)
        ]

    def _entry(
        self, name: str, model: Model, view: ModelView, metadata: Metadata
    ) -> dict[str, Any]:
        settings, is_own_name = model.settings, name == model.name
        places = [b.cards for b in view.backends] or [d.cards for d in model.deployments[:1]]
        status = _router_status(view)
        failed = {"failed": True} if view.failure and status == "unloaded" else {}
        entry = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "llama-dealer",
            "aliases": list(settings.aliases) if is_own_name else [],
            "tags": [],
            "status": {"value": status, **failed},
            "cards": [card for cards in places for card in cards],
            "architecture": {"input_modalities": metadata.inputs, "output_modalities": ["text"]},
        }
        if context := metadata.context:
            entry |= {"context_length": context, "meta": {"n_ctx": context}}
        if is_own_name:
            entry |= settings.model_dump(include={"name", "description"}, exclude_none=True)
        return entry

    async def _load(self, request: web.Request) -> web.Response:
        model = self._dispatcher.choose(
            model_named_in(await self._bodies.read_object(request))
        ).model
        await self._dispatcher.prepare(model)
        is_pick = is_own_page(request) and (KEY not in request or request[KEY].role != "use")
        if (load := self._dispatcher.load(model.name, is_pick=is_pick)).done():
            load.result()  # raises what was refused at once
        return json_response(_SUCCESS)

    async def _unload(self, request: web.Request) -> web.Response:
        name = model_named_in(await self._bodies.read_object(request))
        self._dispatcher.unload([target.model for target in self._catalog().resolve(name)])
        return json_response(_SUCCESS)

    async def _props(self, request: web.Request) -> web.StreamResponse:
        if "model" in request.query:
            return await self._get_from_backend(request)
        return json_response(
            {
                "role": "router",
                "max_instances": len(self._catalog().models),
                "models_autoload": True,
                "model_alias": "llama-dealer",
                "model_path": "none",
                "default_generation_settings": {"params": None, "n_ctx": 0},
                "ui_settings": {},
                "webui_settings": {},
                "build_info": f"llama-dealer {self._release}",
                "cors_proxy_enabled": False,
            }
        )

    async def _follow(self, request: web.Request) -> web.StreamResponse:
        """Serve /models/sse, from which alone today's chat page learns that a load has ended."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | UNBUFFERED)
        told: dict[str, _Status] | None = None
        ping_at = 0.0
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while request.method == "GET" and not self._dispatcher.is_closing:
                statuses = {name: self._status(name) for name in offered_names(self._catalog())}
                events = b"".join(map(data_event, _changes(told, statuses)))
                told = statuses
                if events or time.monotonic() >= ping_at:
                    await response.write(events or b": ping\n\n")
                    ping_at = time.monotonic() + self._catalog().config.timeouts.keep_alive
                await asyncio.sleep(_FEED_INTERVAL)
        return response

    def _status(self, name: str) -> _Status:
        view = self._dispatcher.model_view(self._dispatcher.choose(name).model.name)
        return _Status(_router_status(view), view.failed_at or 0)


def _router_status(view: ModelView) -> str:
    is_coming_back = view.state is ModelState.UNLOADING and view.wait is not None
    return "loading" if is_coming_back else _ROUTER_STATUS[view.state]


def _changes(told: dict[str, _Status] | None, now: dict[str, _Status]) -> Iterator[dict[str, Any]]:
    """Yield the feed's events: at first every status, since a load may have ended already."""
    if told is not None and told.keys() != now.keys():
        yield {"model": "*", "event": "models_reload"}
    for name, status in now.items():
        before = (told or {}).get(name)
        if status == before:
            continue
        data: dict[str, Any] = {"status": status.value}
        has_failed = before and (before.value == "loading" or status.failed_at > before.failed_at)
        if status.value == "unloaded" and has_failed:
            data["exit_code"] = 1  # or the page would wait for the load for ever
        yield {"model": name, "event": "status_change", "data": data}


async def _refuse_change(request: web.Request) -> web.Response:
    """Answer the Download and Delete buttons of Open WebUI, which shows the message."""
    raise bad_request("models are added and removed in llama-dealer's configuration file")
