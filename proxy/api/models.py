"""Listing, loading and unloading models, in the dialect of llama.cpp's router."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from aiohttp import web

from proxy.api.responses import json_response
from proxy.api.services import Services
from proxy.api.upstream import look
from proxy.catalog.listing import Listing, offered_names
from proxy.catalog.metadata import Metadata
from proxy.catalog.models import Model
from proxy.errors import bad_request
from proxy.records import Reason
from proxy.scheduler.state import Phase, State

_STARTED = int(time.time())
_SUCCESS = {"success": True}


def routes(services: Services) -> list[web.RouteDef]:
    listing = Listing(services.dispatcher.facilities.reports)
    return [
        web.get("/v1/models", partial(_list, services, listing)),
        web.get("/models", partial(_list, services, listing)),
        web.post("/models", _refuse_change),
        web.delete("/models", _refuse_change),
        web.get("/v1/models/{name:.+}", partial(_one, services, listing)),
        web.post("/models/load", partial(_load, services)),
        web.post("/models/unload", partial(_unload, services)),
        web.get("/props", partial(_props, services, version("llama-dealer"))),
        web.get("/slots", partial(_of_backend, services)),
    ]


def status_of(state: State, model: str) -> dict[str, Any]:
    """A load that waits for its cards is `loading`: llama.cpp's page gives up on `unloaded`."""
    phases = {copy.phase for copy in state.copies(model) if copy.phase is not Phase.STOPPING}
    if Phase.READY in phases:
        return {"value": "loaded"}
    if phases or model in state.queues:
        return {"value": "loading"}
    return {"value": "unloaded"} | ({"failed": True} if state.history(model).failures else {})


async def _list(services: Services, listing: Listing, request: web.Request) -> web.Response:
    entries = await _entries(services, listing, offered_names(services.catalog))
    return json_response({"object": "list", "data": entries})


async def _one(services: Services, listing: Listing, request: web.Request) -> web.Response:
    return json_response((await _entries(services, listing, [request.match_info["name"]]))[0])


async def _entries(
    services: Services, listing: Listing, names: Sequence[str]
) -> list[dict[str, Any]]:
    # Chosen first, since the configuration may be reloaded while the headers are read.
    chosen = {name: services.choose(name).model for name in names}
    metadata = await asyncio.to_thread(listing.metadata, services.catalog, names)
    state = services.dispatcher.scheduler.state
    return [_entry(name, chosen[name], metadata[name], state) for name in names]


def _entry(name: str, model: Model, metadata: Metadata, state: State) -> dict[str, Any]:
    settings, is_own_name = model.settings, name == model.name
    places = [copy.placement for copy in state.copies(model.name)] or model.deployments[:1]
    entry = {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "llama-dealer",
        "aliases": list(settings.aliases) if is_own_name else [],
        "tags": [],
        "status": status_of(state, model.name),
        "cards": [card for place in places for card in place.cards],
        "architecture": {
            "input_modalities": metadata.inputs,
            "output_modalities": ["text"],
        },
    }
    if context := metadata.context:
        entry |= {"context_length": context, "meta": {"n_ctx": context}}
    if is_own_name:
        entry |= settings.model_dump(include={"name", "description"}, exclude_none=True)
    return entry


async def _load(services: Services, request: web.Request) -> web.Response:
    name = services.choose(await _named(services, request)).model.name
    lease = services.dispatcher.warm(name, Reason.MANUAL)
    if lease.done():
        lease.result()  # raises what was refused at once
    return json_response(_SUCCESS)


async def _unload(services: Services, request: web.Request) -> web.Response:
    for target in services.catalog.resolve(await _named(services, request)):
        services.dispatcher.unload(target.model.name)
    return json_response(_SUCCESS)


async def _refuse_change(request: web.Request) -> web.Response:
    """For the Download and Delete buttons of Open WebUI, which shows the message."""
    raise bad_request("models are added and removed in llama-dealer's configuration file")


async def _named(services: Services, request: web.Request) -> str:
    name = (await services.bodies.read_object(request)).get("model")
    if not isinstance(name, str):
        raise bad_request('the body needs a "model"')
    return name


async def _props(services: Services, release: str, request: web.Request) -> web.StreamResponse:
    if "model" in request.query:
        return await _of_backend(services, request)
    return json_response(
        {
            "role": "router",
            "max_instances": len(services.catalog.models),
            "models_autoload": True,
            "model_alias": "llama-dealer",
            "model_path": "none",
            "default_generation_settings": {"params": None, "n_ctx": 0},
            "ui_settings": {},
            "webui_settings": {},
            "build_info": f"llama-dealer {release}",
            "cors_proxy_enabled": False,
        }
    )


async def _of_backend(services: Services, request: web.Request) -> web.StreamResponse:
    if "model" not in request.query:
        raise bad_request("name a model, as in ?model=NAME")
    model = services.choose(request.query["model"]).model
    query = {"model": model.settings.served_name or model.name, "autoload": "false"}
    return await look(services, request, model, str(request.rel_url.with_query(query)))
