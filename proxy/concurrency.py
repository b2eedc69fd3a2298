"""Keeps the proxy's background work going."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger("dealer")


async def keep_running(chore: Callable[[], Awaitable[None]], pause: float = 5) -> None:
    """Runs it again after each end. An error in it must not take every reply down."""
    while True:
        try:
            await chore()
        except Exception:
            log.exception("unexpected error in background work, which begins again")
        await asyncio.sleep(pause)
