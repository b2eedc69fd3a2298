"""What is valid in a configuration, but unlikely to be meant."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

from proxy.catalog.models import Catalog, Model
from proxy.catalog.preflight import missing_files
from proxy.catalog.specs import card_sizes_of, specs_of
from proxy.config.schema import GIB
from proxy.llama.devices import is_cpu, is_remote
from proxy.scheduler.placement import can_coexist
from proxy.text import some_of


def find_warnings(catalog: Catalog) -> list[str]:
    sizes = card_sizes_of(catalog)
    affected: dict[str, list[str]] = defaultdict(list)
    for model in catalog.models.values():
        for problem in dict.fromkeys(_problems(model, catalog, sizes)):
            affected[model.secrets.mask(problem)].append(model.name)
    warnings = [f"{some_of(names)}: {problem}" for problem, names in affected.items()]
    if "*" in catalog.config.allowed_origins and not catalog.config.api_keys:
        warnings.append(
            "allowed_origins is *, so any site you visit can use the proxy; set api_keys"
        )
    return [*warnings, *_crowding(catalog, sizes)]


def _problems(model: Model, catalog: Catalog, sizes: Mapping[str, int]) -> Iterator[str]:
    vram = model.settings.stated_vram
    for deployment in model.deployments:
        yield from missing_files(deployment)
        if deployment.warning and len(catalog.models) > 1:
            yield f"it may claim more cards than it needs: {deployment.warning}"
        for card in deployment.cards:
            is_known = card in catalog.devices or is_cpu(card) or is_remote(card)
            if catalog.devices and not (is_known or deployment.warning):
                yield f"{card} is not among this machine's cards ({', '.join(catalog.devices)})"
            if vram and card not in sizes:
                yield f"vram has no effect on {card}, since --list-devices does not give its size"
            elif vram and vram > sizes[card]:
                yield f"its vram exceeds {card}'s {sizes[card] / GIB:.1f} GiB; vram is per card"
    claims = [set(deployment.cards) for deployment in model.deployments]
    if model.settings.replicas > 1 and all(a & b for a, b in combinations(claims, 2)):
        yield "its groups overlap, so no second replica can start"


def _crowding(catalog: Catalog, sizes: Mapping[str, int]) -> Iterator[str]:
    specs = specs_of(catalog)
    preloaded = [name for name, model in catalog.models.items() if model.settings.preload]
    for index, name in enumerate(preloaded):
        blocked = [n for n in specs if n != name and not can_coexist(specs[name], specs[n], sizes)]
        if specs[name].pinned and blocked:
            yield (
                f"{name} is pinned and preloaded, so every request for {some_of(blocked)} will be "
                "refused; unpin it, move it to other cards, or state vram on both"
            )
        elif earlier := [other for other in preloaded[:index] if other in blocked]:
            yield f"{name} is preloaded, but needs the cards of preloaded {some_of(earlier)}"
