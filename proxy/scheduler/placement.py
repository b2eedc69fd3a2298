"""Where a model can go, and whom that would evict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from proxy.scheduler.state import Instance, ModelSpec, Placement, State
from proxy.scheduler.timeslice import load_seconds


@dataclass(frozen=True)
class Option:
    placement: Placement
    victims: list[Instance]


def fit_together(vrams: Sequence[int | None], card_size: int | None) -> bool:
    """Whether models with these `vram` settings may be on one card at once."""
    if len(vrams) <= 1:
        return True
    return card_size is not None and None not in vrams and sum(filter(None, vrams)) <= card_size


def can_coexist(a: ModelSpec, b: ModelSpec, card_sizes: Mapping[str, int]) -> bool:
    return any(
        all(fit_together([a.vram, b.vram], card_sizes.get(c)) for c in p.cards if c in q.cards)
        for p in a.placements
        for q in b.placements
    )


def options(state: State, spec: ModelSpec, now: float) -> list[Option]:
    """The model's placements, in order of preference, but for those that its own copies use."""
    taken = [copy.placement for copy in state.copies(spec.name)]
    return [
        Option(placement, _victims(state, spec, placement, now))
        for placement in spec.placements
        if not any(placement.overlaps(other) for other in taken)
    ]


def is_pinned(state: State, instance: Instance) -> bool:
    """Only a pinned model's first copy is."""
    if not instance.spec.pinned or instance.is_leaving:
        return False
    return instance is next(c for c in state.copies(instance.spec.name) if not c.is_leaving)


def pinned_among(state: State, instances: Iterable[Instance]) -> list[Instance]:
    return [instance for instance in instances if is_pinned(state, instance)]


def option_cost(state: State, option: Option, now: float) -> float:
    return sum(_eviction_cost(state, victim, now) for victim in option.victims)


def cheapest_option(state: State, spec: ModelSpec, now: float) -> Option | None:
    """Where a request would go if nobody else were waiting."""
    possible = [o for o in options(state, spec, now) if not pinned_among(state, o.victims)]
    return min(possible, key=lambda option: option_cost(state, option, now), default=None)


def _victims(state: State, spec: ModelSpec, placement: Placement, now: float) -> list[Instance]:
    present = [i for i in state.instances.values() if i.placement.overlaps(placement)]
    # Of the models that can share, those that would be missed most get to stay.
    present.sort(key=lambda i: (is_pinned(state, i), _eviction_cost(state, i, now)), reverse=True)
    staying: list[Instance] = []
    for instance in present:
        together = [*staying, instance]
        if all(
            fit_together(
                [spec.vram, *(i.spec.vram for i in together if card in i.placement.cards)],
                state.card_sizes.get(card),
            )
            for card in placement.cards
        ):
            staying = together
    return [instance for instance in present if instance not in staying]


def _eviction_cost(state: State, instance: Instance, now: float) -> float:
    """Its reload time, weighted by how likely and how many are to wait for that reload."""
    name = instance.spec.name
    reload = max(load_seconds(state, name), 0.001)
    if instance.is_leaving:
        return reload * (0.01 + instance.leases)
    demand = instance.leases + len(state.queues.get(name, ()))
    idle = 0 if demand else now - instance.last_used
    recency = 1 / (1 + idle / (10 * reload))
    copies = sum(not copy.is_leaving for copy in state.copies(name))
    return reload * (0.1 + recency + demand) / copies
