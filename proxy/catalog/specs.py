"""What the scheduler needs to know of the catalog."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import Fit
from proxy.llama.devices import is_cpu
from proxy.scheduler.specs import ModelSpec, Placement, Spread


def specs_of(
    catalog: Catalog, fits: Mapping[str, Sequence[Fit]] | None = None
) -> dict[str, ModelSpec]:
    """Return every model's spec. `fits` has those of the measured models that have been sized."""
    return {name: spec_of(m, (fits or {}).get(name, ())) for name, m in catalog.models.items()}


def spec_of(model: Model, fits: Sequence[Fit] = ()) -> ModelSpec:
    """Return a model's spec. Until it is sized, a measured model takes all its cards whole."""
    settings, first = model.settings, model.deployments[0]
    spec = ModelSpec(
        model.name,
        tuple(Placement(d.group, d.cards, _revision(model, d)) for d in model.deployments),
        ttl=settings.ttl,
        pinned=settings.pinned,
        replicas=settings.replicas,
        vram=settings.stated_vram,
        shares=any(fit.shares for fit in fits),
        too_large="; or ".join(f"it {fit.reason}" for fit in fits if not fit.is_possible),
        always_loaded=settings.preload == "always" and (bool(fits) or not model.is_measured),
    )
    if first.is_auto:
        unsized = (0,) * (1 if is_cpu(first.cards[0]) else len(first.cards))
        needs = [fit.needs for fit in fits if fit.is_possible] if fits else [unsized]
        # The largest cards come first, as they did when the needs were measured.
        measured_order = [card for fit in fits for card in fit.cards if card in first.cards]
        cards = tuple(dict.fromkeys([*measured_order, *first.cards]))
        spreads = tuple(Spread(cards, each, _revision(model, first)) for each in needs)
        return replace(spec, placements=(), spreads=spreads)
    if not fits:
        return spec
    placements = tuple(
        replace(placement, needs=fit.needs if fit.shares else None)
        for placement, fit in zip(spec.placements, fits, strict=True)
        if fit.is_possible
    )
    return replace(spec, placements=placements)


def runs_alike(old: Model, new: Model) -> bool:
    """Return whether two versions of a model start the same processes and claim the same cards."""
    return replace(spec_of(old), ttl=0) == replace(spec_of(new), ttl=0)


def card_sizes_of(catalog: Catalog) -> dict[str, int]:
    """Return the bytes that models may use on each card whose size is known."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes = {card: memory for card in catalog.cards if is_cpu(card)}
    sizes |= {name: d.total_bytes for name, d in catalog.devices.items() if d.total_bytes}
    for card, limit in catalog.stated_sizes.items():
        sizes[card] = min(limit, sizes.get(card, limit))
    return sizes


def _revision(model: Model, deployment: Deployment) -> Hashable:
    """Return what must stay the same for a running backend to be kept."""
    settings = model.settings
    return (
        (deployment.argv, frozenset(deployment.env.items()), deployment.ini),
        (model.stop_argv, settings.url, settings.api_key, settings.health, settings.kv_cache),
    )
