"""Starts a command, reads its output, and ends it with everything that it started."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import orjson

from proxy.errors import BackendError
from proxy.process import guardian

log = logging.getLogger("dealer")

_KILL_SECONDS = 10  # after which a process that is still there is worth a warning
_LONGEST_LINE = 1 << 16
_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path may take 107 bytes


class Supervisor:
    """A private folder for sockets, and the guardian that cleans up if this process is killed."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent) < _LONGEST_SOCKET_FOLDER else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="llama-dealer-", dir=parent))
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guardian.communicate()

    def abandon(self) -> None:
        """Has the guardian kill every process now. Their stop commands are not waited for."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guardian.communicate(timeout=1)

    def tell(self, mark: str, launch: dict[str, Any] | None) -> None:
        assert self._guardian.stdin
        try:
            self._guardian.stdin.write(orjson.dumps([mark, launch]) + b"\n")
            self._guardian.stdin.flush()
        except BrokenPipeError:
            log.warning("the guardian process has gone; a killed proxy would leave its backends")


class Process:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        supervisor: Supervisor,
        on_lines: Callable[[list[str]], None],
        stop_argv: Sequence[str] = (),
    ) -> None:
        """`stop_argv` is for the guardian, which runs it if the proxy dies."""
        self._loop = asyncio.get_running_loop()
        self._supervisor = supervisor
        self._on_lines = on_lines
        self._mark = uuid.uuid4().hex
        self._partial = b""
        self._exited = asyncio.Event()
        try:
            self._popen = subprocess.Popen(
                argv,
                env={**env, guardian.MARK_VARIABLE: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise BackendError(f"cannot run {argv[0]}: {error}") from error
        self.pid = self._popen.pid
        self._started = guardian.start_tick(self.pid)
        launch = {"leader": self.pid, "started": self._started, "stop_argv": list(stop_argv)}
        supervisor.tell(self._mark, launch | {"env": dict(env) if stop_argv else None})
        assert self._popen.stdout
        self._output = self._popen.stdout
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read)
        threading.Thread(target=self._reap, daemon=True).start()

    @property
    def status(self) -> int | None:
        """The exit status, negative for a signal."""
        return self._popen.returncode

    async def wait(self) -> int:
        await self._exited.wait()
        self._read()  # its last words
        return self._popen.returncode

    def members(self) -> list[int]:
        """It and all that it started. Reads /proc, which takes a few milliseconds."""
        return guardian.members(self.pid, self._started, self._mark)

    async def stop(self, grace: float) -> None:
        """Returns only when every member has gone, however long that takes."""
        kill_at = time.monotonic() + grace
        warn_at = kill_at + _KILL_SECONDS
        told: set[int] = set()
        pause = 0.002
        if self.status is None:  # the usual case, at once and without a look at /proc
            guardian.signal_all([self.pid], signal.SIGTERM)
            told.add(self.pid)
        while alive := await asyncio.to_thread(self.members):
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                log.error(
                    "process %d cannot be killed, and its cards stay taken until it has gone;"
                    " it is stuck in a driver, or runs as another user and needs a stop_cmd",
                    alive[0],
                )
            if time.monotonic() >= kill_at:
                guardian.signal_all(alive, signal.SIGKILL)
            else:
                # Only once each: a second SIGTERM makes llama-server skip its clean-up.
                guardian.signal_all([pid for pid in alive if pid not in told], signal.SIGTERM)
                told.update(alive)
            if self._exited.is_set():
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.05)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._exited.wait(), 0.1)
        await self.wait()
        self._close_output()
        self._supervisor.tell(self._mark, None)

    def _reap(self) -> None:
        self._popen.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)

    def _read(self) -> None:
        if self._output.closed:
            return
        try:
            data = os.read(self._output.fileno(), 1 << 16)
        except BlockingIOError:
            return
        text = self._partial + data
        end = len(text) if len(self._partial) > _LONGEST_LINE or not data else text.rfind(b"\n") + 1
        self._partial = text[end:]
        if end:
            self._on_lines(text[:end].decode(errors="replace").splitlines())
        if not data:
            self._close_output()

    def _close_output(self) -> None:
        if not self._output.closed:
            self._loop.remove_reader(self._output.fileno())
            self._output.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    name = next((s.name for s in signal.Signals if s == -status), str(-status))
    return f"killed by signal {name}, exit status {status}"
