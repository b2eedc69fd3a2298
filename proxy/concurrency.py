"""Threads and tasks, arranged so that one slow or failing thing delays only itself."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

log = logging.getLogger("dealer")

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Run a blocking call on a daemon thread of its own.

    asyncio.to_thread shares a small pool, which a few calls that hang in a driver or on a sleeping
    NAS would fill, and the interpreter waits for that pool at exit.
    """
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


class SingleFlight(Generic[T]):
    """Runs at most one blocking call for each key, so that a hung call costs only one thread."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Future[T]] = {}

    async def run(self, key: Hashable, function: Callable[..., T], *arguments: Any) -> T:
        """Start the call, or share the result of the one that is running under this key."""
        if key not in self._running:
            self._running[key] = in_thread(function, *arguments)
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(self._running[key])


async def with_timeout(awaitable: Awaitable[T], seconds: float) -> T:
    """Return the result, or raise TimeoutError after `seconds`.

    It replaces asyncio.wait_for, which on Python 3.11 loses a cancellation that comes just as the
    result does.
    """
    async with asyncio.timeout(seconds):
        return await awaitable


async def first_of(*awaitables: Awaitable[T]) -> T:
    """Return or raise what the first to end does, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class BackgroundTasks:
    """Keeps tasks that nobody awaits alive, and logs the traceback of any that raises."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self) -> None:
        """Return once every task has ended, those started meanwhile included."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("unexpected error in background work", exc_info=error)


async def keep_running(work: Callable[[], Awaitable[None]], pause: float = 5) -> None:
    """Run `work` again after each end or error, which must not take every reply down with it."""
    while True:
        try:
            await work()
        except Exception:
            log.exception("unexpected error in background work, which starts again")
        await asyncio.sleep(pause)
