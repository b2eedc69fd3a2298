"""Reads a model's weights into the page cache while its cards are still taken."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from proxy.catalog.models import Deployment
from proxy.llama import flags

_PIECE = 32 << 20
_MEMORY_LEFT_ALONE = 1 << 30


async def prefetch(deployment: Deployment, still_waiting: Callable[[], bool]) -> None:
    """Stops when the load begins, since two readers would make a disk seek between them."""
    if not deployment.is_llama or (line := deployment.command_line()).has(flags.DIRECT_IO):
        return
    with contextlib.suppress(OSError):
        budget = _spare_memory()
        for path in line.weight_files():
            offset = 0
            while budget > _PIECE and still_waiting():
                if not (count := await asyncio.to_thread(_read, path, offset)):
                    break
                offset, budget = offset + count, budget - count


def _read(path: Path, offset: int) -> int:
    with path.open("rb") as weights, Path(os.devnull).open("wb") as nowhere:
        return os.sendfile(nowhere.fileno(), weights.fileno(), offset, _PIECE)


def _spare_memory() -> int:
    """Mapped pages count as available, but may be the weights of a model that runs on the CPU."""
    kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text("ascii")))
    return (int(kib["MemAvailable"]) - int(kib["Mapped"])) * 1024 - _MEMORY_LEFT_ALONE
