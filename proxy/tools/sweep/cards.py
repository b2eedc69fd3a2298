"""Holds the cards for one run: through the proxy if one is running, and always by their locks."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

from proxy.backends.cards import CardGate
from proxy.concurrency import first_of, in_thread
from proxy.errors import ApiError, DealerError
from proxy.process import procfs
from proxy.process.locks import CardLocks, CardsInUseError
from proxy.tools.proxy_client import NotRunning, ProxyClient
from proxy.tools.sweep.report import Progress

T = TypeVar("T")
OnStart = Callable[[int], Coroutine[Any, Any, None]]  # takes the id of a process just started
_LOCK_POLL_SECONDS = 0.1


class CardHolder:
    """Takes cards for each run and gives them back after it, so that requests get their turn."""

    def __init__(
        self, proxy: ProxyClient, locks: CardLocks, gate: CardGate, progress: Progress
    ) -> None:
        self._proxy = proxy
        self._locks = locks
        self._gate = gate
        self._progress = progress
        self._has_proxy: bool | None = None

    async def run(
        self, cards: Sequence[str], work: Callable[[OnStart], Coroutine[Any, Any, T]]
    ) -> T:
        """Run `work` on the cards. Its process must have gone when it returns or is cancelled."""
        while not await self._finds_proxy():
            if await self._try_to_lock(cards):
                try:
                    result = await work(_tell_nobody)
                finally:
                    self._locks.release(cards)
                # A proxy that has started meanwhile may have used the cards: in a container, it
                # does not see the locks. Then the run is done again.
                if not await self._finds_proxy():
                    return result
        hold = _ProxyHold(self._proxy, cards)

        async def locked_work() -> T:
            while not await self._try_to_lock(cards):
                pass
            try:
                return await work(hold.name_process)
            finally:
                self._locks.release(cards)

        try:
            await hold.wait_until_granted(self._progress)
            self._gate.note_vacated(cards)  # the proxy may have just evicted a model from them
            return await first_of(locked_work(), hold.raise_when_lost())
        finally:
            await hold.release()

    async def _finds_proxy(self) -> bool:
        """Once found, a proxy is relied on: if it goes silent, its backends may still be there."""
        if self._has_proxy:
            return True
        try:
            await in_thread(self._proxy.call, "/props")
        except NotRunning:
            if self._has_proxy is None:
                self._progress.note(f"No proxy runs at {self._proxy.url}; the sweep works alone.")
            self._has_proxy = False
        else:
            self._progress.note(f"Taking cards through the proxy at {self._proxy.url}.")
            self._has_proxy = True
        return self._has_proxy

    async def _try_to_lock(self, cards: Sequence[str]) -> bool:
        """Lock the cards, or say who has them and pause."""
        try:
            self._locks.acquire(cards)
        except CardsInUseError as error:
            self._progress.waiting(f"waiting, since {error}")
            await asyncio.sleep(_LOCK_POLL_SECONDS)
            return False
        return True


async def _tell_nobody(pid: int) -> None:
    pass


class _ProxyHold:
    """Cards that the proxy keeps free for as long as a request to /api/claims stays open."""

    def __init__(self, proxy: ProxyClient, cards: Sequence[str]) -> None:
        self._proxy = proxy
        self._cards = list(cards)
        self._named = ", ".join(cards) or "its hold"
        self._id: str | None = None
        self._lines: asyncio.Queue[dict[str, Any] | DealerError] = asyncio.Queue()
        self._hang_up = threading.Event()
        in_thread(self._listen, asyncio.get_running_loop())

    async def wait_until_granted(self, progress: Progress) -> None:
        while not isinstance(line := await self._lines.get(), DealerError):
            if line.get("state") == "granted":
                self._id = line["id"]
                return
            holders = ", ".join(line.get("holders", ()))
            progress.waiting(f"waiting for {self._named}" + (holders and f", held by {holders}"))
        if isinstance(line, NotRunning):
            raise DealerError(f"the proxy at {self._proxy.url} has stopped")
        raise DealerError(f"cannot get {self._named}: {line}")

    async def raise_when_lost(self) -> NoReturn:
        while not isinstance(line := await self._lines.get(), DealerError):
            pass
        raise DealerError(f"gave up {self._named}: {line}")

    async def name_process(self, pid: int) -> None:
        """If the sweep is killed, the proxy then keeps the cards until this process has gone."""
        if stat := await in_thread(procfs.stat, pid):
            await self._post("process", {"pid": pid, "started": stat.started})

    async def release(self) -> None:
        if self._id:
            with contextlib.suppress(DealerError):  # hanging up releases them too, only later
                await self._post("release", {})
        self._hang_up.set()

    async def _post(self, action: str, body: object) -> None:
        await in_thread(self._proxy.call, f"/api/claims/{self._id}/{action}", body)

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """Pass the proxy's lines to the loop. They come twice a second, so a hang-up is prompt."""

        def pass_on(item: dict[str, Any] | DealerError) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._lines.put_nowait, item)

        try:
            for line in self._proxy.stream("/api/claims", {"cards": self._cards}):
                if self._hang_up.is_set():
                    return
                if error := line.get("error"):
                    raise ApiError(error["code"], error["type"], error["message"])
                pass_on(line)
            raise DealerError(f"{self._proxy.url} closed the connection")
        except DealerError as error:
            pass_on(error)
