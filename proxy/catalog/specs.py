"""What the scheduler needs to know of the catalog."""

import os
from dataclasses import replace

from proxy.catalog.inventory import renamings
from proxy.catalog.models import Catalog, Model
from proxy.llama.devices import canonical, is_cpu
from proxy.scheduler.state import ModelSpec, Placement


def specs_of(catalog: Catalog) -> dict[str, ModelSpec]:
    return {name: spec_of(model) for name, model in catalog.models.items()}


def spec_of(model: Model) -> ModelSpec:
    settings = model.settings
    return ModelSpec(
        model.name,
        tuple(Placement(d.group, d.cards) for d in model.deployments),
        ttl=settings.ttl,
        pinned=settings.pinned,
        replicas=settings.replicas,
        vram=settings.stated_vram,
        revision=(
            frozenset((d.argv, frozenset(d.env.items()), d.ini) for d in model.deployments),
            (model.stop_argv, settings.url, settings.api_key, settings.health, settings.kv_cache),
        ),
    )


def runs_alike(old: Model, new: Model) -> bool:
    """Whether two versions of a model start the same processes, with the same hold on cards."""
    return replace(spec_of(old), ttl=0) == replace(spec_of(new), ttl=0)


def card_sizes_of(catalog: Catalog) -> dict[str, int]:
    """Return the bytes that models may use on each card whose size is known."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes = {card: memory for card in catalog.cards if is_cpu(card)}
    sizes |= {name: d.total_bytes for name, d in catalog.devices.items() if d.total_bytes}
    same = renamings(catalog.config.same_cards)
    for name, limits in catalog.config.cards.items():
        card = same.get(canonical(name), canonical(name))
        sizes[card] = min(limits.vram, sizes.get(card, limits.vram))
    return sizes
