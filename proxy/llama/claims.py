"""Works out which cards a llama-server command takes, and keeps all its parts on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from proxy.llama import flags, settings
from proxy.llama.devices import (
    ALL_CARDS,
    Numbering,
    canonical,
    endpoint,
    family_and_number,
    is_cpu,
    is_rpc,
)
from proxy.llama.flags import CommandLine, Problem
from proxy.llama.help import Help

# The flags that decide a command's cards, files and address.
_READ = (
    flags.DEVICE,
    *flags.PART_DEVICES,
    flags.RPC,
    flags.SPLIT_MODE,
    flags.MAIN_GPU,
    flags.MODEL,
    flags.DRAFT_MODEL,
    flags.PROJECTOR,
    *flags.OWNED,
)
_READ_BY_SPELLING = {spelling: flag for flag in _READ for spelling in flag.spellings}


@dataclass
class Claim:
    """The cards that a command takes. ALL_CARDS stays among them until the catalog resolves it."""

    cards: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)  # to add to the command's
    warning: Problem | None = None  # why it takes every card


def check_readable(line: CommandLine) -> None:
    """Raise ValueError, with the fix, if the proxy would misread a command's cards or address."""
    if any(line.has(flag) and not line.ini_values(flag) for flag in flags.ROUTER):
        raise ValueError(
            "this starts llama.cpp's own router; give each model its own cmd with --model, "
            "or convert the preset file with `llama-dealer import`"
        )
    if line.env_words.clears_all:
        raise ValueError("`env -i` would drop the variables that the proxy sets; use `env -u NAME`")
    if line.has(flags.CONNECT):
        raise ValueError("--connect would open the server to clients past the proxy; remove it")
    for word in line.args:
        name, equals, _ = word.partition("=")
        if word.startswith(("\N{EN DASH}", "\N{EM DASH}")):
            raise ValueError(f"{name} starts with a typographic dash; type - or -- instead")
        if flag := _READ_BY_SPELLING.get(flags.spelling(name)):
            if equals:
                raise ValueError(f"llama-server does not take {name}=VALUE; use a space for the =")
            if line.lacks_value(flag):
                raise ValueError(f"{name} has no value; give it one, or remove it")


def claim_group(
    line: CommandLine,
    cards: Sequence[str],
    split: str | None,
    numbering: Numbering,
    help: Help | None,
) -> Claim:
    """Rewrite the command to run on these cards. Raises ValueError if it reaches outside them."""
    if ALL_CARDS in cards:
        raise ValueError("`cards: all` is for `engine: other`; list the cards, or drop `groups`")
    endpoints = _distinct(endpoint(card) for card in cards if is_rpc(card))
    devices = [
        _rpc_name(card, cards) if is_rpc(card) else numbering.to_model(card)
        for card in cards
        if not is_cpu(card)
    ]
    if line.ini_values(flags.RPC):
        raise ValueError(
            "`rpc` in llama.cpp's config.ini would add to the group's cards; remove it"
        )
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
    return Claim(_distinct(endpoint(card) for card in cards), _confine(line, devices, help))


def claim_pasted(
    line: CommandLine, numbering: Numbering, known_cards: Sequence[str], help: Help | None
) -> Claim:
    """Read the cards from the command. `known_cards` tells which families its masks apply to."""
    given = line.items(flags.DEVICE)
    side = [card for _, card in _side_cards(line)]
    claim = Claim(())
    if given:
        named = [canonical(card) for card in given if card.lower() != "none"]
        devices = [card for card in named if not is_cpu(card)]
        if devices != named or (not devices and given != ["none"]) or line.ini:
            line.set(flags.DEVICE, ",".join(devices) or "none")
        claim.env = _confine(line, devices, help)
        used = settings.cards_in_use(line, devices) + [card for card in named if is_cpu(card)]
    elif (visible := _left_by_masks(numbering, known_cards)) is not None:
        used = visible
    else:
        used = [ALL_CARDS]
        claim.warning = Problem(
            "it names no card", "add --device (`none` for the CPU), or `groups`"
        )

    cards = []
    for card in (*used, *side):
        if family_and_number(card)[0] != "RPC":
            if (ours := numbering.to_proxy(card)) is None:
                claim.warning = numbering.warning(card)
            cards += ours or [ALL_CARDS]
    # llama-server connects to each RPC server as it reads the flag, used or not.
    claim.cards = _distinct([*cards, *(e.lower() for e in line.all_items(flags.RPC))])
    return claim


