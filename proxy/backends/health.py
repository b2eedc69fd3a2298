"""Decides whether a backend hangs.

A backend with work is alive while it makes progress: data events, bytes of a reply, or a change in
its /slots. Pings are no progress, and /health says nothing then: it stays up when a card hangs, and
goes unanswered when a healthy server's threads are all busy. Only an idle backend is judged by it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from proxy.concurrency import first_of
from proxy.config.schema import Timeouts
from proxy.errors import BackendError, BackendStatusError
from proxy.llama.client import BackendClient, is_own_shortage
from proxy.llama.usage import Counters

# Polled more than once a second, llama-server (build 9222) misses a client's disconnect.
_POLL_SECONDS = 2


@dataclass(eq=False, slots=True)
class Work:
    """One request at a backend. Whoever relays it keeps these fields up to date."""

    on_hang: Callable[[str], None]  # ends only this request; the backend keeps running
    takes_slot: bool = False
    has_progressed: bool = False  # since the monitor last looked
    is_generating: bool = False  # its stream has had its first token
    waits_for_client: bool = False  # its client reads too slowly, so the backend has to wait
    silence: float = 0
    slot: dict[str, Any] | None = None  # its entry in llama-server's /slots, if that is known
    seen_prefilling_at: float = 0  # when that entry last showed no generated token


class HealthMonitor:
    """Watches one backend's progress while it has work, and its health path while it has none."""

    def __init__(
        self,
        client: BackendClient,
        timeouts: Callable[[], Timeouts],
        health_path: str | None,
        is_llama: bool,
        slots_path: str = "/slots",
    ) -> None:
        """Without a `health_path`, an idle backend is left alone."""
        self._client = client
        self._timeouts = timeouts
        self._health_path = health_path
        self._is_llama = is_llama
        self._slots_path = slots_path
        self._work: dict[Work, None] = {}  # oldest first
        self._has_had_work = asyncio.Event()
        self._has_progressed = False
        self._slots_moved = False
        self._has_answered = False

    @contextlib.contextmanager
    def watching(self, work: Work) -> Iterator[Work]:
        self._work[work] = None
        self._has_had_work.set()
        try:
            yield work
        finally:
            del self._work[work]
            self._has_progressed |= self._shows_life(work)

    def note_progress(self) -> None:
        """Count a sign of life that belongs to no request, such as a WebSocket's message."""
        self._has_progressed = True

    def note_sent(self, work: Work) -> None:
        """Move a request behind those sent before it, since that order matches them to slots."""
        self._work[work] = self._work.pop(work)

    async def wait_for_hang(self) -> str:
        """Return what is wrong, in words that follow the model's name."""
        if self._health_path is None:
            await self._has_had_work.wait()
        return await first_of(self._judge(), self._poll())

    async def _judge(self) -> str:
        # The silence adds up across requests, so that clients which retry keep no hung backend.
        silence = allowed = unanswered = 0.0
        while True:
            timeouts, seconds = self._timeouts(), await self._tick()
            self._end_forgotten_work(timeouts, seconds)
            if self._take_progress():
                silence = allowed = unanswered = 0
            elif waiting := self._on_the_card() or [
                w for w in self._work if not w.waits_for_client
            ]:
                # A prefill, or a reply that is not streamed, may show nothing for a whole batch.
                streams_only = all(work.is_generating for work in waiting)
                allowed = max(allowed, timeouts.stall if streams_only else timeouts.batch)
                silence += seconds
                if silence > allowed:
                    return f"stalled: it has made no progress for {allowed:g} s"
            elif self._health_path and not self._work:
                unanswered = 0 if self._has_answered else unanswered + seconds
                self._has_answered = False
                if unanswered > timeouts.health:
                    return f"has not answered {self._health_path} for {timeouts.health:g} s"

    async def _tick(self) -> float:
        """Sleep, and return for how long. That is capped, so a paused proxy blames no backend."""
        interval, began = self._interval(), time.monotonic()
        await asyncio.sleep(interval)
        return min(time.monotonic() - began, 2 * interval)

    def _interval(self) -> float:
        timeouts = self._timeouts()
        return min(_POLL_SECONDS, timeouts.stall / 4, timeouts.batch / 4, timeouts.health / 4)

    def _take_progress(self) -> bool:
        has_progressed = self._has_progressed or self._slots_moved
        self._has_progressed = self._slots_moved = False
        for work in self._work:
            has_progressed |= self._shows_life(work)
            work.has_progressed = False
        return has_progressed

    def _shows_life(self, work: Work) -> bool:
        return work.has_progressed and (work.takes_slot or not self._on_the_card())

    def _on_the_card(self) -> list[Work]:
        """Return the replies that a llama-server is working on. If there are any, only they count,
        since it goes on tokenizing when its card has hung.
        """
        if not self._is_llama:
            return []
        return [work for work in self._work if work.takes_slot and not work.waits_for_client]

    def _end_forgotten_work(self, timeouts: Timeouts, seconds: float) -> None:
        """End a request that stays silent while the backend answers others.

        It may stand in the backend's own queue, so it gets the time of the proxy's queue as well.
        A llama-server whose slots move is working through that queue, and is left to it.
        """
        allowed = timeouts.queue + timeouts.batch
        for work in self._work:
            is_alive = work.has_progressed or work.waits_for_client or self._slots_moved
            work.silence = 0 if is_alive else work.silence + seconds
            if work.silence > allowed:
                work.on_hang(f"has left this request unanswered for {allowed:g} s")

    async def _poll(self) -> NoReturn:
        """Ask a busy llama-server for its slots, and an idle backend for its health."""
        previous = None
        while True:
            await asyncio.sleep(self._interval())
            try:
                async with asyncio.timeout(self._timeouts().health):
                    if self._is_worth_asking_for_slots():
                        state = await self._read_slots()
                        self._slots_moved |= previous is not None and state != previous
                        previous = state
                    elif self._health_path and not self._work:
                        await self._client.fetch(self._health_path)
                        self._has_answered = True
            except (BackendError, TimeoutError) as error:
                self._has_answered |= is_own_shortage(error.__cause__)

    def _is_worth_asking_for_slots(self) -> bool:
        """Any server may be a llama-server in a long prefill, so each is asked in good time."""
        least_silence = 0 if self._is_llama else self._timeouts().batch / 4
        return any(work.silence >= least_silence for work in self._work)

    async def _read_slots(self) -> object:
        """Return something that changes with each batch. It is never read while the server idles,
        since /slots would wake one that sleeps.
        """
        try:
            slots = await self._client.call(self._slots_path)
        except BackendStatusError:  # --no-slots
            return Counters.parse((await self._client.fetch("/metrics")).decode(errors="replace"))
        if isinstance(slots, list):
            busy = [s for s in slots if isinstance(s, dict) and s.get("is_processing")]
            # Tasks are numbered in the order in which the requests were sent.
            busy.sort(key=lambda slot: slot.get("id_task", 0))
            works = [work for work in self._work if work.takes_slot]
            for index, work in enumerate(works):
                work.slot = busy[index] if len(busy) == len(works) else None
                match work.slot:
                    case {"next_token": [{"n_decoded": 0}, *_]}:
                        work.seen_prefilling_at = time.monotonic()
        return slots
