"""/models/sse. Later builds of llama.cpp's chat page learn only from this that a load has ended."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web

from proxy.api import headers
from proxy.api.endings import data_event
from proxy.api.models import status_of
from proxy.api.services import Services
from proxy.catalog.listing import offered_names

_TICK_SECONDS = 0.25


class _Status(NamedTuple):
    value: str
    failed_at: float


def routes(services: Services) -> list[web.RouteDef]:
    return [web.get("/models/sse", partial(_follow, services), allow_head=False)]


async def _follow(services: Services, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | headers.STREAMING)
    told: dict[str, _Status] | None = None
    ping_at = 0.0
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while not services.dispatcher.scheduler.state.closing:
            statuses = _statuses(services)
            events = b"".join(map(data_event, _changes(told, statuses)))
            told = statuses
            if events or time.monotonic() >= ping_at:
                await response.write(events or b": ping\n\n")
                ping_at = time.monotonic() + services.catalog.config.timeouts.keep_alive
            await asyncio.sleep(_TICK_SECONDS)
    return response


def _statuses(services: Services) -> dict[str, _Status]:
    state, statuses = services.dispatcher.scheduler.state, {}
    for name in offered_names(services.catalog):
        model = services.choose(name).model.name
        failed_at = max((f.at for f in state.history(model).failures.values()), default=0)
        statuses[name] = _Status(status_of(state, model)["value"], failed_at)
    return statuses


def _changes(told: dict[str, _Status] | None, now: dict[str, _Status]) -> Iterator[dict[str, Any]]:
    """At first every status, since a load may have ended before the page had subscribed."""
    if told is not None and told.keys() != now.keys():
        yield {"model": "*", "event": "models_reload"}
    for name, status in now.items():
        before = (told or {}).get(name)
        if status == before:
            continue
        data: dict[str, Any] = {"status": status.value}
        came_to_nothing = before and (
            before.value == "loading" or status.failed_at > before.failed_at
        )
        if status.value == "unloaded" and came_to_nothing:
            data["exit_code"] = 1  # or the page would wait for the load for ever
        yield {"model": name, "event": "status_change", "data": data}