def forbid_silent_spill(line: CommandLine, help: Help | None) -> None:
    """Make a model that does not fit fail to load, unless the user chose what goes to the CPU."""
    if not (settings.chooses_offload(line) or settings.runs_on_cpu(line)):
        takes_all = help is None or help.says(flags.GPU_LAYERS, "'all'")
        line.set(flags.GPU_LAYERS, "all" if takes_all else "999")


def _rpc_name(card: str, cards: Sequence[str]) -> str:
    """Return RPC0, RPC1...: llama-server numbers the devices of all servers in --rpc's order."""

    def index(rpc_card: str) -> int:
        return int(rpc_card.partition("/")[2] or 0)

    earlier = 0
    for server in _distinct(map(endpoint, filter(is_rpc, cards))):
        if server == endpoint(card):
            break
        earlier += 1 + max(index(other) for other in cards if endpoint(other) == server)
    return f"RPC{earlier + index(card)}"


def _left_by_masks(numbering: Numbering, known: Sequence[str]) -> list[str] | None:
    """Return what a command without --device sees, in its own names; None if it has no mask."""
    families = _distinct(family_and_number(card)[0] for card in known if not is_cpu(card))
    masked = numbering.masked_families
    if not families:
        # With no list to go by, CUDA_VISIBLE_DEVICES is taken to mean CUDA rather than ROCm.
        families = ("CUDA",) if "CUDA" in masked else tuple(masked)
    if not families or not set(families) <= set(masked):
        return None
    return [card for family in families for card in numbering.visible(family)]


def _side_cards(line: CommandLine) -> list[tuple[str, str]]:
    """Return the cards named outside --device, each with the part of the command that names it."""
    named = [
        (part, card)
        for flag, part in flags.PART_DEVICES.items()
        if flag is not flags.PROJECTOR_DEVICE or settings.may_load_projector(line)
        for card in line.items(flag)
    ]
    for flag in flags.TENSOR_RULES:
        rules = line.all_items(flag)
        named += [(flag.spellings[0], rule.rpartition("=")[2]) for rule in rules if "=" in rule]
    return [(part, canonical(card)) for part, card in named if _is_card(card)]


def _confine(line: CommandLine, devices: list[str], help: Help | None) -> dict[str, str]:
    """Keep the draft and the projector on the model's devices. Return the variables to add.

    Left alone, build 9222 spreads a draft over every card and puts a projector on the first.
    """
    # Build 9222 does not read config.ini either, so what the claim rests on is written out.
    for flag in (flags.SPLIT_MODE, flags.MAIN_GPU, flags.DRAFT_DEVICE):
        if line.ini_values(flag):
            line.set(flag, line.values(flag)[-1])
    if not devices and line.get(flags.SPLIT_MODE) in ("none", "tensor"):
        line.set(flags.SPLIT_MODE, "layer")  # the other modes fail to load without a card
    used = settings.cards_in_use(line, devices)
    if own := line.items(flags.DRAFT_DEVICE):
        if any(map(is_cpu, own)):
            line.set(flags.DRAFT_DEVICE, ",".join(c for c in own if not is_cpu(c)) or "none")
    elif settings.may_load_draft(line):
        line.set(flags.DRAFT_DEVICE, ",".join(devices) or "none")
    return _confine_projector(line, used, help) if settings.may_load_projector(line) else {}


def _confine_projector(line: CommandLine, used: list[str], help: Help | None) -> dict[str, str]:
    """Put the projector on the card that the command chose, or else on the model's first."""
    card = line.get(flags.PROJECTOR_DEVICE) or ""
    if line.is_written(flags.PROJECTOR_DEVICE) and _is_card(card) and not is_cpu(card):
        return {}
    if not _is_card(card) and card.lower() not in ("cpu", "none"):
        card = used[0] if used else "none"
    if _is_card(card) and not is_cpu(card):
        # The variable works on every build, with one exception: a build that has --mmproj-device
        # checks it before --rpc has added any card.
        if family_and_number(card)[0] != "RPC" or (help and not help.knows(flags.PROJECTOR_DEVICE)):
            return {flags.PROJECTOR_VARIABLE: card}
        if help:
            line.set(flags.PROJECTOR_DEVICE, card)
            return _without_projector_variable(line)
    line.remove(flags.PROJECTOR_OFFLOAD, flags.PROJECTOR_DEVICE)
    line.set(flags.NO_PROJECTOR_OFFLOAD)
    return _without_projector_variable(line)


def _without_projector_variable(line: CommandLine) -> dict[str, str]:
    """Replace an inherited value, since today's llama.cpp stops at a name that it does not know."""
    return {flags.PROJECTOR_VARIABLE: "none"} if flags.PROJECTOR_VARIABLE in line.env else {}


def _is_card(name: str) -> bool:
    return family_and_number(name)[1] is not None


def _distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
