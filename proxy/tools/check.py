"""What `llama-dealer check` finds in a configuration that has been read without a mistake.

An *error* is sure to stop a model's load. A *warning* is valid, but unlikely to be meant.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from proxy.catalog.inventory import renamings
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import find_errors, missing_files
from proxy.catalog.sizing import Fit, openable, size_model
from proxy.catalog.specs import card_sizes_of, specs_of
from proxy.llama import flags
from proxy.llama.devices import VIRTUAL_CARDS_VARIABLE, canonical, family_and_number, is_cpu, is_rpc
from proxy.scheduler.specs import can_coexist
from proxy.text import size, some_of

_MEASURING_SECONDS = 30  # a folder of hundreds of models is measured over several runs


@dataclass(frozen=True)
class Peers:
    """Models that need the same room on the same cards, and so run beside the same others."""

    names: list[str]
    share_cards: bool  # two of them can run at once
    beside: list[str]  # the other models that can run together with one of them
    apart: list[str]  # and those that cannot


@dataclass(frozen=True)
class Report:
    """The result of checking a catalog."""

    peers: list[Peers]
    errors: list[str]
    warnings: list[str]
    fits: Mapping[str, list[Fit]]  # of the measured models, on cards that no other program uses

    def runs_with(self, name: str) -> set[str]:
        """Return the models that can be loaded at the same time as this one."""
        peers = next(peers for peers in self.peers if name in peers.names)
        return {*peers.beside, *(peers.names if peers.share_cards else ())} - {name}


def check(catalog: Catalog) -> Report:
    """Look for errors and warnings. Blocks on files and binaries, and loads no model."""
    sizes = card_sizes_of(catalog)
    fits = asyncio.run(_size_models(catalog, sizes))
    peers = _find_peers(catalog, sizes, fits)
    warnings = [
        *_for_each_model(catalog, lambda model: _model_warnings(model, catalog, sizes)),
        *_file_warnings(catalog),
        *_preload_warnings(catalog, peers),
    ]
    errors = _for_each_model(catalog, lambda model: _model_errors(model, fits.get(model.name, [])))
    return Report(peers, errors, warnings, fits)


async def _size_models(catalog: Catalog, sizes: Mapping[str, int]) -> dict[str, list[Fit]]:
    measured = [model for model in catalog.models.values() if model.is_measured]
    cards = dict.fromkeys(card for m in measured for d in m.deployments for card in d.cards)
    usable, ends_at = await openable(list(cards)), time.monotonic() + _MEASURING_SECONDS
    fits = {}
    for model in measured:
        sizing = await size_model(
            catalog, model, sizes, usable if time.monotonic() < ends_at else None
        )
        fits[model.name] = sizing.fits
    return fits


def _find_peers(
    catalog: Catalog, sizes: Mapping[str, int], fits: Mapping[str, list[Fit]]
) -> list[Peers]:
    """Compare one model of each kind, since comparing 2,000 models in pairs would take too long."""
    specs = specs_of(catalog, fits)
    kinds: dict[Hashable, list[str]] = defaultdict(list)
    for name, model in catalog.models.items():
        places = frozenset(frozenset(deployment.cards) for deployment in model.deployments)
        needs = tuple((fit.needs, fit.shares) for fit in fits.get(name, ()))
        kinds[places, specs[name].vram, needs].append(name)

    shareable = {card: amount for card, amount in sizes.items() if not is_rpc(card)}

    def coexist(first: str, second: str) -> bool:
        return can_coexist(specs[first], specs[second], shareable)

    found = []
    for names in kinds.values():
        others = [other for other in kinds.values() if other is not names]
        beside = {name for other in others if coexist(names[0], other[0]) for name in other}
        placed = beside.union(names)
        found.append(
            Peers(
                names,
                share_cards=len(names) > 1 and coexist(names[0], names[1]),
                beside=[name for name in specs if name in beside],
                apart=[name for name in specs if name not in placed],
            )
        )
    return found


def _for_each_model(catalog: Catalog, find: Callable[[Model], Iterable[str]]) -> list[str]:
    """Return each finding once, after the names of the models that it concerns."""
    affected: dict[str, list[str]] = defaultdict(list)
    for model in catalog.models.values():
        for finding in dict.fromkeys(find(model)):
            affected[model.secrets.mask(finding)].append(model.name)
    return [f"{some_of(names)}: {finding}" for finding, names in affected.items()]


def _model_errors(model: Model, fits: list[Fit]) -> Iterator[str]:
    if fits and not any(fit.is_possible for fit in fits):
        yield from (f"it {fit.reason}" for fit in fits)
    for deployment in model.all_deployments:
        yield from map(str, find_errors(deployment))


def _model_warnings(model: Model, catalog: Catalog, sizes: Mapping[str, int]) -> Iterator[str]:
    for deployment in model.all_deployments:
        yield from missing_files(deployment)
        yield from _card_warnings(deployment, model.settings.stated_vram, catalog, sizes)
        if deployment.is_llama and splits_rows_in_vain(deployment):
            yield "today's llama.cpp splits by row only on SYCL and Hexagon cards; use tensor"
    claims = [set(deployment.cards) for deployment in model.deployments]
    overlap = all(a & b for a, b in combinations(claims, 2)) and not model.deployments[0].is_auto
    if model.settings.replicas > 1 and overlap:
        yield "its groups overlap, so no second replica can start"


def _card_warnings(
    deployment: Deployment, vram: int | None, catalog: Catalog, sizes: Mapping[str, int]
) -> Iterator[str]:
    if deployment.warning and deployment.is_auto:
        yield str(deployment.warning)
    elif deployment.warning and len(catalog.models) > 1:
        yield f"it may claim more cards than it needs: {deployment.warning}"
    for card in deployment.cards:
        is_known = card in catalog.devices or is_cpu(card) or is_rpc(card)
        if catalog.devices and not (is_known or deployment.warning):
            yield f"{card} is not among this machine's cards ({', '.join(catalog.devices)})"
        if vram and card not in sizes:
            yield f"vram has no effect on {card}, whose size is unknown; state it under `cards`"
        elif vram and vram > sizes[card]:
            yield f"its vram exceeds {card}'s {size(sizes[card])}; vram is per card"


def splits_rows_in_vain(deployment: Deployment) -> bool:
    """Return whether it asks for a row split on cards where today's llama.cpp has none."""
    families = {family_and_number(card)[0] for card in deployment.cards if not is_cpu(card)}
    is_by_row = deployment.command_line().get(flags.SPLIT_MODE) == "row"
    return is_by_row and not families <= {"SYCL", "HTP"}


