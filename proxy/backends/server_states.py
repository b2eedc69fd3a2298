"""The states that only a server itself knows: whether a url is up, and whether a backend sleeps."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import partial

import orjson

from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Model
from proxy.concurrency import BackgroundTasks
from proxy.errors import BackendError, BackendStatusError, backend_failed
from proxy.llama import flags
from proxy.llama.client import CONNECTION_ERRORS, BackendClient

_ANSWER_TIMEOUT = 5
_REFRESH_TIMEOUT = 1  # a listing waits this long for an answer, and then makes do with the last
_REMOTE_KEPT_SECONDS = 10
_CHANGING_KEPT_SECONDS = 2  # for a server that loads or may fall asleep
_MOST_AT_ONCE = 64


class Status(StrEnum):
    """A model's state in the words of llama.cpp's router."""

    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    SLEEPING = auto()


@dataclass(frozen=True)
class ServerState:
    """What a server last said of a model."""

    status: Status
    error: str | None = None  # why the server is taken to be down


@dataclass
class _Answer:
    """What one server said. A router has a status for each name that it serves."""

    state: ServerState
    by_name: dict[str, Status] = field(default_factory=dict)
    kept_seconds: float = _CHANGING_KEPT_SECONDS


@dataclass
class _Server:
    """One server's last answer, and the task that fetches the next."""

    answer: _Answer
    answered_at: float = float("-inf")
    asking: asyncio.Task[None] | None = None
    asked_at: float = 0


class ServerStates:
    """Asks a server only when somebody wants its state, and keeps the answer for a few seconds.

    Models with the same url share one question. No question loads a model or wakes it.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._servers: dict[Hashable, _Server] = {}
        self._at_once = asyncio.Semaphore(_MOST_AT_ONCE)
        self._tasks = BackgroundTasks()

    def of(self, model: Model) -> ServerState | None:
        """Return the last known state without waiting, and ask again if it is old.

        None means that the scheduler's view of the model says all there is to know.
        """
        if (server := self._server_of(model)) is None:
            return None
        status = server.answer.by_name.get(model.served_name)
        return ServerState(status) if status else server.answer.state

    async def refresh(self, models: Iterable[Model]) -> None:
        """Wait for new answers where the last are old, but only for a question's first second."""
        for server in list(filter(None, map(self._server_of, models))):
            seconds = server.asked_at + _REFRESH_TIMEOUT - time.monotonic()
            if server.asking and seconds > 0:
                await asyncio.wait([server.asking], timeout=seconds)

    async def load_remote(self, model: Model) -> None:
        """Have a url model's server load it, if that is a router. Raises ApiError if it is down."""
        server, name = self._remote_server(model), model.served_name
        await asyncio.shield(self._ask(server, partial(_ask_remote, model)))
        if error := server.answer.state.error:
            raise backend_failed(f"{model.name} {error}")
        if server.answer.by_name.get(name) is not Status.UNLOADED:
            return
        status = Status.LOADING
        try:
            async with _client_of(model) as client, asyncio.timeout(_ANSWER_TIMEOUT):
                await client.fetch("/models/load", {"model": name})
        except (BackendError, TimeoutError) as error:
            if not (isinstance(error, BackendStatusError) and error.status in (404, 405)):
                raise backend_failed(f"{model.name}: {str(error) or 'timed out'}") from None
            status = Status.LOADED  # it has no such route, so the first request will load the model
        server.answer.by_name[name], server.answer.kept_seconds = status, _CHANGING_KEPT_SECONDS

    def _server_of(self, model: Model) -> _Server | None:
        """Return the record of the server that knows the model's state, asking it if it is time."""
        if model.is_remote:
            server, question = self._remote_server(model), partial(_ask_remote, model)
        elif (backends := self._dispatcher.ready_backends(model.name)) and _may_sleep(model):
            awake = _Server(_Answer(ServerState(Status.LOADED)))
            server = self._servers.setdefault(model.name, awake)
            question = partial(_ask_whether_asleep, backends)
        else:
            self._servers.pop(model.name, None)
            return None
        if time.monotonic() - server.answered_at > server.answer.kept_seconds:
            self._ask(server, question)
        return server

    def _remote_server(self, model: Model) -> _Server:
        unknown = _Server(_Answer(ServerState(Status.UNLOADED)))
        return self._servers.setdefault((model.settings.url, model.settings.api_key), unknown)

    def _ask(
        self, server: _Server, question: Callable[[], Awaitable[_Answer]]
    ) -> asyncio.Task[None]:
        async def ask() -> None:
            try:
                async with self._at_once:
                    server.answer = await question()
            finally:
                server.answered_at, server.asking = time.monotonic(), None

        if server.asking is None:
            server.asking, server.asked_at = self._tasks.start(ask()), time.monotonic()
        return server.asking


async def _ask_remote(model: Model) -> _Answer:
    """Read a server's model list. One that has none, or withholds it, is at least up."""

    def down(error: str) -> _Answer:
        return _Answer(ServerState(Status.UNLOADED, error), kept_seconds=_REMOTE_KEPT_SECONDS)

    try:
        async with (
            _client_of(model) as client,
            asyncio.timeout(_ANSWER_TIMEOUT),
            await client.send("GET", "/v1/models", None, {}) as response,
        ):
            body = await response.read()
    except TimeoutError:
        return down(f"cannot be reached (its server did not answer within {_ANSWER_TIMEOUT} s)")
    except CONNECTION_ERRORS as error:
        return down(f"cannot be reached ({type(error).__name__})")
    if response.status == 503 and b"Loading model" in body:  # llama-server's words
        return _Answer(ServerState(Status.LOADING))
    if response.status in (502, 503, 504):
        return down(f"is not available (its server answered {response.status})")
    by_name = _statuses_in(body)
    seconds = _CHANGING_KEPT_SECONDS if Status.LOADING in by_name.values() else _REMOTE_KEPT_SECONDS
    return _Answer(ServerState(Status.LOADED), by_name, seconds)


def _statuses_in(model_list: bytes) -> dict[str, Status]:
    found = {}
    with contextlib.suppress(orjson.JSONDecodeError, LookupError, TypeError):
        for entry in orjson.loads(model_list)["data"]:
            match entry:
                case {"id": str(name), "status": {"value": str(value)}}:
                    found[name] = Status(value) if value in tuple(Status) else Status.UNLOADED
    return found


def _may_sleep(model: Model) -> bool:
    return any(d.is_llama and d.command_line().has(flags.SLEEP_IDLE) for d in model.deployments)


async def _ask_whether_asleep(backends: list[Backend]) -> _Answer:
    """Read /props, which leaves a sleeping llama-server asleep. One replica awake is enough."""
    status = Status.LOADED
    with contextlib.suppress(BackendError, TimeoutError):
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            answers = [await backend.client.call("/props") for backend in backends]
        if all(isinstance(props, dict) and props.get("is_sleeping") for props in answers):
            status = Status.SLEEPING
    return _Answer(ServerState(status))


@contextlib.asynccontextmanager
async def _client_of(model: Model) -> AsyncIterator[BackendClient]:
    assert model.settings.url
    client = BackendClient(model.settings.url, model.settings.api_key)
    try:
        yield client
    finally:
        await client.close()
