"""Tells a client what its request waits for, where that stays out of the conversation."""

import asyncio
import re
import time

from multidict import CIMultiDict

from proxy.api import compat
from proxy.api.exchange import Exchange
from proxy.backends.backend import Backend
from proxy.errors import ApiError
from proxy.records import Outcome

_CHECK_INTERVAL = 1  # a shorter wait is not told of, and so keeps its real status
_REFRESH_INTERVAL = 15  # for a cause in which only a number changes; Open WebUI stores each status


class WaitStatusExchange(Exchange):
    """Sends Open WebUI's status events until the request has its backend."""

    _telling: asyncio.Task[None]
    _shown = ""

    async def _serve(self) -> tuple[Outcome, ApiError | None]:
        self._telling = asyncio.create_task(self._tell_of_wait())
        try:
            return await super()._serve()
        finally:
            await self._clear_status()

    async def _serve_on(self, backend: Backend) -> Outcome:
        await self._clear_status()
        return await super()._serve_on(backend)

    async def _tell_of_wait(self) -> None:
        refresh_at = 0.0
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            if not (self.leases and (wait := self._dispatcher.ticket_view(self.leases[-1]))):
                continue
            status = f"Waiting for {self.call.model.name}: {wait.cause}"
            is_new = _without_numbers(status) != _without_numbers(self._shown)
            if is_new or (status != self._shown and time.monotonic() >= refresh_at):
                self._shown, refresh_at = status, time.monotonic() + _REFRESH_INTERVAL
                events = CIMultiDict({"Content-Type": "text/event-stream"})
                await self.reply.begin(200, events, None)
                await self.reply.write(compat.status_event(status), is_padding=True)

    async def _clear_status(self) -> None:
        self._telling.cancel()
        if shown := self._shown:
            self._shown = ""
            await self.reply.write(compat.status_event(shown, is_over=True), is_padding=True)


def _without_numbers(text: str) -> str:
    return re.sub(r"\b\d+ ", "", text)