def _file_warnings(catalog: Catalog) -> Iterator[str]:
    config = catalog.config
    yield from (f"left out: {note}" for note in catalog.notes)
    if "*" in config.allowed_origins and not config.api_keys:
        yield "allowed_origins is *, so any site you visit can use the proxy; set api_keys"
    if VIRTUAL_CARDS_VARIABLE in catalog.env and not config.same_cards:
        yield (
            f"{VIRTUAL_CARDS_VARIABLE} gives one card several names, so two models may get the "
            "same card; unset it, or say which names are one card under same_cards"
        )
    known = {*catalog.cards, *renamings(config.same_cards)}
    for name in config.cards:
        if catalog.devices and canonical(name) not in known:
            yield f"`cards` names {name}, which is not among {', '.join(catalog.cards)}"


def _preload_warnings(catalog: Catalog, every: list[Peers]) -> Iterator[str]:
    peers_of = {name: peers for peers in every for name in peers.names}
    preloaded = [name for name, model in catalog.models.items() if model.settings.preload]
    for index, name in enumerate(preloaded):
        peers = peers_of[name]
        rivals = {*peers.apart, *(() if peers.share_cards else peers.names)} - {name}
        if catalog.models[name].settings.pinned and rivals:
            refused = some_of(other for other in catalog.models if other in rivals)
            yield (
                f"{name} is pinned and preloaded, so every request for {refused} will be "
                "refused; unpin it, move it to other cards, or state vram on both"
            )
        elif earlier := [other for other in preloaded[:index] if other in rivals]:
            yield f"{name} is preloaded, but needs the cards of preloaded {some_of(earlier)}"
