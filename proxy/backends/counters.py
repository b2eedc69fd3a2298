"""Reads a llama-server's own counters, for what its replies do not say.

/v1/messages, and /v1/responses when it is not streamed, have no `timings`. No reply tells how
often each position of a draft was accepted.
"""

import asyncio
from collections.abc import Callable, Sequence
from itertools import zip_longest

from proxy.errors import BackendError
from proxy.llama.client import BackendClient
from proxy.llama.usage import Counters
from proxy.records import Usage

_READ_TIMEOUT = 1  # build 9222 answers only between two batches


class CounterReader:
    """Takes readings of one backend's /metrics, and accounts for what rose between them."""

    def __init__(
        self, client: BackendClient, on_drafts: Callable[[int, Sequence[int]], None]
    ) -> None:
        self._client = client
        self._on_drafts = on_drafts
        self._latest = Counters()
        self._one_at_a_time = asyncio.Lock()
        self._is_needed = False

    async def read_at_start(self) -> Counters | None:
        """Take the reading that `complete` needs for a reply that will have no `timings`."""
        self._is_needed = True
        readings = await self._read()
        return readings[1] if readings else None

    async def complete(self, usage: Usage, at_start: Counters | None) -> None:
        """Take a reading after a reply, and add the times to a `usage` that lacks them.

        Once one reply has needed that, every reply is followed by a reading, or its tokens would be
        taken for part of the next one's.
        """
        if (self._is_needed or usage.draft_tokens) and (readings := await self._read()):
            previous, now = readings
            if at_start and not usage.generation_seconds:
                now.add_times(usage, at_start, previous)

    async def _read(self) -> tuple[Counters, Counters] | None:
        """Return the previous reading and a new one, or None if the server does not answer."""
        try:
            async with asyncio.timeout(_READ_TIMEOUT), self._one_at_a_time:
                text = await self._client.fetch("/metrics")
                previous, now = self._latest, Counters.parse(text.decode(errors="replace"))
                self._latest = now
        except (BackendError, TimeoutError):
            return None
        if (drafts := int(now.rise("spec_decode_num_drafts", previous))) > 0:
            pairs = zip_longest(
                now.accepted_by_position, previous.accepted_by_position, fillvalue=0
            )
            self._on_drafts(drafts, [max(0, after - before) for after, before in pairs])
        return previous, now
