"""Loading and unloading under /api. Each answers with a line of JSON for each step of progress."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import orjson
from aiohttp import web

from proxy.api.services import Services
from proxy.api.status_snapshot import Snapshot
from proxy.api.status_waits import joined, leaving, replies_by_launch
from proxy.backends.dispatcher import Lease
from proxy.catalog.models import Model
from proxy.errors import ApiError, bad_request
from proxy.records import Reason

Steps = AsyncIterator[dict[str, Any]]

_REPORT_SECONDS = 0.25
_LOOK_SECONDS = 0.02
_HEADERS = {
    "Content-Type": "application/x-ndjson",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


def routes(services: Services) -> list[web.RouteDef]:
    return [
        web.post("/api/load", partial(_load, services)),
        web.post("/api/unload", partial(_unload, services)),
    ]


async def _load(services: Services, request: web.Request) -> web.StreamResponse:
    model = services.choose(_named(await services.bodies.read_object(request))).model
    lease = services.dispatcher.warm(model.name, Reason.MANUAL)
    if lease.done() and not lease.cancelled():
        lease.result()  # raises what was refused at once
    return await _report(request, _loading(services, model, lease))


async def _loading(services: Services, model: Model, lease: Lease) -> Steps:
    name, state, began = model.name, services.dispatcher.scheduler.state, time.monotonic()
    was_loaded = lease.done()
    while not lease.done():
        snapshot = Snapshot(services)
        entry, wait = snapshot.model(model), snapshot.wait(name)
        if copy := next((c for c in entry["copies"] if c["state"] == "loading"), None):
            progress = {"cards": copy["cards"], "seconds": copy["seconds"]}
            expected = state.history(name).load_seconds
            yield {"event": "loading", "model": name, **progress, "expected_seconds": expected}
        else:
            yield {"event": "waiting", **wait}
        await asyncio.wait([lease], timeout=_REPORT_SECONDS)  # which never cancels the load
    if lease.cancelled():
        raise ApiError(409, "unavailable_error", f"{name} was unloaded before it had loaded")
    yield {
        "event": "loaded",
        "model": name,
        "cards": lease.result().info.cards,
        "seconds": time.monotonic() - began,
        "already": was_loaded,
        "remote": bool(model.settings.url),
    }


async def _unload(services: Services, request: web.Request) -> web.StreamResponse:
    body, catalog = await services.bodies.read_object(request), services.catalog
    state = services.dispatcher.scheduler.state
    if body.get("all") is True and "model" not in body:
        models = list(catalog.models.values())
    else:
        models = [target.model for target in catalog.resolve(_named(body))]
    active = {*state.queues, *(instance.spec.name for instance in state.instances.values())}
    names = [model.name for model in models if model.name in active and not model.settings.url]
    for name in names:
        services.dispatcher.unload(name)
    # Without a copy, there was only a queue to leave, and clients' requests stay in that.
    names = [name for name in names if state.copies(name) or name not in state.queues]
    launches = [launch for launch, i in state.instances.items() if i.spec.name in names]
    return await _report(request, _unloading(services, names, launches))


async def _unloading(services: Services, names: list[str], launches: list[int]) -> Steps:
    """It follows these launches only: a request may bring a model back at any time."""
    state, began, reported = services.dispatcher.scheduler.state, time.monotonic(), 0.0
    while left := [state.instances[n] for n in launches if n in state.instances]:
        if time.monotonic() - reported >= _REPORT_SECONDS:
            replies, reported = replies_by_launch(state), time.monotonic()
            yield {"event": "unloading", "cause": joined(leaving(i, replies) for i in left)}
        await asyncio.sleep(_LOOK_SECONDS)
    yield {
        "event": "unloaded",
        "models": names,
        "wanted_again": [name for name in names if name in state.queues or state.copies(name)],
        "seconds": time.monotonic() - began,
    }


async def _report(request: web.Request, steps: Steps) -> web.StreamResponse:
    """A step is only made once the last one has been sent, so a slow reader costs no memory."""
    response = web.StreamResponse(headers=_HEADERS)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for step in steps:
                await response.write(orjson.dumps(step) + b"\n")
        except ApiError as error:
            await response.write(orjson.dumps({"event": "failed", "error": error.detail()}) + b"\n")
    return response


def _named(body: dict[str, Any]) -> str:
    if not isinstance(name := body.get("model"), str):
        raise bad_request('the body needs a "model"')
    return name
