"""What a command's flags amount to, by llama.cpp's own rules and defaults.

These answers are for use before a load. Once a server runs, its /props is the authority.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.llama.help import Help

CONTEXT_STEP = 256  # llama.cpp rounds a context up to a multiple of this
LEAST_FITTED_CONTEXT = 4096  # the default of --fit-ctx
_AUTOMATIC_SLOTS = 4
_DEFAULT_MICROBATCH = 512
_DEFAULT_RAM_CACHE_MIB = 8192


@dataclass(frozen=True)
class Slots:
    """How many requests a server works on at once."""

    count: int
    unified: bool  # they share one KV cache; otherwise each has an equal part of the context


class Context(NamedTuple):
    """The tokens that one request may use."""

    tokens: int
    warning: str | None = None  # why a load may give another number


def slots(line: CommandLine) -> Slots:
    """Return the slots. Without --parallel they are unified, even under --no-kv-unified."""
    stated = line.number(flags.PARALLEL) or -1
    if stated < 0:
        return Slots(_AUTOMATIC_SLOTS, unified=True)
    return Slots(stated, line.has(flags.KV_UNIFIED))


def padded(tokens: int) -> int:
    return math.ceil(tokens / CONTEXT_STEP) * CONTEXT_STEP


def context_per_slot(
    line: CommandLine, trained: int | None, help: Help | None = None
) -> Context | None:
    """Return a slot's context, or None if it is unknown. `trained` is the GGUF file's length.

    Where builds differ and there is no `help` to tell which this is, the smaller answer is given.
    """
    # Build 9222 divides the trained length among the slots, and never exceeds it. Builds that have
    # --kv-unified-per-slot give it to each slot, as part of fitting, and extend it under YaRN.
    is_recent = help is not None and help.knows(flags.KV_PER_SLOT)
    overrides = ",".join(line.values(flags.OVERRIDE_KV))
    if overridden := re.search(r"\w\.context_length=int:(\d+)", overrides):
        trained = int(overridden[1])
    count = slots(line).count
    parts = 1 if slots(line).unified else count
    asked, per_slot = line.number(flags.CONTEXT), line.number(flags.KV_PER_SLOT)
    if asked is None and per_slot:
        asked = count * per_slot
    if asked:
        whole = asked
    elif not trained:
        return None
    elif is_recent and fits_itself(line):
        whole = trained * parts
    else:
        whole = trained
    tokens = padded(padded(whole) // parts)
    tokens = min(tokens, per_slot or tokens)
    limit = (is_recent and _yarn_context(line)) or trained
    if limit and tokens > limit:
        may_be_more = limit == trained and line.has(flags.ROPE_SCALE, flags.ROPE_FREQUENCY_SCALE)
        return Context(limit, "recent builds allow more with YaRN scaling" if may_be_more else None)
    if asked is None and fits_itself(line) and not runs_on_cpu(line):
        return Context(tokens, "without --ctx-size, llama.cpp lowers it until the model fits")
    return Context(tokens, None if trained else "the model may have been trained for less")


def _yarn_context(line: CommandLine) -> int | None:
    """Return the length that YaRN scaling gives a model, if the command states it in full."""
    original, scale = line.number(flags.YARN_CONTEXT), line.get(flags.ROPE_SCALE) or ""
    if (
        line.get(flags.ROPE_SCALING) == "yarn"
        and original
        and re.fullmatch(r"\d{1,4}(\.\d+)?", scale)
    ):
        return int(original * float(scale))
    return None


def cards_in_use(line: CommandLine, devices: Sequence[str]) -> list[str]:
    """Return those of the command's devices that hold the model: without a split, the main one.

    Raises ValueError if --main-gpu lies outside them.
    """
    main = line.number(flags.MAIN_GPU) or 0
    if not devices or main < 0 or line.get(flags.SPLIT_MODE) != "none":
        return list(devices)
    if main >= len(devices):
        raise ValueError(f"--main-gpu counts within {','.join(devices)}, from 0; remove it")
    return [devices[main]]


def runs_on_cpu(line: CommandLine) -> bool:
    return (line.get(flags.DEVICE) or "").lower() == "none"


def fits_itself(line: CommandLine) -> bool:
    """Return whether llama.cpp may change what the command leaves open, to fit the cards."""
    return flags.is_on(line.get(flags.FIT) or "on") and line.get(flags.SPLIT_MODE) != "tensor"


def chooses_offload(line: CommandLine) -> bool:
    """Return whether the command says itself what may stay on the CPU."""
    return flags.is_on(line.get(flags.FIT) or "") or line.has(
        flags.GPU_LAYERS,
        flags.OVERRIDE_TENSOR,
        flags.CPU_MOE,
        flags.N_CPU_MOE,
        flags.N_CPU_FFN,
        flags.FIT_TARGET,
        flags.FIT_CONTEXT,
    )


def microbatch(line: CommandLine) -> int:
    return line.number(flags.MICROBATCH) or _DEFAULT_MICROBATCH


def ram_cache_bytes(line: CommandLine) -> float:
    """Return how much of its idle conversations the server keeps in RAM; infinite for -1."""
    stated = line.number(flags.CACHE_RAM)
    mib = _DEFAULT_RAM_CACHE_MIB if stated is None else stated
    return math.inf if mib < 0 else mib << 20


def uses_direct_io(line: CommandLine) -> bool:
    """Return whether weights are read past the page cache, which makes prefetching useless."""
    return line.get(flags.LOAD_MODE) == "dio" or line.has(flags.DIRECT_IO)


def has_model(line: CommandLine) -> bool:
    """Return whether the command names a model. Without one, llama-server becomes a router."""
    sources = (flags.MODEL, flags.HF_REPO, flags.MODEL_URL, flags.DOCKER_REPO)
    return any(map(line.get, sources)) or bool(line.model_preset)


def has_draft(line: CommandLine) -> bool:
    """Return whether a draft model or the model's own MTP heads propose tokens."""
    return may_load_draft(line) or "draft" in ",".join(line.values(flags.SPEC_TYPE))


