"""What the scheduler knows of the configuration: the models, where they may run, and its limits."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

ALL_CARDS = "all"  # stands for cards that could not be listed, so it overlaps every card


@dataclass(frozen=True)
class Placement:
    """One group of cards that a model can run on. A url model's has no cards."""

    group: str
    cards: tuple[str, ...]
    revision: Hashable = None  # when it changes, a backend on this group is restarted
    needs: tuple[int, ...] | None = None  # the measured bytes on each of the cards


@dataclass(frozen=True)
class Spread:
    """For `groups: auto`: the model can run on any `len(needs)` of these cards.

    The first chosen card takes `needs[0]` bytes, and so on. They keep the order that they have
    here, unless the needs fit only in another.
    """

    cards: tuple[str, ...]
    needs: tuple[int, ...]
    revision: Hashable = None

    def on(self, cards: tuple[str, ...]) -> Placement:
        return Placement(auto_group(cards), cards, self.revision, self.needs)


@dataclass(frozen=True)
class ModelSpec:
    """One model. It has either written `placements`, best first, or automatic `spreads`."""

    name: str
    placements: tuple[Placement, ...]
    ttl: float = 0  # the idle seconds after which a backend is stopped; 0 is never
    pinned: bool = False  # no other model may evict its first backend
    replicas: int = 1  # the most backends at once
    vram: int | None = None  # the stated bytes on each of its cards, which it then shares
    spreads: tuple[Spread, ...] = ()
    shares: bool = False  # `vram: auto`: it shares its cards by its measured needs
    too_large: str = ""  # what to tell a client if the model fits on no cards
    always_loaded: bool = False  # it is launched whenever its cards fall free, and has no ttl
    opportunistic: bool = False  # it takes only free cards, and gives them up even in mid-request

    def bytes_on(self, placement: Placement) -> dict[str, int] | None:
        """Return the bytes that the model takes of each card, or None if it takes them whole."""
        if ALL_CARDS in placement.cards:
            return None
        if self.vram is not None:
            return dict.fromkeys(placement.cards, self.vram)
        if self.shares and placement.needs is not None:
            return dict(zip(placement.cards, placement.needs, strict=True))
        return None


@dataclass(frozen=True)
class Policy:
    """The limits that the user can set."""

    queue_timeout: float = 1800
    max_time_slice: float = 300
    max_waiting: float = math.inf  # clients' requests, of all models together


def overlap(cards: Sequence[str], others: Sequence[str]) -> bool:
    """Return whether two groups have a card in common."""
    if ALL_CARDS in cards or ALL_CARDS in others:
        return bool(cards and others)
    return not set(cards).isdisjoint(others)


def auto_group(cards: Sequence[str]) -> str:
    """Return the group name for cards that the scheduler has chosen, such as "ROCm1+ROCm3"."""
    return "+".join(cards)


def cards_of_auto_group(group: str) -> tuple[str, ...]:
    return tuple(group.split("+"))


def can_coexist(a: ModelSpec, b: ModelSpec, card_sizes: Mapping[str, int]) -> bool:
    """Return whether two models can be loaded at the same time."""

    def fit(p: Placement, q: Placement) -> bool:
        if not overlap(p.cards, q.cards):
            return True
        first, second = a.bytes_on(p), b.bytes_on(q)
        if first is None or second is None:
            return False
        return all(first[c] + second[c] <= card_sizes.get(c, -1) for c in first if c in second)

    return any(
        fit(p, q)
        for p in _farthest_placements(a, card_sizes)
        for q in _farthest_placements(b, card_sizes)
    )


def _farthest_placements(spec: ModelSpec, card_sizes: Mapping[str, int]) -> list[Placement]:
    """Return the written placements or, for `groups: auto`, those on the first and last cards.

    Only the spreads with the fewest cards count, since the scheduler would choose those.
    """
    fitting = [
        placement
        for spread in spec.spreads
        for count in [len(spread.needs)]
        for placement in (spread.on(spread.cards[:count]), spread.on(spread.cards[-count:]))
        if all(
            n <= card_sizes.get(c, n) for c, n in zip(placement.cards, spread.needs, strict=True)
        )
    ]
    fewest = min((len(placement.cards) for placement in fitting), default=0)
    return [*spec.placements, *(p for p in fitting if len(p.cards) == fewest)]
