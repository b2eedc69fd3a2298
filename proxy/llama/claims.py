"""Works out which cards a llama-server command takes, and keeps all its parts on them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from proxy.llama import flags
from proxy.llama.devices import (
    Numbering,
    canonical,
    endpoint,
    family_and_number,
    is_cpu,
    is_remote,
)
from proxy.llama.flags import CommandLine

PROJECTOR_VARIABLE = "MTMD_BACKEND_DEVICE"
# Stands for every local card. The catalog puts those in its place once it knows them all.
UNKNOWN_CARDS = "all"


@dataclass
class Claim:
    cards: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)  # to add to the command's
    warning: str | None = None  # why it takes every card, and the fix


def claim_group(
    line: CommandLine, cards: Sequence[str], split: str | None, numbering: Numbering
) -> Claim:
    """Rewrites the command to run on these cards. Raises ValueError if it reaches outside them."""
    if UNKNOWN_CARDS in cards:
        raise ValueError("`cards: all` is for `engine: other`; list the cards, or drop `groups`")
    endpoints = _distinct(endpoint(card) for card in cards if is_remote(card))
    devices = [
        _rpc_name(card, cards) if is_remote(card) else numbering.to_model(card)
        for card in cards
        if not is_cpu(card)
    ]
    if outside := {e.lower() for e in line.all_items(flags.RPC)} - set(endpoints):
        raise ValueError(f"--rpc names {min(outside)}, which is not in this group; add it there")
    if line.env.get(flags.RPC.variable or ""):
        raise ValueError(f"{flags.RPC.variable} would renumber the group's RPC cards; unset it")
    allowed = {*devices, *filter(is_cpu, cards)}
    for part, card in _side_cards(line):
        if card not in allowed:
            raise ValueError(
                f"{part} is on {card}, outside this group ({', '.join(cards) or 'no card'}); "
                "name one of the group's cards, or leave it out"
            )
    if endpoints:
        line.remove(flags.RPC)
        line.args[:0] = ["--rpc", ",".join(endpoints)]  # it must precede any use of its devices
    line.set(flags.DEVICE, ",".join(devices) or "none")
    if devices and split:
        line.set(flags.SPLIT_MODE, split)
    return Claim(_distinct(endpoint(card) for card in cards), _confine(line, devices))


def claim_pasted(
    line: CommandLine, numbering: Numbering, known_cards: Callable[[], Sequence[str]]
) -> Claim:
    """Reads the cards from the command. `known_cards` tells which families its masks apply to."""
    given = line.items(flags.DEVICE)
    side = [card for _, card in _side_cards(line)]
    claim = Claim(())
    if given:
        named = [canonical(card) for card in given if card.lower() != "none"]
        devices = [card for card in named if not is_cpu(card)]
        if devices != named or (not devices and given != ["none"]):
            line.set(flags.DEVICE, ",".join(devices) or "none")
        claim.env = _confine(line, devices)
        used = _narrowed(line, devices) + [card for card in named if is_cpu(card)]
    elif (visible := _left_by_masks(numbering, known_cards())) is not None:
        used = visible
    else:
        used = [UNKNOWN_CARDS]
        claim.warning = "it names no card; add --device (`none` for the CPU), or `groups`"

    cards = []
    for card in (*used, *side):
        if family_and_number(card)[0] != "RPC":
            if (ours := numbering.to_proxy(card)) is None:
                claim.warning = numbering.warning(card)
            cards += ours or [UNKNOWN_CARDS]
    # llama-server connects to each RPC server as it reads the flag, used or not.
    claim.cards = _distinct([*cards, *(e.lower() for e in line.all_items(flags.RPC))])
    return claim


def forbid_silent_spill(line: CommandLine) -> None:
    """Makes a model that does not fit fail, unless the user chose what goes to the CPU."""
    chosen = line.has(
        flags.GPU_LAYERS,
        flags.OVERRIDE_TENSOR,
        flags.CPU_MOE,
        flags.N_CPU_MOE,
        flags.FIT_TARGET,
        flags.FIT_CONTEXT,
    )
    if not (chosen or flags.is_on(line.get(flags.FIT) or "") or runs_on_cpu(line)):
        line.set(flags.GPU_LAYERS, "all")


def runs_on_cpu(line: CommandLine) -> bool:
    return (line.get(flags.DEVICE) or "").lower() == "none"


def _rpc_name(card: str, cards: Sequence[str]) -> str:
    """llama-server numbers every device of each server, in the order of --rpc."""

    def index(remote: str) -> int:
        return int(remote.partition("/")[2] or 0)

    earlier = 0
    for server in _distinct(map(endpoint, filter(is_remote, cards))):
        if server == endpoint(card):
            break
        earlier += 1 + max(index(other) for other in cards if endpoint(other) == server)
    return f"RPC{earlier + index(card)}"


def _left_by_masks(numbering: Numbering, known: Sequence[str]) -> list[str] | None:
    """What a command without --device sees, in its own names; None if no mask narrows that."""
    families = _distinct(family_and_number(card)[0] for card in known if not is_cpu(card))
    masked = numbering.masked_families
    if not families:
        # With no list to go by, CUDA_VISIBLE_DEVICES is taken to mean CUDA rather than ROCm.
        families = ("CUDA",) if "CUDA" in masked else tuple(masked)
    if not families or not set(families) <= set(masked):
        return None
    return [card for family in families for card in numbering.visible(family)]


def _narrowed(line: CommandLine, devices: list[str]) -> list[str]:
    """Without a split, only the main card of the list is used."""
    main = line.number(flags.MAIN_GPU) or 0
    if not devices or main < 0 or line.get(flags.SPLIT_MODE) != "none":
        return devices
    if main >= len(devices):
        raise ValueError(f"--main-gpu counts within {','.join(devices)}, from 0; remove it")
    return [devices[main]]


def _side_cards(line: CommandLine) -> list[tuple[str, str]]:
    """The cards named outside --device, each with the part of the command that names it."""
    named = [("the draft", card) for card in line.items(flags.DRAFT_DEVICE)]
    if _may_project(line):
        named += [("the projector", card) for card in line.items(flags.PROJECTOR_DEVICE)]
        named.append(("the projector", line.env.get(PROJECTOR_VARIABLE, "")))
    for flag in (flags.OVERRIDE_TENSOR, flags.DRAFT_OVERRIDE_TENSOR):
        rules = line.all_items(flag)
        named += [(flag.spellings[0], rule.rpartition("=")[2]) for rule in rules if "=" in rule]
    return [(part, canonical(card)) for part, card in named if _is_card(card)]


def _confine(line: CommandLine, devices: list[str]) -> dict[str, str]:
    """Left alone, llama.cpp spreads a draft over every card and puts a projector on the first."""
    if not devices and line.get(flags.SPLIT_MODE) in ("none", "tensor"):
        line.set(flags.SPLIT_MODE, "layer")  # the other modes fail to load without a card
    used = _narrowed(line, devices)
    if own := line.items(flags.DRAFT_DEVICE):
        if any(map(is_cpu, own)):
            line.set(flags.DRAFT_DEVICE, ",".join(c for c in own if not is_cpu(c)) or "none")
    elif _may_draft(line):
        line.set(flags.DRAFT_DEVICE, ",".join(devices) or "none")

    if not _may_project(line):
        return {}
    chosen = line.get(flags.PROJECTOR_DEVICE) or line.env.get(PROJECTOR_VARIABLE, "")
    on_cpu = is_cpu(chosen) or chosen.lower() in ("cpu", "none")
    if _is_card(chosen) and not on_cpu:
        return {}
    if devices and not on_cpu:
        # An unknown name in the variable would also mean the first card.
        return {PROJECTOR_VARIABLE: used[0]}
    line.remove(flags.PROJECTOR_OFFLOAD, flags.PROJECTOR_DEVICE)
    line.set(flags.NO_PROJECTOR_OFFLOAD)
    return {}


def _may_draft(line: CommandLine) -> bool:
    downloads = line.has(flags.HF_REPO) and "draft" in (line.get(flags.SPEC_TYPE) or "")
    return (
        downloads
        or line.has(flags.DRAFT_MODEL, flags.DRAFT_HF_REPO)
        or any(re.fullmatch(r"--fim-.*-spec", word) for word in line.args)
    )


def _may_project(line: CommandLine) -> bool:
    return line.has(flags.PROJECTOR, flags.PROJECTOR_URL, flags.HF_REPO) or any(
        re.fullmatch(r"--vision-.*-default", word) for word in line.args
    )


def _is_card(name: str) -> bool:
    return family_and_number(name)[1] is not None


def _distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
