"""Gets cards for one launch: from the running proxy, or by itself where none runs."""

import asyncio
import contextlib
import fcntl
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from proxy.errors import ApiError, DealerError
from proxy.paths import state_folder
from proxy.process import guardian
from proxy.tools.proxy_client import NotRunning, ProxyClient
from proxy.tools.sweep.racing import unless

_T = TypeVar("_T")
Announce = Callable[[int], Coroutine[Any, Any, None]]  # takes the pid of a process just started
Work = Callable[[Announce], Coroutine[Any, Any, _T]]


class Lender:
    def __init__(
        self, remote: ProxyClient, note: Callable[[str], None], status: Callable[[str], None]
    ) -> None:
        self._remote = remote
        self._note = note
        self._status = status
        self._has_proxy: bool | None = None

    async def run(self, cards: Sequence[str], work: Work[_T]) -> _T:
        """`work` must have ended its process when it returns, or when it is cancelled."""
        if not (self._has_proxy or await self._look()):
            result = await self._alone(cards, work)
            if not await self._look():
                return result
            # It may have preloaded a model on these cards, so what was measured is void.
        claim = _Claim(self._remote, cards)
        try:
            await claim.wait_until_granted(self._status)
            return await unless(claim.lost(), work(claim.announce))
        finally:
            await claim.release()

    async def _look(self) -> bool:
        """Once a proxy is found, its silence is an error: its backends may outlive its port."""
        try:
            await asyncio.to_thread(self._remote.call, "/props")
        except NotRunning:
            if self._has_proxy is None:
                self._note(f"No proxy runs at {self._remote.url}; the sweep works alone.")
            self._has_proxy = False
        else:
            self._note(f"Taking cards through the proxy at {self._remote.url}.")
            self._has_proxy = True
        return self._has_proxy

    async def _alone(self, cards: Sequence[str], work: Work[_T]) -> _T:
        """Only another sweep can be kept off the cards."""
        folder = state_folder() / "sweep-locks"
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            for card in sorted(cards):
                lock = stack.enter_context((folder / quote(card, safe="")).open("w"))
                while not try_lock(lock.fileno()):
                    self._status(f"waiting for {card}, which another sweep holds")
                    await asyncio.sleep(0.05)
            return await work(_tell_nobody)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _tell_nobody(pid: int) -> None:
    pass


class _Claim:
    def __init__(self, remote: ProxyClient, cards: Sequence[str]) -> None:
        self._remote = remote
        self._cards = list(cards)
        self._id: str | None = None
        self._lines: asyncio.Queue[dict[str, Any] | DealerError] = asyncio.Queue()
        self._hang_up = threading.Event()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=(loop,), daemon=True).start()

    async def wait_until_granted(self, status: Callable[[str], None]) -> None:
        named = ", ".join(self._cards)
        while not isinstance(line := await self._lines.get(), DealerError):
            if line.get("state") == "granted":
                self._id = line["id"]
                return
            holders = ", ".join(line.get("holders", ()))
            status(f"waiting for {named}" + (holders and f", held by {holders}"))
        if isinstance(line, NotRunning):
            raise DealerError(f"the proxy at {self._remote.url} has stopped")
        advice = "; unload it (`llama-dealer unload`), or sweep other groups"
        cause = str(line).partition("cannot load: ")[2] or str(line)
        raise DealerError(f"cannot get {named}: {cause}{advice * cause.startswith('pinned')}")

    async def lost(self) -> DealerError:
        while not isinstance(line := await self._lines.get(), DealerError):
            pass
        return DealerError(f"gave up {', '.join(self._cards) or 'its claim'}: {line}")

    async def announce(self, pid: int) -> None:
        """If the sweep is killed, the proxy keeps the cards until this process has gone."""
        with contextlib.suppress(IndexError):  # it has gone already
            await self._post("process", {"pid": pid, "started": guardian.start_tick(pid)})

    async def release(self) -> None:
        if self._id:
            with contextlib.suppress(DealerError):  # hanging up comes to the same, only later
                await self._post("release", {})
        self._hang_up.set()

    async def _post(self, action: str, body: object) -> None:
        await asyncio.to_thread(self._remote.call, f"/api/claims/{self._id}/{action}", body)

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """The proxy sends a line twice a second, so this never blocks for long."""

        def hand_over(item: dict[str, Any] | DealerError) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._lines.put_nowait, item)

        try:
            for line in self._remote.stream("/api/claims", {"cards": self._cards}):
                if self._hang_up.is_set():
                    return
                if error := line.get("error"):
                    raise ApiError(error["code"], error["type"], error["message"])
                hand_over(line)
            raise DealerError(f"{self._remote.url} closed the connection")
        except DealerError as error:
            hand_over(error)
