"""What route modules share: how a route is declared, and the proxy's own kinds of answer."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from enum import IntEnum
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from proxy.errors import ApiError

UNBUFFERED = {"X-Accel-Buffering": "no", "Cache-Control": "no-cache"}
_WORTH_COMPRESSING = 16 << 10


class Access(IntEnum):
    """Who may use a route, once `api_keys` is set."""

    OPEN = 0  # anyone, without a key
    USE = 1  # any key
    ADMIN = 2  # any key but one with `role: use`


class Route(NamedTuple):
    """One route. `method` may be `*`, and a GET route answers HEAD too."""

    method: str
    path: str
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    access: Access = Access.ADMIN


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    body = orjson.dumps(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def uncached_json(value: object) -> web.Response:
    """Return an answer for a reader that polls, compressed if it is large."""
    response = json_response(value, headers={"Cache-Control": "no-store"})
    if (response.content_length or 0) > _WORTH_COMPRESSING:
        response.enable_compression()
    return response


def error_response(error: ApiError) -> web.Response:
    return json_response({"error": error.detail()}, error.status, error.headers)


async def json_lines(
    request: web.Request, lines: AsyncIterator[dict[str, Any]]
) -> web.StreamResponse:
    """Answer with a line of JSON for each item, made only once the last one has been sent.

    An ApiError before the first item becomes the status, and a later one the last line.
    """
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"} | UNBUFFERED)
    with contextlib.suppress(ConnectionError):
        try:
            async for line in lines:
                await response.prepare(request)
                await response.write(orjson.dumps(line) + b"\n")
        except ApiError as error:
            if not response.prepared:
                raise
            await response.write(orjson.dumps({"event": "failed", "error": error.detail()}) + b"\n")
    return response


def data_event(value: object) -> bytes:
    """Return a value as one server-sent event."""
    return b"data: " + orjson.dumps(value) + b"\n\n"
