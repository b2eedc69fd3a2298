"""Where a model can go, and what that would evict."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from proxy.scheduler.specs import ALL_CARDS, ModelSpec, Placement, Spread, overlap
from proxy.scheduler.state import Backend, Hold, State

# Evicting a backend costs its reload time, weighted by the requests expected to wait for that.
IDLE_WEIGHT = 0.1  # even a model that has long been idle may be asked for again
LEAVING_WEIGHT = 0.01  # one that is leaving anyway only has to be waited for
RECENCY_HALF_LIFE = 10  # in reload times; a model that was just used counts as one more request
LEAST_COST = 0.001  # makes any eviction cost more than a free card
RESERVATION_WEIGHT = 3  # in load times: an earlier model's load, and a time slice of at least two
SWEPT_COST = 1e6  # a sweep's card is chosen only where the others would get the model refused
BLOCKED_COST = 1e9  # a pinned or held card is chosen only where there is no other


@dataclass(frozen=True, slots=True)
class Option:
    """A placement, with what stands in its way."""

    placement: Placement
    victims: list[Backend]
    pinned: list[Backend]  # among the victims
    holds: list[Hold]
    eviction_cost: float

    @property
    def refusing_holds(self) -> list[Hold]:
        return [hold for hold in self.holds if not hold.is_sweep]

    @property
    def is_possible(self) -> bool:
        """Whether waiting can get the model these cards."""
        return not (self.pinned or self.refusing_holds)


@dataclass(frozen=True, slots=True)
class Reservation:
    """What the plans of earlier models want of some cards."""

    first: str | None = None  # the earliest of those models
    plans: int = 0
    needed_by: float = math.inf  # until then, a later model may use the cards
    seconds: float = 0  # how long they are expected to keep the cards


_NOT_RESERVED = Reservation()


class Planner:
    """Weighs placements at one moment, and keeps the reservations of one assignment pass."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._reservations: dict[str, Reservation] = {}  # by card
        self._costs: dict[Backend, float] = {}
        self._occupants: dict[tuple[str, ...], list[Backend]] = {}

    def note_launch(self) -> None:
        """Clear the cache of the cards' occupants, since a backend has been added."""
        self._occupants.clear()

    def reserve(self, model: str, cards: Sequence[str], needed_by: float) -> None:
        seconds = RESERVATION_WEIGHT * self._state.load_seconds(model)
        for card in cards:
            old = self._reservations.get(card, _NOT_RESERVED)
            self._reservations[card] = Reservation(
                old.first or model,
                old.plans + 1,
                min(old.needed_by, needed_by),
                old.seconds + seconds,
            )

    def reserved(self, cards: Sequence[str]) -> Reservation:
        """Return the reservations on any of these cards, as one."""
        if not (cards and self._reservations):
            return _NOT_RESERVED
        keys = self._reservations if ALL_CARDS in cards else (*cards, ALL_CARDS)
        found = [self._reservations[card] for card in keys if card in self._reservations]
        if len(found) <= 1:
            return found[0] if found else _NOT_RESERVED
        return Reservation(
            found[0].first,
            max(r.plans for r in found),
            min(r.needed_by for r in found),
            max(r.seconds for r in found),
        )

    def are_all_reserved(self, spreads: Iterable[Spread]) -> bool:
        return all(self._reservations.keys() >= set(spread.cards) for spread in spreads)

    def cost(self, option: Option) -> float:
        """Return the seconds of waiting that the option is expected to cause. Free cards cost 0."""
        return option.eviction_cost + self.reserved(option.placement.cards).seconds

    def options(self, spec: ModelSpec, replacing: bool = False) -> list[Option]:
        """Return the placements that the model fits on, in order of preference.

        Cards that its own backends have are left out, unless the new one is `replacing` those.
        """
        own = () if replacing else self._state.backends_of(spec.name)
        taken = [card for backend in own for card in backend.placement.cards]
        if spec.spreads:
            return self._automatic_options(spec, taken)
        untaken = (p for p in spec.placements if not (taken and overlap(p.cards, taken)))
        return [option for placement in untaken if (option := self.option(spec, placement))]

    def option(self, spec: ModelSpec, placement: Placement) -> Option | None:
        """Return None if the model's measured needs would not fit even with the cards to itself."""
        cards, needs = placement.cards, placement.needs
        if needs and any(n > self._capacity(c) for c, n in zip(cards, needs, strict=True)):
            return None
        present = self._occupants_of(cards)
        if (plan := self._state.plans.get(spec.name)) and plan.draining:
            # Keep the victims that are draining already, though their cost rises as requests queue
            # up. Otherwise two busy models on a shared card would drain in turn, and never leave.
            present = sorted(present, key=lambda backend: backend in plan.draining)
        victims = self._victims(present, self._state.booking(spec, placement), needs is not None)
        return Option(
            placement,
            victims,
            pinned_among(self._state, victims),
            self._state.holds_against(spec.name, cards),
            sum(map(self._eviction_cost, victims)),
        )

    def cheapest(self, spec: ModelSpec) -> Option | None:
        """Return where a request would go, or None if it would be refused."""
        possible = (option for option in self.options(spec) if option.is_possible)
        return min(possible, key=lambda o: (bool(o.holds), self.cost(o)), default=None)

    def free_options(self, spec: ModelSpec) -> list[Option]:
        """Return the options that no plan or hold wants and that evict nothing, best first.

        After them come those that evict only opportunistic models, unless `spec` is one itself.
        """
        unwanted = [
            option
            for option in self.options(spec)
            if not (option.holds or self.reserved(option.placement.cards).plans)
            and all(v.spec.opportunistic and not spec.opportunistic for v in option.victims)
        ]
        return sorted(unwanted, key=lambda option: bool(option.victims))

    def _automatic_options(self, spec: ModelSpec, taken: Sequence[str]) -> list[Option]:
        """Return the best placement of each spread, for the fewest cards that can be had."""
        least = self._state.histories[spec.name].least_cards
        enough = [spread for spread in spec.spreads if len(spread.needs) >= least]
        spreads = sorted(enough or spec.spreads, key=_card_count)
        blocked: list[Option] = []
        for _, alike in itertools.groupby(spreads, key=_card_count):
            found = [option for s in alike if (option := self._best_cards(spec, s, taken))]
            if any(option.is_possible for option in found):
                return found
            blocked = blocked or found
        return blocked

    def _best_cards(self, spec: ModelSpec, spread: Spread, taken: Sequence[str]) -> Option | None:
        """Choose cards one by one, each time the one that adds least to the cost.

        Trying every combination would take too long: there are 12,870 ways to take 8 of 16 cards.
        """
        state, count = self._state, len(spread.needs)
        capacity = {card: self._capacity(card) for card in spread.cards if card not in taken}
        if len(capacity) < count:
            return None
        booked = state.booking(spec, spread.on(spread.cards[:count]))
        share = None if booked is None else max(booked.values())
        present = self._occupants_by_card(capacity)
        victims = {
            card: self._victims(backends, None if share is None else {card: share}, measured=True)
            for card, backends in present.items()
        }
        surcharge = {card: self._surcharge(spec, card, victims[card]) for card in capacity}
        # The cost of each victim that no chosen card evicts yet, and the number of its cards.
        uncounted = {
            victim: (self._eviction_cost(victim), len(victim.placement.cards))
            for backends in victims.values()
            for victim in backends
        }
        chosen: list[str] = []

        def preference(card: str) -> tuple[int, float]:
            # Among equal costs, spare the cards that written groups use, and fill a card that is
            # already shared, so that whole cards stay free for larger models.
            used = sum(backend.booked[card] for backend in present[card] if backend.booked)
            return state.card_demand[card], capacity[card] - used

        def added_cost(card: str) -> float:
            cost = surcharge[card]
            for victim in victims[card]:
                if victim in uncounted:
                    # A victim on several cards frees the others too, so they split its cost.
                    victim_cost, victim_cards = uncounted[victim]
                    cost += victim_cost / min(count - len(chosen), victim_cards)
            return cost

        cards = sorted(capacity, key=preference)
        for need in sorted(spread.needs, reverse=True):  # the largest need fits the fewest cards
            card = min((c for c in cards if need <= capacity[c]), key=added_cost, default=None)
            if card is None:
                return None
            cards.remove(card)
            chosen.append(card)
            for victim in victims[card]:
                uncounted.pop(victim, None)
        in_order = tuple(card for card in spread.cards if card in chosen)
        return self.option(spec, spread.on(in_order)) or self.option(
            spec, spread.on(self._matched_by_size(in_order, spread.needs))
        )

    def _surcharge(self, spec: ModelSpec, card: str, victims: list[Backend]) -> float:
        """Return what a card costs beyond its evictions."""
        holds = self._state.holds_against(spec.name, (card,))
        if pinned_among(self._state, victims) or not all(hold.is_sweep for hold in holds):
            return BLOCKED_COST
        return SWEPT_COST if holds else self.reserved((card,)).seconds

    def _matched_by_size(self, cards: Sequence[str], needs: Sequence[int]) -> tuple[str, ...]:
        """Return the cards in the order that gives the largest need the largest card."""
        positions = sorted(range(len(needs)), key=needs.__getitem__)
        placed = dict(zip(positions, sorted(cards, key=self._capacity), strict=True))
        return tuple(placed[position] for position in range(len(needs)))

    def _victims(
        self, present: list[Backend], booked: Mapping[str, int] | None, measured: bool
    ) -> list[Backend]:
        """Return the backends that must leave for a booking. Those early in `present` stay."""
        if booked is None or not present:
            return present
        state = self._state
        # Other programs' memory counts only against measured needs. Stated sizes allow for it.
        measured = measured or any(backend.placement.needs for backend in present)
        foreign = state.foreign_bytes if measured else {}
        room = {c: state.card_sizes.get(c, -1) - foreign.get(c, 0) - booked[c] for c in booked}
        room.update(dict.fromkeys(state.exclusive_cards.intersection(booked), -1))
        victims = []
        for backend in present:
            used = backend.booked
            if used is None or any(used[card] > room[card] for card in used if card in room):
                victims.append(backend)
                continue
            for card in room.keys() & used:
                room[card] -= used[card]
        return victims

    def _occupants_of(self, cards: tuple[str, ...]) -> list[Backend]:
        """Return the backends on these cards: the pinned first, then the costliest to evict."""
        if cards not in self._occupants:
            self._occupants[cards] = self._costliest_first(self._state.backends_on(cards))
        return self._occupants[cards]

    def _occupants_by_card(self, cards: Iterable[str]) -> dict[str, list[Backend]]:
        """Return `_occupants_of` for each single card, in one pass over the backends."""
        found: dict[str, list[Backend]] = {card: [] for card in cards}
        for backend in self._costliest_first(self._state.on_cards.values()):
            claim = backend.placement.cards
            for card in found if ALL_CARDS in claim or ALL_CARDS in found else claim:
                if card in found:
                    found[card].append(backend)
        return found

    def _costliest_first(self, backends: Iterable[Backend]) -> list[Backend]:
        return sorted(
            backends,
            key=lambda b: (is_pinned(self._state, b), self._eviction_cost(b)),
            reverse=True,
        )

    def _capacity(self, card: str) -> float:
        state = self._state
        return state.card_sizes.get(card, math.inf) - state.foreign_bytes.get(card, 0)

    def _eviction_cost(self, backend: Backend) -> float:
        if backend not in self._costs:
            self._costs[backend] = _eviction_cost(self._state, backend)
        return self._costs[backend]


