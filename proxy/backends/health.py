"""Notices when a loaded server dies or hangs."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from proxy.backends.server import Server
from proxy.config.schema import Timeouts
from proxy.errors import BackendError


async def wait_for_trouble(
    server: Server,
    health_path: str,
    timeouts: Callable[[], Timeouts],
    is_busy: Callable[[], bool],
) -> str:
    """Returns what went wrong, in words that follow the model's name."""
    watches = [
        asyncio.create_task(_death(server)),
        asyncio.create_task(_silence(server, health_path, timeouts, is_busy)),
    ]
    if server.is_llama:
        watches.append(asyncio.create_task(_stuck_batch(server, timeouts, is_busy)))
    try:
        return await next(asyncio.as_completed(watches))
    finally:
        for watch in watches:
            watch.cancel()


async def _death(server: Server) -> str:
    return f"crashed ({await server.ended()})"


async def _silence(
    server: Server, path: str, timeouts: Callable[[], Timeouts], is_busy: Callable[[], bool]
) -> str:
    """A server whose threads are all taken answers no check, so its replies count as well."""
    while True:
        timeout = timeouts().health
        await asyncio.sleep(min(5, timeout / 4))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout / 2):
                await server.client.is_healthy(path)
        if is_busy() and not server.is_llama:  # it may have one thread, and a long job
            timeout = max(timeout, timeouts().batch)
        if time.monotonic() - server.client.heard_at >= timeout:
            return f"has not answered {path} for {timeout:g} s"


async def _stuck_batch(
    server: Server, timeouts: Callable[[], Timeouts], is_busy: Callable[[], bool]
) -> str:
    """/health stays up when a GPU hangs. /slots is only answered between two batches."""
    before = None
    while True:
        timeout = timeouts().batch
        # Frequent polls keep it from seeing hang-ups.
        await asyncio.sleep(min(60, timeout / 2, timeouts().stall / 4))
        if not is_busy():
            continue
        try:
            async with asyncio.timeout(timeout):
                slots = await server.client.call("/slots")
        except BackendError:
            continue  # --no-slots, or trouble that the other watches report
        except TimeoutError:
            return f"has finished no batch of work for {timeout:g} s"
        if slots != before:
            before, server.progressed_at = slots, time.monotonic()
