"""Runs work until it ends or an alarm goes off."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def unless(alarm: Coroutine[Any, Any, Exception], work: Coroutine[Any, Any, _T]) -> _T:
    """Raises what the alarm returns, once the work has been cancelled and has cleaned up."""
    ringing, working = asyncio.create_task(alarm), asyncio.create_task(work)
    try:
        await asyncio.wait([ringing, working], return_when="FIRST_COMPLETED")
    finally:
        ringing.cancel()
        working.cancel()
        await asyncio.gather(ringing, working, return_exceptions=True)
    if working.cancelled():
        raise ringing.result()
    return working.result()