def is_pinned(state: State, backend: Backend) -> bool:
    """Return whether the backend is pinned. Of a pinned model's backends, only the first is."""
    if not backend.spec.pinned or backend.is_leaving:
        return False
    return backend is next(b for b in state.backends_of(backend.spec.name) if not b.is_leaving)


def pinned_among(state: State, backends: Iterable[Backend]) -> list[Backend]:
    return [backend for backend in backends if is_pinned(state, backend)]


def _eviction_cost(state: State, backend: Backend) -> float:
    """Return the seconds that requests are expected to wait because the backend was evicted."""
    if backend.spec.opportunistic:
        return LEAST_COST
    name = backend.spec.name
    if backend.is_on_spare_cards and name not in state.queues:
        return 2 * LEAST_COST  # so a prefill group is evicted before a `preload: always` model
    reload = max(state.load_seconds(name), LEAST_COST)
    if backend.is_leaving:
        return reload * (LEAVING_WEIGHT + backend.leases)
    demand = backend.leases + len(state.queues.get(name, ()))
    idle = 0 if demand else state.now - backend.last_used
    recency = 1 / (1 + idle / (RECENCY_HALF_LIFE * reload))
    replicas = sum(not other.is_leaving for other in state.backends_of(name))
    return reload * (IDLE_WEIGHT + recency + demand) / replicas


def _card_count(spread: Spread) -> int:
    return len(spread.needs)
