"""Listing, loading and unloading models, in the dialect of llama.cpp's router."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from aiohttp import web

from proxy.api import compat
from proxy.api.bodies import BodyReader, model_named_in
from proxy.api.chat_page import PageSettings, Picks
from proxy.api.responses import UNBUFFERED, Access, Route, data_event, json_response
from proxy.api.routing import priority_of, reason_for_load
from proxy.backends.dispatcher import Dispatcher
from proxy.backends.server_states import ServerStates, Status
from proxy.catalog.metadata import Metadata, MetadataCache, offered_names
from proxy.catalog.models import Catalog, Model
from proxy.concurrency import with_timeout
from proxy.errors import BackendError, bad_request, not_found
from proxy.scheduler.view import ModelState

_SUCCESS = {"success": True}
_FEED_INTERVAL = 0.25
_PROPS_TIMEOUT = 5
# A load that waits for its cards is `loading`, since llama.cpp's page gives up on `unloaded`.
_ROUTER_STATUS = {
    ModelState.UNLOADED: Status.UNLOADED,
    ModelState.FAILED: Status.UNLOADED,
    ModelState.UNLOADING: Status.UNLOADED,
    ModelState.WAITING: Status.LOADING,
    ModelState.LOADING: Status.LOADING,
    ModelState.LOADED: Status.LOADED,
}


class _State(NamedTuple):
    """What the model list and /models/sse say of one model."""

    status: Status
    has_failed: bool
    failed_at: float = 0
    progress: float | None = None  # of its load


class ModelRoutes:
    """The routes that Open WebUI and llama.cpp's chat page use to show and pick models."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        metadata: MetadataCache,
        servers: ServerStates,
        picks: Picks,
        bodies: BodyReader,
        get_from_backend: Callable[[web.Request], Awaitable[web.StreamResponse]],
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._metadata = metadata
        self._servers = servers
        self._picks = picks
        self._bodies = bodies
        self._get_from_backend = get_from_backend
        self._page_settings = PageSettings()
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
        names = offered_names(self._catalog())
        entries = await self._entries(names, for_chat_page=compat.is_chat_page(request))
        ollama_entries = list(map(_in_ollamas_dialect, entries))
        return json_response({"object": "list", "data": entries, "models": ollama_entries})

    async def _describe(self, request: web.Request) -> web.Response:
        if not (entries := await self._entries([request.match_info["name"]])):
            raise not_found("the model has been removed")
        return json_response(entries[0])

    async def _entries(
        self, names: Sequence[str], for_chat_page: bool = False
    ) -> list[dict[str, Any]]:
        catalog = self._catalog()
        metadata, _ = await asyncio.gather(
            self._metadata.metadata(catalog, names),
            self._servers.refresh(t.model for name in names for t in catalog.resolve(name)),
        )
        names = list(filter(self._catalog().find, names))  # a reload may have removed some by now
        if for_chat_page:  # which would preselect a loaded embedding model
            names = [name for name in names if metadata[name].chats]
        listed = set(names)
        entries = [self._entry(name, metadata[name], listed) for name in names]
        return list(map(compat.entry_for_chat_page, entries)) if for_chat_page else entries

    def _entry(self, name: str, metadata: Metadata, listed: set[str]) -> dict[str, Any]:
        model = self._dispatcher.choose(name).model
        settings, state, is_own_name = model.settings, self._state(model), name == model.name
        entry = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "llama-dealer",
            # The chat page would take the plain model for an alias that has an entry of its own.
            "aliases": [a for a in settings.aliases if a not in listed] if is_own_name else [],
            "tags": [],
            "status": {"value": state.status} | ({"failed": True} if state.has_failed else {}),
            "cards": self._cards(model),
            "architecture": {
                "input_modalities": metadata.inputs,
                "output_modalities": metadata.outputs,
            },
        }
        if context := metadata.context:
            entry |= {"context_length": context, "meta": {"n_ctx": context}}
        if is_own_name:
            entry |= settings.model_dump(include={"name", "description"}, exclude_none=True)
        return entry

    def _cards(self, model: Model) -> Sequence[str]:
        """Return the cards that the model runs on, or else those that a load would take."""
        if backends := self._dispatcher.model_view(model.name).backends:
            return [card for backend in backends for card in backend.cards]
        if model.deployments[0].is_auto:
            return self._dispatcher.forecast(model.name).cards
        return model.deployments[0].cards

    def _state(self, model: Model) -> _State:
        view = self._dispatcher.model_view(model.name)
        is_scheduler_done = model.is_remote or view.state is ModelState.LOADED
        if (said := self._servers.of(model)) and is_scheduler_done:
            return _State(said.status, has_failed=said.error is not None)
        is_coming_back = view.state is ModelState.UNLOADING and view.wait is not None
        status = Status.LOADING if is_coming_back else _ROUTER_STATUS[view.state]
        loading = (b.id for b in view.backends if b.state is view.state is ModelState.LOADING)
        progress = next((self._dispatcher.backend(id_).load_progress for id_ in loading), None)
        has_failed = status is Status.UNLOADED and view.failure is not None
        return _State(status, has_failed, view.failed_at or 0, progress)

    async def _load(self, request: web.Request) -> web.Response:
        target = self._dispatcher.choose(model_named_in(await self._bodies.read_object(request)))
        model, priority = target.model, priority_of(request, target)
        await self._dispatcher.prepare(model)
        reason = reason_for_load(request, bool(self._dispatcher.model_view(model.name).failure))
        if model.is_remote:
            await self._servers.load_remote(model)
        elif compat.is_chat_page(request):
            if location := await self._picks.load(request, target, reason):
                return web.Response(status=307, headers={"Location": location})
        elif (load := self._dispatcher.load(model.name, reason, priority=priority)).done():
            load.result()  # raises what was refused at once
        return json_response(_SUCCESS)

    async def _unload(self, request: web.Request) -> web.Response:
        name = model_named_in(await self._bodies.read_object(request))
        self._dispatcher.unload([target.model for target in self._catalog().resolve(name)])
        return json_response(_SUCCESS)

    async def _props(self, request: web.Request) -> web.StreamResponse:
        if "model" in request.query:
            model = self._dispatcher.choose(request.query["model"]).model
            is_for_picker = model.settings.is_llama and compat.is_chat_page(request)
            if is_for_picker and (own := await self._backend_props(model)):
                return json_response(own | {"ui": True})  # or it hides a model with --no-webui
            return await self._get_from_backend(request)
        catalog = self._catalog()
        ui_settings = await self._page_settings.read(catalog)
        props = {
            "model_alias": "llama-dealer",
            "model_path": "none",
            "default_generation_settings": {"params": None, "n_ctx": 0},
            "build_info": f"llama-dealer {self._release}",
        }
        # The chat page would take the default model's sampling settings for those of every model.
        if (name := catalog.config.default_model) and not compat.is_chat_page(request):
            props |= await self._props_of(catalog, name)
        router = {
            "role": "router",
            "max_instances": len(catalog.models),
            "models_autoload": True,
            "ui_settings": ui_settings,
            "webui_settings": ui_settings,  # their name in older builds
            "cors_proxy_enabled": False,
        }
        return json_response(props | router)

    async def _backend_props(self, model: Model) -> dict[str, Any] | None:
        """Return the /props of the model's server, if that runs and has them."""
        for backend in self._dispatcher.ready_backends(model.name)[:1]:
            with contextlib.suppress(BackendError, TimeoutError):
                props = await with_timeout(backend.client.call("/props"), _PROPS_TIMEOUT)
                if isinstance(props, dict):
                    return props
        return None

    async def _props_of(self, catalog: Catalog, name: str) -> dict[str, Any]:
        """Return a model's /props: its backend's, or else what is known without a load."""
        model = self._dispatcher.choose(name).model
        # A url is not asked, since one that leads back to a proxy could ask in a circle.
        if not model.is_remote and (props := await self._backend_props(model)):
            return props
        metadata = (await self._metadata.metadata(catalog, [name]))[name]
        has = metadata.inputs.__contains__
        return {
            "model_alias": name,
            "default_generation_settings": {"params": {}, "n_ctx": metadata.context or 0},
            "modalities": {"vision": has("image"), "audio": has("audio"), "video": has("video")},
        }

    async def _follow(self, request: web.Request) -> web.StreamResponse:
        """Serve /models/sse, from which alone the chat page learns that a load has ended."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | UNBUFFERED)
        shown_name = compat.name_for_chat_page if compat.is_chat_page(request) else str
        told: dict[str, _State] | None = None
        ping_at = 0.0
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while request.method == "GET" and not self._dispatcher.is_closing:
                states = {
                    shown_name(name): self._state(self._dispatcher.choose(name).model)
                    for name in offered_names(self._catalog())
                }
                events = b"".join(map(data_event, _changes(told, states)))
                told = states
                if events or time.monotonic() >= ping_at:
                    await response.write(events or b": ping\n\n")
                    ping_at = time.monotonic() + self._catalog().config.timeouts.keep_alive
                await asyncio.sleep(_FEED_INTERVAL)
        return response


def _in_ollamas_dialect(entry: dict[str, Any]) -> dict[str, Any]:
    """Return an entry of the second list that llama-server gives, where clients look for vision."""
    takes_media = len(entry["architecture"]["input_modalities"]) > 1
    capabilities = ["completion", "multimodal"] if takes_media else ["completion"]
    name = entry["id"]
    return {"name": name, "model": name, "type": "model", "capabilities": capabilities}


def _changes(told: dict[str, _State] | None, now: dict[str, _State]) -> Iterator[dict[str, Any]]:
    """Yield the feed's events: at first every status, since a load may have ended already."""
    if told is not None and told.keys() != now.keys():
        yield {"model": "*", "event": "models_reload"}
    for name, state in now.items():
        before = (told or {}).get(name)
        if state == before:
            continue
        data: dict[str, Any] = {"status": state.status}
        if state.progress is not None:
            stage = "text_model"
            data["progress"] = {"stages": [stage], "current": stage, "value": state.progress}
        tried = before and (before.status is Status.LOADING or state.failed_at > before.failed_at)
        if state.status is Status.UNLOADED and tried:
            data["exit_code"] = 1  # or the page would wait for the load for ever
        yield {"model": name, "event": "status_change", "data": data}


async def _refuse_change(request: web.Request) -> web.Response:
    """Answer the Download and Delete buttons of Open WebUI, which shows the message."""
    raise bad_request("models are added and removed in llama-dealer's configuration file")
