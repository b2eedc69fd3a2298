"""Reads a model's weights into the page cache before its load begins."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from proxy.catalog.models import Deployment
from proxy.concurrency import first_of, in_thread
from proxy.llama.settings import uses_direct_io
from proxy.process import procfs
from proxy.scheduler.view import Phase, View

_IDLE_SECONDS = 5
_LOAD_POLL_SECONDS = 0.1
_PIECE = 32 << 20
_MEMORY_LEFT_ALONE = 1 << 30


async def prefetch(deployment: Deployment, is_loading: Callable[[], bool] = lambda: False) -> None:
    """Read as much as fits in free memory. Cancel it when the model's own load begins.

    It pauses while another model `is_loading`, whose clients would get only half of the disk.
    """
    if not deployment.is_llama or uses_direct_io(line := deployment.command_line()):
        return
    with contextlib.suppress(OSError):
        total = 0
        for path in line.weight_files():
            offset = 0
            while True:
                while is_loading():
                    await asyncio.sleep(_LOAD_POLL_SECONDS)
                # A load may have used up memory meanwhile. What has been read counts as spare.
                if total + _PIECE >= _spare_memory():
                    return
                if not (count := await in_thread(_read_piece, path, offset)):
                    break
                offset, total = offset + count, total + count


def _read_piece(path: Path, offset: int) -> int:
    with path.open("rb") as weights, Path(os.devnull).open("wb") as nowhere:
        return os.sendfile(nowhere.fileno(), weights.fileno(), offset, _PIECE)


def _spare_memory() -> int:
    """Return the available memory, less mapped pages: those may be a CPU model's weights."""
    memory = procfs.system_memory()
    return memory["MemAvailable"] - memory["Mapped"] - _MEMORY_LEFT_ALONE


async def keep_next_model_cached(
    view: Callable[[], View], deployment_of: Callable[[str, str], Deployment]
) -> None:
    """While the box is idle, read the weights of the model that is likeliest to be loaded next."""

    async def wait_until_busy() -> None:
        while _is_idle(view()):
            await asyncio.sleep(_IDLE_SECONDS / 5)

    done: object = None
    while True:
        await asyncio.sleep(_IDLE_SECONDS)
        now = view()
        # Any load since the last read may have pushed those weights out again.
        wanted = now.likeliest_next, tuple(now.backends)
        if now.likeliest_next and wanted != done and _is_idle(now):
            await first_of(prefetch(deployment_of(*now.likeliest_next)), wait_until_busy())
            done = wanted if _is_idle(view()) else None


def _is_idle(view: View) -> bool:
    """Return whether nothing waits, loads or replies. A hold's program gets the disk too."""
    is_at_work = any(b.replies or b.phase is not Phase.READY for b in view.backends.values())
    return not (is_at_work or view.holds or any(model.wait for model in view.models.values()))
