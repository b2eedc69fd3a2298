"""Holds llama.cpp's measurement of a command against its cards."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from proxy.catalog.memory import Footprint, MemoryRecord
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import Sizer
from proxy.catalog.specs import card_sizes_of
from proxy.llama import flags, settings
from proxy.llama.memory import MeasureError, Need, can_measure
from proxy.text import size
from proxy.tools.doctor.commands import Weights
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.machine import splits_tensors

_ROOMY = 0.85  # up to this part of a card, advice to use fewer cards or more layers is safe
# Nominal GB/s, by the end of the name. Cards sold with several kinds of memory are omitted.
_BANDWIDTHS = {
    **{"V620": 512, "W6800": 512, "W7900": 864, "R9700": 640, "Radeon VII": 1024},
    **{"MI50": 1024, "MI60": 1024, "MI100": 1229, "MI210": 1638},
    **{"RX 6800": 512, "RX 6800 XT": 512, "RX 6900 XT": 512, "RX 6950 XT": 576},
    **{"RX 7800 XT": 624, "RX 7900 XT": 800, "RX 7900 XTX": 960, "RX 9070 XT": 640},
    **{"Tesla P40": 346, "Tesla T4": 320, "P100-PCIE-16GB": 732},
    **{f"V100-{form}-{memory}GB": 900 for form in ("PCIE", "SXM2") for memory in (16, 32)},
    **{"RTX 3090": 936, "RTX 3090 Ti": 1008, "RTX 4060 Ti": 288, "RTX 4090": 1008},
    **{"RTX 5060 Ti": 448, "RTX 5090": 1792, "RTX A5000": 768, "RTX A6000": 768},
}


@dataclass(frozen=True)
class Estimate:
    """One deployment's part of the table."""

    model: str
    group: str
    context: int
    context_shrinks: bool  # llama.cpp takes as much more than `context` as fits
    needs: Mapping[str, Need]
    sizes: Mapping[str, int]
    max_tokens_per_second: float | None


def bandwidth_of(description: str) -> float | None:
    """Return a card's GB/s, from its name as --list-devices prints it."""
    name = re.sub(r"\s*\(.*?\)", "", description).lower()  # Vulkan appends its driver
    return next((rate for end, rate in _BANDWIDTHS.items() if name.endswith(end.lower())), None)


class MemoryChecker:
    """Measures deployments on the `usable` cards, and collects their rows in `estimates`."""

    def __init__(self, catalog: Catalog, usable: Sequence[str], bandwidth: float | None) -> None:
        self.estimates: list[Estimate] = []
        self._catalog = catalog
        self._sizes = card_sizes_of(catalog)
        self._usable = usable
        self._bandwidth = bandwidth

    def sizer(self, deployment: Deployment) -> Sizer:
        record = MemoryRecord(deployment, self._catalog.env)
        return Sizer(self._catalog, deployment, record, self._sizes, self._usable)

    async def check(
        self, model: Model, deployment: Deployment, weights: Weights | None
    ) -> list[Finding]:
        sizer, cards = self.sizer(deployment), deployment.cards
        try:
            full, least = await sizer.footprints(cards)
            sizes = {c: s for c, s in zip(cards, least.sizes, strict=True) if s} | self._sizes
            needs = {c: need for c, need in zip(cards, least.needs, strict=True) if need.total}
            speed = self._max_speed(deployment, needs, weights) if weights else None
            shrinks = least is not full
            estimate = Estimate(
                model.name, deployment.group, least.context, shrinks, needs, sizes, speed
            )
            self.estimates.append(estimate)
            if not sizer.has_room(least, cards):
                context = await sizer.largest_context(cards, least)
                return list(_too_large(deployment, estimate, context))
            findings = list(_stated_vram(model.settings.stated_vram, full, shrinks))
            if weights and _leaves_layers(deployment, weights):
                return findings + await self._needless_offload(deployment, sizes)
            return findings + list(_needless_cards(deployment, estimate))
        except MeasureError as error:
            return [_unmeasured(deployment, error, has_failed=sizer.error is not None)]

    async def _needless_offload(
        self, deployment: Deployment, sizes: Mapping[str, int]
    ) -> list[Finding]:
        line = deployment.command_line()
        layers, cards = line.number(flags.GPU_LAYERS), deployment.cards
        line.set(flags.GPU_LAYERS, "all")
        whole, _ = await self.sizer(replace(deployment, argv=line.argv)).footprints(cards)
        pairs = zip(cards, whole.needs, strict=True)
        if not layers or any(need.total > _ROOMY * sizes.get(card, 0) for card, need in pairs):
            return []
        problem = f"-ngl {layers} leaves layers on the CPU, though all of them would fit"
        fix = "unless the memory is meant for something else, write -ngl all"
        return [Finding(Severity.NOTE, Check.CPU_SPILL, problem, fix)]

    def _max_speed(
        self, deployment: Deployment, needs: Mapping[str, Need], weights: Weights
    ) -> float | None:
        """Return the tokens a second if reading the weights were all the work."""
        if _leaves_layers(deployment, weights) or settings.moves_tensors(deployment.command_line()):
            return None
        seconds = []
        for card, need in needs.items():
            device = self._catalog.devices.get(card)
            if not (rate := self._bandwidth or (device and bandwidth_of(device.description))):
                return None
            seconds.append(need.weights * _part_read_per_token(weights) / (rate * 1e9))
        total = max(seconds, default=0) if splits_tensors(deployment) else sum(seconds)
        return 1 / total if total else None


