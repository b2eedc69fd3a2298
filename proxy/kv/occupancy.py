"""Tracks what one backend holds, in its slots and in its RAM cache.

llama-server does not tell what its RAM cache holds, so this follows the server's own rules: a
conversation that leaves a slot is parked there, and the oldest make room. A mistake here only costs
a prefill.
"""

import time
from dataclasses import dataclass, field, replace

from proxy.kv.calls import SlotStatus
from proxy.kv.contents import Contents
from proxy.kv.prompt import Prompt

_USABLE_RAM = 0.9  # of --cache-ram; a margin, since sizes are estimates
_MOST_ENTRIES = 256
_DORMANT_SECONDS = 600  # a parked conversation then gives way to others, even if it is unsaved
_DRAFTED_TOKENS = 64  # speculation may leave some tokens beyond the reply in a slot
# The server gives a parked conversation to a prompt that shares this much of it, dropping the rest.
RECALL_FRACTION = 0.25


@dataclass(eq=False)
class Held:
    """A conversation that a backend holds."""

    contents: Contents
    # The route and body that would recall it from the RAM cache. None once it has been saved.
    request: tuple[str, bytes] | None
    is_savable: bool = True
    is_exact: bool = True  # False after a reply that broke off, until /slots has been read
    # The slot's token count before a failed request. If it is unchanged, the request never ran.
    earlier_tokens: int | None = None
    is_copied: bool = False  # the server has put a copy of it into the RAM cache

    def matches_tokens(self, tokens: int) -> bool:
        """Return whether a slot with that many tokens can be the one that holds this."""
        return abs(tokens - self.contents.tokens) <= _DRAFTED_TOKENS


@dataclass(eq=False)
class Slot:
    """One of a backend's slots."""

    id: int
    held: Held | None = None
    is_taken: bool = False  # the proxy has given it to a request
    is_processing: bool = False  # as /slots last said
    tokens: int | None = None  # as /slots last said
    used: float = 0  # when its last request ended

    def agrees_with(self, status: SlotStatus) -> bool:
        """Return whether /slots confirms `held`. An inexact token count is corrected from it."""
        held, tokens = self.held, status.tokens
        if held is None or tokens is None:
            return True
        if held.is_exact:
            return held.matches_tokens(tokens) and not status.is_processing
        if tokens == held.earlier_tokens:
            return False
        held.contents = replace(held.contents, tokens=tokens)
        held.is_exact = not status.is_processing
        return tokens > 1


@dataclass(eq=False)
class _Entry:
    """Something in the RAM cache. `held` is None for what only takes up room."""

    size: int
    held: Held | None
    is_unsaved: bool
    since: float = field(default_factory=time.monotonic)


class RamCache:
    """What the server's --cache-ram is believed to hold, oldest first."""

    def __init__(self, capacity: float) -> None:
        self._capacity = _USABLE_RAM * capacity
        self._entries: list[_Entry] = []

    @property
    def parked(self) -> list[Held]:
        return [entry.held for entry in self._entries if entry.held]

    def fits(self, size: int) -> bool:
        return 0 < size <= self._capacity

    def would_lose(self, size: int, wanted: Held | None) -> bool:
        """Return whether `size` more bytes would push out `wanted`, or recent unsaved work."""
        recent = time.monotonic() - _DORMANT_SECONDS
        lost = [entry for entry in self._entries[: self._pushed_out(size)] if entry.held]
        return any(e.held is wanted or (e.is_unsaved and e.since > recent) for e in lost)

    def add(self, size: int, held: Held | None = None, is_unsaved: bool = False) -> None:
        del self._entries[: self._pushed_out(size)]
        if self.fits(size):
            self._entries.append(_Entry(size, held, is_unsaved))
            del self._entries[:-_MOST_ENTRIES]

    def remove(self, held: Held) -> None:
        self._entries = [entry for entry in self._entries if entry.held is not held]

    def note_lookup(self, prompt: Prompt) -> None:
        """Forget the conversation that the server will take out, and cut down, for a prompt."""

        def share(held: Held) -> float:
            return held.contents.shared_tokens(prompt) / max(1, held.contents.tokens)

        if (best := max(self.parked, key=share, default=None)) and share(best) >= RECALL_FRACTION:
            self.remove(best)

    def lower_capacity(self, size: int) -> None:
        """Assume a smaller cache from now on, since a conversation of `size` was missing in it."""
        believed = size + sum(entry.size for entry in self._entries)
        self._capacity = min(self._capacity, 2 * believed) / 2 - 1
        self.add(0)  # drops the entries that no longer fit

    def clear(self) -> None:
        self._entries.clear()

    def _pushed_out(self, size: int) -> int:
        """Return how many of the oldest entries would have to go."""
        excess = size + sum(entry.size for entry in self._entries) - self._capacity
        for count, entry in enumerate(self._entries):
            if excess <= 0:
                return count
            excess -= entry.size
        return len(self._entries)
