"""The HTTP client for one backend, which carries clients' requests and the proxy's own calls."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry,
    retry_if_exception,
    retry_if_result,
    stop_after_delay,
    wait_exponential,
    wait_fixed,
)
from yarl import URL

from proxy.errors import BackendError, BackendStatusError

# What sending a request or reading its reply raises when the connection or the reply is broken.
CONNECTION_ERRORS = (aiohttp.ClientError, HttpProcessingError)
_LISTENING_TIMEOUT = 0.5
_WATCH_SECONDS = 1
_JSON = {"Content-Type": "application/json"}


class BackendClient:
    """Sends each request once, on a connection of its own.

    Connections are not reused: a server may close an idle one at any moment, and older
    llama-servers do after each stream. A request that met that would be lost or sent twice.
    """

    def __init__(
        self, address: Path | str, api_key: str | None = None, connect_timeout: float | None = None
    ) -> None:
        """`address` is a Unix socket or a server's root URL."""
        self._address = address
        self._root = (
            "http://localhost" if isinstance(address, Path) else str(URL(address)).rstrip("/")
        )
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._connect_timeout = connect_timeout

    async def send(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """Return the response once its headers are in. `path` is percent-encoded already.

        A server whose listen backlog is full is only busy, so connecting is tried until it works.
        """
        url = URL(self._root + path, encoded=True)

        async def attempt() -> aiohttp.ClientResponse:
            response = await self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            )
            if "Transfer-Encoding" in response.headers:
                _watch_for_broken_chunk(response)
            return response

        try:
            return await attempt()
        except aiohttp.ClientConnectorError as error:
            if not _is_backlog_full(error):
                raise
        pause = wait_exponential(multiplier=0.002, max=0.1)
        return await AsyncRetrying(retry=retry_if_exception(_is_backlog_full), wait=pause)(attempt)

    async def open_websocket(
        self, path: str, headers: Mapping[str, str], protocols: Sequence[str], max_message: int
    ) -> aiohttp.ClientWebSocketResponse:
        url = URL(self._root + path, encoded=True)
        return await self._session.ws_connect(
            url, headers=headers, protocols=protocols, max_msg_size=max_message
        )

    async def fetch(self, path: str, payload: object = None) -> bytes:
        """GET, or POST a payload (JSON bytes or a value). Callers set their own timeouts."""
        body = payload if isinstance(payload, bytes | None) else orjson.dumps(payload)
        method = "GET" if body is None else "POST"
        try:
            async with await self.send(method, path, body, _JSON) as response:
                if response.status != 200:
                    raise BackendStatusError(f"{method} {path}", response.status)
                return await response.read()
        except CONNECTION_ERRORS as error:
            raise BackendError(f"{method} {path} failed: {type(error).__name__}") from error

    async def call(self, path: str, payload: object = None) -> Any:
        """Like `fetch`, for an answer in JSON."""
        try:
            return orjson.loads(await self.fetch(path, payload))
        except orjson.JSONDecodeError:
            raise BackendError(f"{path} did not answer with JSON") from None

    async def events(self, path: str) -> AsyncIterator[dict[str, Any]]:
        """Yield the JSON events of one of the server's own feeds, until it ends or breaks."""
        try:
            async with await self.send("GET", path, None, {}) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        yield orjson.loads(line.removeprefix(b"data: "))
        except (*CONNECTION_ERRORS, ValueError) as error:
            raise BackendError(f"GET {path} failed: {type(error).__name__}") from error

    async def is_healthy(self, path: str) -> bool:
        try:
            async with await self.send("GET", path, None, {}) as response:
                return response.status == 200
        except CONNECTION_ERRORS:
            return False

    async def is_listening(self, path: str) -> bool:
        """Return whether the server is still there. One that is too busy to answer is."""
        try:
            async with asyncio.timeout(_LISTENING_TIMEOUT), await self.send("GET", path, None, {}):
                return True
        except TimeoutError:
            return True
        except CONNECTION_ERRORS as error:
            return is_own_shortage(error)

    async def wait_until_healthy(self, path: str) -> None:
        retrying = AsyncRetrying(retry=retry_if_result(lambda ok: not ok), wait=_poll_interval)
        await retrying(self.is_healthy, path)

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """The session is made at the first request, since most `url` models never get one."""
        connector: aiohttp.BaseConnector
        if isinstance(self._address, Path):
            connector = aiohttp.UnixConnector(str(self._address), force_close=True, limit=0)
        else:
            connector = aiohttp.TCPConnector(
                force_close=True, limit=0, socket_factory=_socket_with_keepalive
            )
        return aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self._connect_timeout),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(_never_resend,),
        )


def is_not_listening(error: BaseException) -> bool:
    """Return whether connecting failed because nothing listens at the address any more."""
    # A connection is reset if its server dies while it waits in the listen backlog.
    refused = (errno.ECONNREFUSED, errno.ENOENT, errno.ECONNRESET)
    return isinstance(error, aiohttp.ClientConnectorError) and error.errno in refused


def is_own_shortage(error: BaseException | None) -> bool:
    """Return whether a connection failed for the proxy's lack of descriptors, not the backend's."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


# Retries a call while the proxy has no file descriptor left, so that no backend or file is blamed.
retry_at_shortage = retry(
    retry=retry_if_exception(lambda error: is_own_shortage(error.__cause__ or error)),
    wait=wait_fixed(0.1),
    stop=stop_after_delay(30),
    reraise=True,
)


def _is_backlog_full(error: BaseException) -> bool:
    # A Unix socket says so at once. TCP drops the attempt, until the kernel gives up on it.
    busy = (errno.EAGAIN, errno.ETIMEDOUT)
    return isinstance(error, aiohttp.ClientConnectorError) and error.errno in busy


def _watch_for_broken_chunk(response: aiohttp.ClientResponse, was_cut: bool = False) -> None:
    """Close a response whose connection has gone before its body's end, so that its reader raises.

    At a chunk that it cannot parse, aiohttp 3.14 disconnects and leaves the reader waiting.
    """
    if response.content.is_eof() or response.connection is None:
        return
    if was_cut:
        response.close()
    else:
        loop, is_cut = asyncio.get_running_loop(), response.connection.closed
        loop.call_later(_WATCH_SECONDS, _watch_for_broken_chunk, response, is_cut)


async def _never_resend(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Turn a dropped connection into an error after which aiohttp sends no PUT or DELETE again."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    """Return a socket on which a machine that has gone is noticed within two minutes."""
    family, kind, protocol, *_ = address
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock


def _poll_interval(state: RetryCallState) -> float:
    """Return a pause that adds little to a fast load, and costs little during a slow one."""
    return min(0.025, max(0.004, (state.seconds_since_start or 0) / 100))