def _part_read_per_token(weights: Weights) -> float:
    """Return the part of the weights that one token passes through: only some experts work."""
    header, sizes = weights.header, weights.tensor_bytes
    used, count = header.number("expert_used_count"), header.number("expert_count")
    experts = sum(amount for name, amount in sizes.items() if "exps" in name)
    return (
        1 - experts / sum(sizes.values()) * (1 - used / count) if used and count and experts else 1
    )


def _leaves_layers(deployment: Deployment, weights: Weights) -> bool:
    """Return whether -ngl keeps layers on the CPU. llama.cpp counts the output as one more."""
    layers = deployment.command_line().number(flags.GPU_LAYERS)
    return layers is not None and 0 <= layers <= (weights.header.block_count or 0)


def _unmeasured(deployment: Deployment, error: MeasureError, has_failed: bool) -> Finding:
    if has_failed:
        problem = f"llama.cpp could not plan its memory, so it may not load either: {error}"
        return Finding(Severity.WARNING, Check.MEMORY, problem, "load it, and read its log")
    fix = "update llama.cpp, and name its llama-server directly"
    if can_measure(deployment.help):
        fix = "start its RPC servers, or unload the model that is on them"
    return Finding(Severity.NOTE, Check.MEMORY, f"its memory was not checked: {error}", fix)


def _too_large(
    deployment: Deployment, estimate: Estimate, context: int | None
) -> Iterator[Finding]:
    """`context` is one at which it would fit."""
    line, sizes = deployment.command_line(), estimate.sizes
    if "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in line.env:  # CUDA and ROCm then page what does not fit
        return
    needs = {card: need.total for card, need in estimate.needs.items() if card in sizes}
    card = max(needs, key=lambda card: needs[card] - sizes[card])
    problem = (
        f"at a context of {estimate.context} it needs {size(needs[card])} on {card}, "
        f"which has {size(sizes[card])}"
    )
    total, room = sum(needs.values()), sum(sizes[card] for card in needs)
    if total < _ROOMY * room:
        fix = "move layers to the emptier cards with --tensor-split"
    elif context:
        fix = f"write --ctx-size {context}, quantise the cache (-ctk q8_0 -ctv q8_0), or add a card"
    else:
        fix = "add a card, take a smaller quantisation, or offload with --n-cpu-moe or -ngl N"
    if settings.may_spill(line):
        if total > _ROOMY * room:  # otherwise --fit only moves layers between cards
            problem += ", so --fit will move layers to the CPU, which is much slower"
            yield Finding(Severity.NOTE, Check.CPU_SPILL, problem, f"if that is unwanted, {fix}")
    elif needs[card] > sizes[card]:
        yield Finding(Severity.ERROR, Check.MEMORY, problem, fix)
    else:
        problem += "; that leaves little for the driver"
        yield Finding(Severity.WARNING, Check.MEMORY, problem, f"if it fails to load, {fix}")


def _needless_cards(deployment: Deployment, estimate: Estimate) -> Iterator[Finding]:
    cards = [card for card, need in estimate.needs.items() if need.weights]
    total = sum(need.total for need in estimate.needs.values())
    largest = sorted((estimate.sizes.get(card, 0) for card in cards), reverse=True)
    enough = next((count for count in (1, 2) if total < _ROOMY * sum(largest[:count])), None)
    is_whole = not (estimate.context_shrinks or settings.moves_tensors(deployment.command_line()))
    if len(cards) > 2 and enough and is_whole:
        yield Finding(
            Severity.WARNING,
            Check.MANY_CARDS,
            f"it is split over {len(cards)} cards, though its {size(total)} fit on {enough}; "
            "over PCIe more cards are often slower, and no other model gets them",
            "give it a smaller group, or `groups: auto`; `llama-dealer sweep` compares groups",
        )


def _stated_vram(stated: int | None, full: Footprint, fills_card: bool) -> Iterator[Finding]:
    most = max((need.total for need in full.needs), default=0)
    if not (stated and most):
        return
    taken = "all" if fills_card else size(most)
    problem = f"it states `vram: {size(stated)}` but takes {taken} of a card"
    if most > stated:
        problem += "; a model beside it may not fit"
        yield Finding(Severity.WARNING, Check.STATED_VRAM, problem, "write `vram: auto`")
    elif stated > 2 * most + (4 << 30):
        fix = "write `vram: auto`, so that more models can share its card"
        yield Finding(Severity.NOTE, Check.STATED_VRAM, problem, fix)
