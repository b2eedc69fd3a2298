"""What the vendors' adapters have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar


@dataclass(frozen=True, slots=True)
class CardReading:
    """A reading that the hardware does not offer is None."""

    vram_used: int | None = None  # bytes
    vram_total: int | None = None
    busy: float | None = None  # 0 to 1
    watts: float | None = None
    celsius: float | None = None
    joules: float | None = None  # a running total from an arbitrary start


class Card(Protocol):
    address: str  # on the PCI bus, as in 0000:03:00.0
    uuid: str  # as a visibility mask writes it; empty if the card has none

    def read(self) -> CardReading: ...

    def vram_used(self) -> int | None: ...

    def holders(self) -> dict[int, int]:
        """The bytes of VRAM that each process holds."""

    def reaches(self, other: "Card") -> bool | None:
        """Whether it can address the other's memory; None if the driver does not say."""


_C = TypeVar("_C", bound=Card)


def apply_mask(cards: Sequence[_C], ids: list[str] | None, ordered: bool = True) -> list[_C | None]:
    """The cards as a runtime numbers them. Unless `ordered`, an index says nothing: None."""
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
