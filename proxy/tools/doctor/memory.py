"""Holds a command's estimate against its cards."""

import math
from collections.abc import Iterator, Mapping

from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.tools.doctor import options
from proxy.tools.doctor.estimate import Estimate, Files, estimate
from proxy.tools.doctor.findings import Check, Finding, Severity, size

_LEAST_FITTED_CONTEXT = 4096
_TIGHT = 0.97  # beyond this part of a card, the compute buffers hardly fit
_ROOMY = 0.85  # up to this part, advice to use fewer cards or more layers is safe


class MemoryCheck:
    def __init__(self, line: CommandLine, files: Files, sizes: Mapping[str, int]) -> None:
        self._line = line
        self._files = files
        self._sizes = sizes
        trained = files.model.header.context_length if files.model else None
        context = line.number(flags.CONTEXT) or trained or 0
        self.wanted = self.least = estimate(line, files, sizes, context)
        # With no context stated, llama.cpp shortens the model's own until it fits.
        shrinks = options.fits_itself(line) and not line.has(flags.CONTEXT)
        if shrinks and self.wanted and self._fuller_than(_TIGHT, self.wanted):
            least = line.number(flags.FIT_CONTEXT) or _LEAST_FITTED_CONTEXT
            self.least = estimate(line, files, sizes, min(least, context))

    def findings(self, stated_vram: int | None) -> Iterator[Finding]:
        if self.wanted and self.least:
            yield from self._too_large(self.least)
            yield from self._needless_offload(self.wanted)
            yield from self._needless_cards(self.wanted)
            if stated_vram:
                yield from self._contradicted(self.wanted, stated_vram)

    def _fuller_than(self, part: float, needs: Estimate) -> list[str]:
        return [c for c, n in needs.cards.items() if n.total > part * self._sizes.get(c, math.inf)]

    def _too_large(self, needs: Estimate) -> Iterator[Finding]:
        over = self._fuller_than(1, needs)
        cards = over or self._fuller_than(_TIGHT, needs)
        # With unified memory, CUDA and ROCm page what does not fit.
        if not cards or "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in self._line.env:
            return
        amounts = "; ".join(
            f"{size(needs.cards[card].total)} on {card}, which has {size(self._sizes[card])}"
            for card in cards
        )
        problem = f"at a context of {needs.context} it needs at least {amounts}"
        room = sum(self._sizes.get(card, 0) for card in needs.cards)
        if needs.total < _ROOMY * room:
            fix = "move layers to the emptier cards with --tensor-split"
        elif needs.total - sum(need.cache for need in needs.cards.values()) < _ROOMY * room:
            fix = "lower --ctx-size, quantise the cache (-ctk q8_0 -ctv q8_0), or add a card"
        else:
            fix = "add a card, take a smaller quantisation, or offload with --n-cpu-moe or -ngl N"
        if options.may_spill(self._line):
            if needs.total > _TIGHT * room:  # otherwise fitting only moves layers between cards
                problem += ", so fitting will move layers to the CPU, which is much slower"
                yield Finding(
                    Severity.NOTE, Check.CPU_SPILL, problem, f"if that is unwanted, {fix}"
                )
        elif over:
            yield Finding(Severity.ERROR, Check.MEMORY, problem, fix)
        else:
            problem += "; that leaves little for the compute buffers"
            yield Finding(Severity.WARNING, Check.MEMORY, problem, f"if it fails to load, {fix}")

    def _needless_offload(self, needs: Estimate) -> Iterator[Finding]:
        layers = self._line.number(flags.GPU_LAYERS)
        if not (needs.on_cpu and layers and needs.cache_known):
            return
        line = CommandLine(self._line.argv, self._line.env)
        line.set(flags.GPU_LAYERS, "all")
        whole = estimate(line, self._files, self._sizes, needs.context)
        if whole and whole.on_cpu < needs.on_cpu and self._has_room(whole):
            yield Finding(
                Severity.NOTE,
                Check.CPU_SPILL,
                f"-ngl {layers} leaves layers on the CPU, though all of them would fit",
                "unless the memory is meant for something else, write -ngl all",
            )

    def _has_room(self, needs: Estimate) -> bool:
        return needs.cards.keys() <= self._sizes.keys() and not self._fuller_than(_ROOMY, needs)

    def _needless_cards(self, needs: Estimate) -> Iterator[Finding]:
        cards = [card for card, need in needs.cards.items() if need.weights]
        if len(cards) <= 2 or needs.on_cpu or not needs.cache_known:
            return
        largest = sorted((self._sizes.get(card, 0) for card in cards), reverse=True)
        for count, words in ((1, "one card"), (2, "two cards")):
            if needs.total < _ROOMY * sum(largest[:count]):
                yield Finding(
                    Severity.WARNING,
                    Check.MANY_CARDS,
                    f"it is split over {len(cards)} cards, though its {size(needs.total)} fit on "
                    f"{words}; over PCIe more cards are often slower, and no other model gets them",
                    "give it a smaller group; `llama-dealer sweep` compares groups",
                )
                return

    def _contradicted(self, needs: Estimate, stated: int) -> Iterator[Finding]:
        taken = [min(n.total, self._sizes.get(c, math.inf)) for c, n in needs.cards.items()]
        most = max(taken, default=0)
        if most > stated:
            yield Finding(
                Severity.WARNING,
                Check.STATED_VRAM,
                f"it states `vram: {size(stated)}` but takes up to {size(most)} of a card before "
                f"compute buffers, at a context of {needs.context}; a model beside it may not fit",
                "raise `vram` to what the card shows with it loaded, or set a lower --ctx-size",
            )
        elif needs.cache_known and most and stated > 2 * most + (4 << 30):
            yield Finding(
                Severity.NOTE,
                Check.STATED_VRAM,
                f"it states `vram: {size(stated)}` but takes {size(most)} and its compute buffers",
                "lower `vram`, so that more models can share its card",
            )
