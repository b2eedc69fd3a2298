"""The least memory that a command takes on each card. Compute buffers come on top."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from proxy.llama import flags
from proxy.llama.claims import PROJECTOR_VARIABLE
from proxy.llama.devices import canonical
from proxy.llama.flags import CommandLine
from proxy.tools.doctor import options
from proxy.tools.doctor.cache import layer_caches
from proxy.tools.doctor.options import DRAFT, MAIN, Role
from proxy.tools.doctor.weights import Weights

Shares = Mapping[str, float]  # the part of something that each card holds; empty for the CPU


@dataclass(frozen=True)
class Files:
    model: Weights | None = None  # None where it is missing, or yet to be downloaded
    draft: Weights | None = None
    projector: Weights | None = None


@dataclass
class Need:
    weights: float = 0
    cache: float = 0
    extras: float = 0  # the draft with its cache, and the projector
    read_per_token: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.cache + self.extras


@dataclass(frozen=True)
class Estimate:
    cards: dict[str, Need]  # by the command's own names
    context: int
    cache_known: bool
    on_cpu: float  # bytes of weights, apart from the embeddings, which always are

    @property
    def total(self) -> float:
        return sum(need.total for need in self.cards.values())


class Placement:
    """Deals layers to cards as llama.cpp does. The output counts as one more layer."""

    def __init__(
        self, line: CommandLine, role: Role, layers: int, sizes: Mapping[str, int]
    ) -> None:
        """Raises LookupError if the split depends on a card of unknown size."""
        self.cards = options.devices(line, role, list(sizes))
        count = len(self.cards)
        shares = options.stated_shares(line, count) or [
            float(sizes[card]) if count > 1 else 1 for card in self.cards
        ]
        self._bounds = [bound / sum(shares) for bound in accumulate(shares)]
        self._spread = {c: s / sum(shares) for c, s in zip(self.cards, shares, strict=True) if s}
        self._by_tensor = options.splits_tensors(line)
        stated = line.number(role.layers)
        self._count = layers + 1 if stated is None or stated < 0 else min(stated, layers + 1)
        self._first = layers + 1 - self._count
        self._overrides = [(re.compile(p), to) for p, to in options.overrides(line, role)]

    def of_layer(self, layer: int) -> Shares:
        if not self.cards or not 0 <= layer - self._first < self._count:
            return {}
        if self._by_tensor:
            return self._spread
        return {self.cards[bisect_right(self._bounds, (layer - self._first) / self._count)]: 1}

    def of_tensor(self, name: str, of_its_layer: Shares) -> Shares:
        for pattern, place in self._overrides:
            if pattern.search(name):
                return {place: 1} if place in self.cards else {}
        return of_its_layer


def estimate(
    line: CommandLine, files: Files, sizes: Mapping[str, int], context: int
) -> Estimate | None:
    """`sizes` has the cards that the command sees. None if there is no telling."""
    if files.model is None or not files.model.header.block_count:
        return None
    try:
        main = _of_model(line, MAIN, files.model, sizes, context)
        if files.draft:
            draft_context = line.number(options.DRAFT_CONTEXT) or context
            draft = _of_model(line, DRAFT, files.draft, sizes, draft_context)
            # A draft that is only a head on the model has no cache of the usual kind.
            whole = files.draft.output_tensor and not is_head(line)
            for card, need in draft.cards.items():
                main.cards.setdefault(card, Need()).extras += need.total if whole else need.weights
    except (LookupError, re.error):
        return None
    if files.projector and not line.has(flags.NO_PROJECTOR_OFFLOAD):
        named = line.get(flags.PROJECTOR_DEVICE) or line.env.get(PROJECTOR_VARIABLE)
        if (card := canonical(named or next(iter(sizes), ""))) in sizes:
            main.cards.setdefault(card, Need()).extras += sum(files.projector.tensor_bytes.values())
    return main


def is_head(line: CommandLine) -> bool:
    """Whether the draft works on the model's inner state, rather than being a model itself."""
    kinds = line.items(flags.SPEC_TYPE)
    return any(kind.startswith("draft-") and kind != "draft-simple" for kind in kinds)


def _of_model(
    line: CommandLine, role: Role, weights: Weights, sizes: Mapping[str, int], context: int
) -> Estimate:
    last = weights.header.block_count or 0
    placement = Placement(line, role, last, sizes)
    predicts = "draft-mtp" in line.items(flags.SPEC_TYPE)
    layers = {n: names for n, names in weights.layers.items() if n < weights.own_layers or predicts}
    if weights.output_tensor:
        layers[last] = {weights.output_tensor: "output"}
    cards: dict[str, Need] = defaultdict(Need)
    on_cpu, active_experts = 0, weights.active_experts
    for layer, tensors in layers.items():
        home = placement.of_layer(layer)
        for name, part in tensors.items():
            amount = weights.tensor_bytes[name]
            shares = placement.of_tensor(name, home)
            on_cpu += 0 if shares else amount
            active = active_experts if part.endswith("exps") else 1
            for card, share in shares.items():
                cards[card].weights += amount * share
                cards[card].read_per_token += amount * share * active
    caches = layer_caches(weights, line, role, context)
    for layer, cache in (caches or {}).items():
        for card, share in placement.of_layer(layer).items():
            cards[card].cache += cache * share
    ordered = {card: cards[card] for card in placement.cards if card in cards}
    return Estimate(ordered, context, caches is not None, on_cpu)
