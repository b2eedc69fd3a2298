"""Reads what a backend prints: why it failed, and where its layers went."""

import re
from collections import deque

_CAUSE = re.compile(
    r"error|fail|invalid|unable|cannot|couldn't|unknown|not found|no such|not a |out of memory"
    r"|assert|abort|denied|unsupported|not supported|not implemented|\sE\s",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfDeviceMemory|(?:failed|unable) to allocate", re.IGNORECASE
)
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
REAL_BUFFER = re.compile(r"model buffer size = +(?!0\.00 )\d")
_LINES_KEPT = 200
_LINES_SHOWN = 8


class OutputReader:
    """Keeps the end of a server's output, and the count of layers that it put on the cards."""

    def __init__(self) -> None:
        self.layers: tuple[int, int] | None = None  # on GPU, in all; printed from -lv 4 on
        self._offloaded: tuple[int, int] | None = None
        self._tail: deque[str] = deque(maxlen=_LINES_KEPT)

    def feed(self, lines: list[str]) -> None:
        self._tail.extend(lines[-_LINES_KEPT:])
        for line in lines:
            if self.layers:
                return
            # Trial runs of --fit come first, with empty buffers. A draft's load comes after.
            if "offloaded" in line and (match := _OFFLOADED.search(line)):
                self._offloaded = int(match[1]), int(match[2])
            elif self._offloaded and REAL_BUFFER.search(line):
                self.layers = self._offloaded

    def note_loaded(self) -> None:
        """Forget the load's warnings, which explain no later failure."""
        self._tail.clear()

    @property
    def ran_out_of_memory(self) -> bool:
        return any(map(_OUT_OF_MEMORY.search, self._tail))

    def cause(self) -> list[str]:
        """Return the lines most likely to say why it failed. After a request, they can quote it."""
        lines = [line[:300] for line in self._tail if line.strip()]
        telling = list(dict.fromkeys(filter(_CAUSE.search, lines)))
        if len(telling) > _LINES_SHOWN:
            del telling[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2]
        return telling or lines[-_LINES_SHOWN:]
