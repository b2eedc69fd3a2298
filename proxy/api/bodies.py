"""Reads request bodies, within the limits on each one and on all together."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from proxy.catalog.models import Catalog
from proxy.errors import ApiError, bad_request

# Parsing a value takes about 100 bytes and 0.2 microseconds, in which no stream is served.
MOST_JSON_VALUES = 2_000_000


class BodyReader:
    """Reads bodies, and counts the bytes of those whose requests are still unanswered."""

    def __init__(self, catalog: Callable[[], Catalog]) -> None:
        self._catalog = catalog
        self._held = 0

    async def read(self, request: web.Request) -> bytes:
        """Return the body. It counts against `limits.queued_bytes` until `release`."""
        timeout, content = self._catalog().config.timeouts.client, request.content
        self._admit(request.content_length or 0, request.content_length or 0)
        chunks, size = [], 0
        try:
            while not content.at_eof():
                chunk = content.read_nowait()
                if not chunk:
                    async with asyncio.timeout(timeout):
                        chunk = await content.readany()
                self._admit(size + len(chunk), len(chunk))
                chunks.append(chunk)
                size += len(chunk)
                self._held += len(chunk)
        except BaseException as error:
            self.release(size)
            if isinstance(error, TimeoutError):
                raise ApiError(408, "invalid_request_error", "the upload stopped") from None
            if isinstance(error, web.RequestPayloadError | HttpProcessingError):
                raise bad_request("the body's encoding is broken") from None
            raise
        return b"".join(chunks)

    def release(self, size: int) -> None:
        self._held -= size

    async def read_object(self, request: web.Request) -> dict[str, Any]:
        """Return the JSON object of a request that the proxy answers itself."""
        body = await self.read(request)
        self.release(len(body))
        return parse_object(body)

    def _admit(self, size: int, added: int) -> None:
        limits = self._catalog().config.limits
        if size > limits.body:
            message = f"the body is larger than {limits.body.human_readable()} (limits.body)"
            raise ApiError(413, "invalid_request_error", message)
        if self._held + added > max(limits.queued_bytes, limits.body):
            message = "unanswered requests hold too much memory (limits.queued_bytes)"
            raise ApiError(429, "rate_limit_error", message, {"Retry-After": "10"})


def parse_object(body: bytes) -> dict[str, Any]:
    if len(body) > MOST_JSON_VALUES and _has_too_many_values(body):
        message = f"the body has more than {MOST_JSON_VALUES:,} JSON values"
        raise ApiError(413, "invalid_request_error", message)
    try:
        value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise bad_request(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise bad_request("the body must be a JSON object")
    return value


def model_named_in(fields: dict[str, Any]) -> str:
    if not isinstance(name := fields.get("model"), str):
        raise bad_request('the body needs a "model"')
    return name


def _has_too_many_values(body: bytes) -> bool:
    """Count the commas and opening brackets outside strings, without parsing anything."""

    def count(text: bytes) -> int:
        return sum(map(text.count, (b",", b"[", b"{")))

    if count(body) <= MOST_JSON_VALUES:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MOST_JSON_VALUES:  # a key and a string for each value
        return True
    return count(b"".join(unescaped.split(b'"')[::2])) > MOST_JSON_VALUES
