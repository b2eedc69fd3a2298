"""Reads from a command line where a model and its draft are to be kept."""

import re
from dataclasses import dataclass

from proxy.llama import flags
from proxy.llama.devices import canonical
from proxy.llama.flags import CommandLine, Flag

_AUTOMATIC_SLOTS = 4
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


def _flag(spellings: str, variable: str, takes_value: bool = True) -> Flag:
    return Flag(tuple(spellings.split()), f"LLAMA_ARG_{variable}", takes_value)


CACHE_ON_CPU = _flag("--no-kv-offload -nkvo", "NO_KV_OFFLOAD", takes_value=False)
DRAFT_CONTEXT = _flag("--ctx-size-draft -cd", "CTX_SIZE_DRAFT")
FLASH_ATTENTION = _flag("--flash-attn -fa", "FLASH_ATTN")
VERBOSE = Flag(("--verbose", "--log-verbose", "-v"), takes_value=False)


@dataclass(frozen=True)
class Role:
    """The flags that say the same things of the model and of its draft."""

    device: Flag
    layers: Flag
    overrides: Flag
    cpu_moe: Flag
    n_cpu_moe: Flag
    key_type: Flag
    value_type: Flag


MAIN = Role(
    flags.DEVICE,
    flags.GPU_LAYERS,
    flags.OVERRIDE_TENSOR,
    flags.CPU_MOE,
    flags.N_CPU_MOE,
    _flag("--cache-type-k -ctk", "CACHE_TYPE_K"),
    _flag("--cache-type-v -ctv", "CACHE_TYPE_V"),
)
DRAFT = Role(
    flags.DRAFT_DEVICE,
    _flag("--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft", "N_GPU_LAYERS_DRAFT"),
    flags.DRAFT_OVERRIDE_TENSOR,
    _flag("--spec-draft-cpu-moe -cmoed --cpu-moe-draft", "SPEC_DRAFT_CPU_MOE", takes_value=False),
    _flag(
        "--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft",
        "SPEC_DRAFT_N_CPU_MOE",
    ),
    _flag("--spec-draft-type-k -ctkd --cache-type-k-draft", "SPEC_DRAFT_CACHE_TYPE_K"),
    _flag("--spec-draft-type-v -ctvd --cache-type-v-draft", "SPEC_DRAFT_CACHE_TYPE_V"),
)


def devices(line: CommandLine, role: Role, visible: list[str]) -> list[str]:
    """The cards that a model is split over, in the command's own names and order."""
    named = [canonical(card) for card in line.items(role.device)] or visible
    if named == ["none"]:
        return []
    main = line.number(flags.MAIN_GPU) or 0
    return named[main:][:1] if line.get(flags.SPLIT_MODE) == "none" else named


def stated_shares(line: CommandLine, count: int) -> list[float] | None:
    """--tensor-split for this many cards, or None where llama.cpp divides by free memory."""
    given = re.findall(r"\d+\.?\d*|\.\d+", line.get(flags.TENSOR_SPLIT) or "")
    shares = [*map(float, given), *[0.0] * count][:count]
    return shares if any(shares) else None


def splits_tensors(line: CommandLine) -> bool:
    return line.get(flags.SPLIT_MODE) in ("tensor", "row")


def overrides(line: CommandLine, role: Role) -> list[tuple[str, str]]:
    """Patterns of tensor names, each with the place that it sends them to."""
    rules = [rule.rpartition("=") for rule in line.all_items(role.overrides)]
    found = [(pattern, canonical(place)) for pattern, _, place in rules if pattern]
    if line.has(role.cpu_moe):
        found.append((_EXPERTS, "cpu"))
    if count := line.number(role.n_cpu_moe):
        found.append((rf"blk\.({'|'.join(map(str, range(min(count, 1024))))}){_EXPERTS}", "cpu"))
    return found


def slots(line: CommandLine) -> tuple[int, bool]:
    """How many there are, and whether they share one cache."""
    stated = line.number(flags.PARALLEL) or -1
    return (stated, line.has(flags.KV_UNIFIED)) if stated > 0 else (_AUTOMATIC_SLOTS, True)


def fits_itself(line: CommandLine) -> bool:
    """Whether llama.cpp may change what the command leaves open, to fit the cards."""
    return flags.is_on(line.get(flags.FIT) or "on") and line.get(flags.SPLIT_MODE) != "tensor"


def may_spill(line: CommandLine) -> bool:
    """Fitting moves no layers once the command places any itself."""
    return (
        fits_itself(line)
        and line.get(flags.GPU_LAYERS) in (None, "auto", "-1")
        and not overrides(line, MAIN)
        and not line.has(flags.TENSOR_SPLIT)
    )
