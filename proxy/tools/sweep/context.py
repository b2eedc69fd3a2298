"""Searches for the largest context that fits."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from proxy.catalog.models import Deployment
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.gguf import read_header

STEP = 256  # llama.cpp pads a context to this
_PRECISION = 0.02


@dataclass(frozen=True)
class Boundary:
    fits: int  # 0 if none does
    fails: int | None  # None if the limit itself fits
    cause: str = ""


def trained_context(deployment: Deployment) -> int:
    """The most that is of use: the model's own length, for each slot that has its own cache."""
    line = deployment.command_line()
    header = next(map(read_header, line.weight_files(flags.MODEL)), None)
    if not (header and header.context_length):
        raise DealerError("the model's own context length is unknown; write --max-context TOKENS")
    slots = 1 if line.has(flags.KV_UNIFIED) else max(1, line.number(flags.PARALLEL) or 1)
    return header.context_length * slots


async def largest_context(limit: int, obstacle: Callable[[int], Awaitable[str | None]]) -> Boundary:
    """`obstacle` says why a size does not fit. The answer is within 2%, or one step."""
    if not (cause := await obstacle(limit)):
        return Boundary(limit, None)
    fits, fails = 0, limit
    while fails - fits > max(STEP, fits * _PRECISION):
        size = max(fits + STEP, (fits + fails) // 2 // STEP * STEP)
        if found := await obstacle(size):
            fails, cause = size, found
        else:
            fits = size
    return Boundary(fits, fails, cause)
