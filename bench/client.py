"""A blocking HTTP client on a bare socket, so that its own cost is small and the same for all."""

import select
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import orjson

HOST = "127.0.0.1"
CHAT = "/v1/chat/completions"
REPLY_TIMEOUT = 180


class BenchError(Exception):
    """A contender did not start, or gave a wrong answer."""


@dataclass(frozen=True)
class Reply:
    """A whole response."""

    status: int
    body: bytes
    seconds: float  # from the first byte sent to the last one read

    def json(self) -> Any:
        return orjson.loads(self.body)

    @property
    def reused_percent(self) -> float:
        reply = self.json()
        return float(100 * reply["timings"]["cache_n"] / reply["usage"]["prompt_tokens"])

    @property
    def seconds_beside_tokens(self) -> float:
        """The time that the backend did not spend on this request's prefill and output."""
        timings = self.json()["timings"]
        return float(self.seconds - (timings["prompt_ms"] + timings["predicted_ms"]) / 1000)


class Client:
    """One connection, which is kept for as long as the server keeps it, as the SDKs do."""

    def __init__(self, port: int, headers: Mapping[str, str] | None = None) -> None:
        self._port = port
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self._socket: socket.socket | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._reader.close()
            self._socket.close()
            self._socket = None

    def chat(self, model: str, body: bytes) -> Reply:
        """Send a chat request and return its checked reply."""
        self.send(CHAT, body)
        return self.receive_chat(model)

    def call(self, path: str, payload: object = None) -> Reply:
        """POST the payload as JSON, or GET if there is none. Any status but 200 raises."""
        self.send(path, b"" if payload is None else orjson.dumps(payload))
        reply = self.receive()
        if reply.status != 200:
            raise BenchError(f"{path} answered {reply.status} {reply.body[-300:]!r}")
        return reply

    def send(self, path: str, body: bytes) -> None:
        """Send a request, and leave its reply to be read later."""
        message = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {HOST}:{self._port}\r\n"
            f"Accept: */*\r\nUser-Agent: bench\r\nContent-Type: application/json\r\n"
            f"{self._headers}Content-Length: {len(body)}\r\n\r\n"
        ).encode() + body
        with self._closing_on_error():
            if self._socket is None:
                self._socket = socket.create_connection((HOST, self._port), REPLY_TIMEOUT)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._reader = self._socket.makefile("rb")
            self._sent_at = time.perf_counter()
            self._socket.sendall(message)

    def has_answer(self) -> bool:
        """Return whether the server has begun to answer, or has hung up."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        return bool(poll.poll(0))

    def receive_chat(self, model: str) -> Reply:
        """Read a reply. Raise BenchError unless it is whole and comes from that model."""
        reply = self.receive()
        whole = reply.body.rstrip().endswith(b"[DONE]") or reply.body.lstrip().startswith(b"{")
        signed = f'"model":"{model}"'.encode() in reply.body and b'"timings"' in reply.body
        if not (reply.status == 200 and whole and signed):
            raise BenchError(f"a bad reply from {model}: {reply.status} {reply.body[-300:]!r}")
        return reply

    def receive(self) -> Reply:
        body = b"".join(self.pieces())
        return Reply(self._status, body, time.perf_counter() - self._sent_at)

    def pieces(self) -> Iterator[bytes]:
        """Yield the body of the reply as it arrives."""
        with self._closing_on_error():
            self._status = int(self._line().split()[1])
            headers = dict(line.lower().split(b":", 1) for line in iter(self._line, b""))
            if length := headers.get(b"content-length"):
                yield self._bytes(int(length))
            else:
                while size := int(self._line(), 16):
                    yield self._bytes(size + 2)[:-2]
                self._line()
        if b"close" in headers.get(b"connection", b""):
            self.close()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise BenchError(f"no reply: {error}") from error

    def _line(self) -> bytes:
        line = self._reader.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection closed")
        return line.rstrip()

    def _bytes(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise ConnectionError("the connection closed")
        return data
