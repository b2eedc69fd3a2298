"""Writes the log to standard error, whatever state that is in."""

import contextlib
import logging
import os
import select

_STDERR = 2


def open_standard_streams() -> None:
    """Otherwise a socket could take a closed one's number, and be sent the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class StderrHandler(logging.Handler):
    """Drops lines while a pager, a paused terminal or a full disk takes none, and never waits."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped = 0
        self._room = select.poll()
        self._room.register(_STDERR, select.POLLOUT)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) + "\n"
        if self._dropped:
            text = f"({self._dropped} log lines were dropped: they could not be written)\n{text}"
        rest = text.encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while rest and self._room.poll(0):
                rest = rest[os.write(_STDERR, rest[: select.PIPE_BUF]) :]
        self._dropped = self._dropped + 1 if rest else 0