def may_load_draft(line: CommandLine) -> bool:
    """Return whether a second model may be loaded as the draft. A download can bring one."""
    downloads = line.has(flags.HF_REPO) and "draft" in ",".join(line.values(flags.SPEC_TYPE))
    named = line.has(flags.DRAFT_MODEL, flags.DRAFT_HF_REPO)
    return downloads or named or line.model_preset.endswith("-spec")


def may_load_projector(line: CommandLine) -> bool:
    """Return whether a projector for images or audio may be loaded. A download can bring one."""
    named = line.has(flags.PROJECTOR, flags.PROJECTOR_URL, flags.HF_REPO)
    return named or line.model_preset.startswith("--vision-")


def listens_on_socket(help: Help | None) -> bool:
    """Return whether a binary can bind a Unix socket. One that cannot be asked is taken to."""
    return help is None or help.says(flags.HOST, ".sock")


def moves_tensors(line: CommandLine) -> bool:
    """Return whether the command keeps single tensors, such as experts, apart from their layers."""
    return line.has(flags.OVERRIDE_TENSOR, flags.CPU_MOE, flags.N_CPU_MOE, flags.N_CPU_FFN)


def may_spill(line: CommandLine) -> bool:
    """Return whether --fit may move layers to the CPU. It does not if the command places any."""
    places_layers = line.get(flags.GPU_LAYERS) not in (None, "auto", "-1")
    return fits_itself(line) and not (
        places_layers or moves_tensors(line) or line.has(flags.TENSOR_SPLIT) or runs_on_cpu(line)
    )


def least_context(line: CommandLine) -> int | None:
    """Return the whole context down to which --fit may shorten it, or None if it may not."""
    if line.has(flags.CONTEXT, flags.KV_PER_SLOT) or not fits_itself(line):
        return None
    parts = 1 if slots(line).unified else slots(line).count
    return (line.number(flags.FIT_CONTEXT) or LEAST_FITTED_CONTEXT) * parts


def stated_split(line: CommandLine, count: int) -> list[float] | None:
    """Return --tensor-split for this many cards, or None if llama.cpp divides by free memory."""
    given = re.findall(r"\d+\.?\d*|\.\d+", line.get(flags.TENSOR_SPLIT) or "")
    shares = [*map(float, given), *[0.0] * count][:count]
    return shares if any(shares) else None
