"""What the cards of every vendor have in common: readings, energy and visibility masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

# Two power readings further apart than this say nothing about the time between them.
_LONGEST_POWER_GAP_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Temperature:
    """One temperature sensor's value, and the value at which the card slows itself down."""

    sensor: str  # edge, junction or memory on AMD; core or memory on NVIDIA
    celsius: float
    limit: float | None = None


@dataclass(frozen=True, slots=True)
class CardReading:
    """What a card's sensors said at one moment. A value that the card does not offer is None."""

    vram_used: int | None = None  # bytes
    vram_total: int | None = None
    busy: float | None = None  # 0 to 1
    watts: float | None = None
    celsius: float | None = None  # the first of `temperatures`, which the vendor's tools show
    joules: float | None = None  # a running total from an arbitrary start
    temperatures: tuple[Temperature, ...] = ()


class Card(Protocol):
    """One physical card. Every method blocks, and a driver's error gives an empty answer."""

    address: str  # on the PCI bus, as in 0000:03:00.0
    uuid: str  # as a visibility mask writes it; empty if the card has none

    def read(self) -> CardReading:
        """Read the sensors, without waking a card that sleeps."""

    def holders(self) -> dict[int, int]:
        """Return the bytes of VRAM that each process holds, by process id."""

    def reaches(self, other: "Card") -> bool | None:
        """Return whether this card can address the other's memory, or None if that is unknown."""


def joules_between(before: CardReading, after: CardReading, seconds: float) -> float | None:
    """Return the energy used between two readings of a card, or None if they do not tell."""
    if before.joules is not None and after.joules is not None:
        # Reloading the driver resets the counter.
        return after.joules - before.joules if after.joules >= before.joules else None
    if before.watts is None or after.watts is None or seconds > _LONGEST_POWER_GAP_SECONDS:
        return None
    return (before.watts + after.watts) / 2 * seconds


_C = TypeVar("_C", bound=Card)


def apply_mask(cards: Sequence[_C], ids: list[str] | None, ordered: bool = True) -> list[_C | None]:
    """Return the cards that a visibility mask of indices and UUIDs leaves, in the mask's order.

    `ordered` says that `cards` are in the runtime's own order. If not, an index gives None.
    """
    shown: list[_C | None] = []
    for id_ in map(str, range(len(cards))) if ids is None else ids:
        if id_.isdecimal():
            found = list(cards[int(id_) :][:1])
        else:
            found = [card for card in cards if card.uuid.lower().startswith(id_.lower())]
        if len(found) != 1 or found[0] in shown:
            break  # runtimes ignore everything from the first invalid entry on
        shown.append(found[0] if ordered or not id_.isdecimal() else None)
    return shown
