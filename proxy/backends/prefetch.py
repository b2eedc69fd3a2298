"""Reads a model's weights into the page cache while its cards are still taken."""

import contextlib
import os
from pathlib import Path

from proxy.catalog.models import Deployment
from proxy.concurrency import in_thread
from proxy.llama.settings import uses_direct_io
from proxy.process import procfs

_PIECE = 32 << 20
_MEMORY_LEFT_ALONE = 1 << 30


async def prefetch(deployment: Deployment) -> None:
    """Read as much as fits in free memory. Cancel it when a load begins, or the disk would seek."""
    if not deployment.is_llama or uses_direct_io(line := deployment.command_line()):
        return
    with contextlib.suppress(OSError):
        budget = _spare_memory()
        for path in line.weight_files():
            offset = 0
            while budget > _PIECE and (count := await in_thread(_read_piece, path, offset)):
                offset, budget = offset + count, budget - count


def _read_piece(path: Path, offset: int) -> int:
    with path.open("rb") as weights, Path(os.devnull).open("wb") as nowhere:
        return os.sendfile(nowhere.fileno(), weights.fileno(), offset, _PIECE)


def _spare_memory() -> int:
    """Return the available memory, less mapped pages: those may be a CPU model's weights."""
    memory = procfs.system_memory()
    return memory["MemAvailable"] - memory["Mapped"] - _MEMORY_LEFT_ALONE
