"""Requests to one backend, and the proxy's own calls on it."""

import base64
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from tenacity import AsyncRetrying, RetryCallState, retry_if_result
from yarl import URL

from proxy.errors import BackendError, BackendStatusError
from proxy.llama.connection import Response, exchange


class BackendClient:
    def __init__(self, address: Path | str, api_key: str | None = None) -> None:
        """`address` is a Unix socket or a server's root URL."""
        url = URL("http://localhost" if isinstance(address, Path) else address)
        self._address = str(address) if isinstance(address, Path) else url
        self.heard_at = 0.0  # its latest sign of life: a 200, or a token
        self._prefix = url.raw_path.rstrip("/")
        self._own_headers = f"Host: {url.host_port_subcomponent}\r\nConnection: close\r\n"
        if api_key:
            self._own_headers += f"Authorization: Bearer {api_key.strip()}\r\n"
        elif url.user:
            login = base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
            self._own_headers += f"Authorization: Basic {login}\r\n"

    async def send(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Response:
        """Returns once the headers are in. `path` is percent-encoded already."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if body is not None:
            lines += f"Content-Length: {len(body)}\r\n"
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._own_headers}{lines}\r\n"
        response = await exchange(self._address, head.encode(errors="surrogateescape"), body or b"")
        if response.status == 200:
            self.heard_at = time.monotonic()
        return response

    async def call(self, path: str, payload: object = None) -> Any:
        """GETs, or POSTs a payload (JSON bytes or a value). Callers set their own time limits."""
        body = payload if isinstance(payload, bytes | None) else orjson.dumps(payload)
        method = "GET" if body is None else "POST"
        try:
            async with await self.send(method, path, body, _JSON) as response:
                if response.status != 200:
                    raise BackendStatusError(f"{method} {path}", response.status)
                return orjson.loads(await response.read())
        except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
            raise BackendError(f"{method} {path} failed: {type(error).__name__}") from error

    async def is_healthy(self, path: str) -> bool:
        try:
            async with await self.send("GET", path, None, {}) as response:
                return response.status == 200
        except aiohttp.ClientError:
            return False

    async def wait_until_healthy(self, path: str) -> None:
        retrying = AsyncRetrying(retry=retry_if_result(lambda ok: not ok), wait=_poll_interval)
        await retrying(self.is_healthy, path)


_JSON = {"Content-Type": "application/json"}


def _poll_interval(state: RetryCallState) -> float:
    """Short enough to add little to a fast load, long enough to cost little during a slow one."""
    return min(0.025, max(0.004, (state.seconds_since_start or 0) / 100))
