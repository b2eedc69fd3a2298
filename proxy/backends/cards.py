"""Makes sure that cards are really free before they change hands."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from proxy.errors import BackendError
from proxy.gpu.sampler import Sampler
from proxy.process.locks import CardLocks, CardsInUseError

_DRIVER_LAG_SECONDS = 5  # for this long after a process has gone, its card may still be busy


@dataclass
class TakenCards:
    """Cards in use, with the VRAM readings that tell when their memory has come back."""

    cards: Sequence[str]
    vram_before: dict[str, int]
    lock_files: Sequence[int] | None = None  # None where the program on the cards locks them itself


class CardGate:
    """Locks cards against other programs, and waits for their memory when a process has gone."""

    def __init__(self, locks: CardLocks, sampler: Sampler) -> None:
        self._locks = locks
        self._sampler = sampler
        self._vacated_at: dict[str, float] = {}

    async def take(self, cards: Sequence[str], lock_timeout: float) -> TakenCards:
        """Lock the cards for a process of this program's own, or raise BackendError."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(CardsInUseError),
            wait=wait_fixed(0.05),
            stop=stop_after_delay(lock_timeout),
            reraise=True,
        )
        try:
            async for attempt in retrying:
                with attempt:
                    taken = await self.lend(cards)
                    taken.lock_files = self._locks.acquire(cards)
        except OSError as error:
            raise BackendError(f"its cards cannot be locked: {error}") from error
        return taken

    async def lend(self, cards: Sequence[str]) -> TakenCards:
        """Note the cards' memory before another program starts its process on them."""
        return TakenCards(cards, await self.vram_used(cards))

    async def vram_used(self, cards: Sequence[str]) -> dict[str, int]:
        return await self._sampler.vram_used(cards)

    async def give_back(
        self, taken: TakenCards, vram_of_others: dict[str, int] | None = None
    ) -> None:
        """Wait for the memory of a process that has gone, and unlock its cards.

        On a shared card, `vram_of_others` is what will stay, since it may have grown meanwhile.
        """
        others = vram_of_others or {}
        try:
            await self._sampler.wait_for_release(
                {card: max(used, others.get(card, 0)) for card, used in taken.vram_before.items()}
            )
        finally:
            if taken.lock_files is not None:
                self._locks.release(taken.cards)

    def note_vacated(self, cards: Sequence[str]) -> None:
        self._vacated_at |= dict.fromkeys(cards, time.monotonic())

    def may_still_be_busy(self, cards: Sequence[str], at: float) -> bool:
        """Return whether a process had left one of these cards only moments before `at`."""
        vacated = max((self._vacated_at.get(card, -math.inf) for card in cards), default=-math.inf)
        return at - vacated < _DRIVER_LAG_SECONDS
