"""/upstream/NAME/*: a backend's own routes."""

import contextlib
from functools import partial
from urllib.parse import quote

import aiohttp
from aiohttp import web

from proxy.api import headers
from proxy.api.bodies import parse_object
from proxy.api.calls import Call
from proxy.api.exchange import GENERATING_ROUTES, backend_error
from proxy.api.services import Services
from proxy.catalog.models import Model
from proxy.errors import ApiError, bad_request


def routes(services: Services) -> list[web.RouteDef]:
    return [web.route("*", "/upstream/{rest:.+}", partial(_upstream, services))]


async def look(
    services: Services, request: web.Request, model: Model, path: str
) -> web.StreamResponse:
    """Passes on a GET, which neither loads the model nor keeps it loaded."""
    backend = services.dispatcher.ready_backend(model.name)
    if backend is None:
        raise bad_request(f"{model.name} is not loaded, and a GET loads nothing; POST /models/load")
    fields = headers.for_backend(request, is_remote=bool(model.settings.url))
    response = web.StreamResponse()
    try:
        async with await backend.client.send(request.method, path, None, fields) as upstream:
            response.set_status(upstream.status)
            response.headers.update(headers.for_client(upstream.headers))
            response.content_length = upstream.content_length
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError) as error:
        if not response.prepared:
            raise backend_error(f"{model.name} did not answer ({type(error).__name__})") from None
        if request.transport:
            request.transport.close()
    return response


async def _upstream(services: Services, request: web.Request) -> web.StreamResponse:
    name, segments = _split(services, request.match_info["rest"])
    model = services.choose(name).model
    if not segments:
        return web.Response(status=308, headers={"Location": request.rel_url.raw_path + "/"})
    if {".", ".."} & set(segments):
        raise bad_request("the path must not hold . or ..")
    route = "/" + "/".join(segments)
    query = request.rel_url.raw_query_string
    path = quote(route, safe="/:@,=+") + (query and f"?{query}")
    if request.method in ("GET", "HEAD"):
        return await look(services, request, model, path)
    if "slots" in map(str.lower, segments):
        raise ApiError(403, "permission_error", "slot files belong to the proxy")
    body = await services.bodies.read(request)
    try:
        call = Call(model, route if route in GENERATING_ROUTES else "/upstream/", path, body)
        if route in GENERATING_ROUTES:
            with contextlib.suppress(ApiError):
                call.streams = parse_object(body).get("stream") is True
        return await services.traffic.carry(request, call)
    finally:
        services.bodies.forget(len(body))


def _split(services: Services, rest: str) -> tuple[str, list[str]]:
    """A name may hold slashes, so the longest known one wins."""
    known = (n for n in services.catalog.names if rest == n or rest.startswith(f"{n}/"))
    name = max(known, key=len, default=rest.partition("/")[0])
    return name, rest[len(name) :].split("/")[1:]
