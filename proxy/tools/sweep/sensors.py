"""What is read beside a reply: energy, memory and pipelining."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from proxy.gpu.energy import EnergyMeter
from proxy.gpu.sensors import Sensors
from proxy.gpu.sysfs import text
from proxy.llama.devices import is_cpu
from proxy.llama.log import REAL_BUFFER

_T = TypeVar("_T")
_POWER_SECONDS = 0.2
_COPIES = re.compile(r"sched copies = (\d+)")
TELLS_OF_PIPELINING = re.compile("model buffer size|sched copies|pipeline parallelism")


async def metered(
    work: Callable[[], Awaitable[_T]], probe: Sensors, cards: Sequence[str]
) -> tuple[_T, float | None]:
    """The joules that the cards took meanwhile; None unless all gave every reading."""
    gpus = [card for card in cards if not is_cpu(card)]
    if not gpus or not set(gpus) <= set(probe.cards):
        return await work(), None
    meter, done = EnergyMeter(), asyncio.Event()

    async def read() -> dict[str, float]:
        readings = await asyncio.to_thread(lambda: {c: probe.hardware[c].read() for c in gpus})
        return meter.add(readings, time.monotonic())

    async def watch() -> list[dict[str, float]]:
        steps: list[dict[str, float]] = []
        while not (steps and done.is_set()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _POWER_SECONDS)
            steps.append(await read())
        return steps

    await read()
    watcher = asyncio.create_task(watch())
    try:
        value = await work()
        done.set()
        steps = await watcher
    finally:
        watcher.cancel()
    is_complete = all(len(step) == len(gpus) for step in steps)
    return value, sum(sum(step.values()) for step in steps) if is_complete else None


def memory_of(pids: Iterable[int]) -> tuple[int | None, int | None]:
    """Resident bytes, and the part of them that no file backs. Blocks."""
    status = "\n".join(text(Path(f"/proc/{pid}/status")) for pid in pids)
    resident, anonymous = (
        sum(map(int, re.findall(rf"^{name}:\s+(\d+) kB", status, re.MULTILINE))) << 10 or None
        for name in ("VmRSS", "RssAnon")
    )
    return resident, anonymous


def is_pipelined(lines: Iterable[str]) -> bool | None:
    """From the log of a load at -lv 4, where trial runs come first and the draft comes last."""
    is_real, announced = False, None
    for line in lines:
        if REAL_BUFFER.search(line):
            is_real = True
        elif is_real and (copies := _COPIES.search(line)):
            return int(copies[1]) > 1
        elif is_real and "pipeline parallelism" in line:
            announced = "enabled" in line  # or else "retrying without"
    return announced
