"""Starts a command, reads its output, and ends it with everything that it started."""

import asyncio
import contextlib
import json
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from proxy.concurrency import in_thread, with_timeout
from proxy.config.shell import PID
from proxy.errors import BackendError
from proxy.process import guardian, procfs

log = logging.getLogger("dealer")

_KILL_TIMEOUT = 10  # a process that outlasts SIGKILL by this long is named in the log
_LONGEST_LINE = 1 << 16
_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path may take 107 bytes


class Supervisor:
    """Runs the guardian, and gives out addresses: ports, and a private folder for sockets."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent) < _LONGEST_SOCKET_FOLDER else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="llama-dealer-", dir=parent))
        self._ports: set[int] = set()
        self._writing = threading.Lock()
        self._guardian = subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", guardian.__name__, self._folder, Path.cwd()],
            cwd=Path(__file__).parents[2],  # without site-packages, this is how it finds `proxy`
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guardian.communicate()

    @property
    def folder(self) -> Path:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # /tmp gets cleaned over the months
        return self._folder

    def reserve_port(self) -> int:
        """Return a free loopback port. It is remembered, since a server may bind it only late."""
        while True:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port: int = probe.getsockname()[1]
            if port not in self._ports:
                self._ports.add(port)
                return port

    def release_port(self, port: int) -> None:
        self._ports.discard(port)

    def abandon(self) -> None:
        """Have the guardian kill every process now, without waiting for their stop commands."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guardian.communicate(timeout=1)

    def report(self, mark: str, command: dict[str, Any] | None) -> None:
        """Tell the guardian of a command that has started, or with None that it has ended."""
        assert self._guardian.stdin
        try:
            with self._writing:
                self._guardian.stdin.write(json.dumps([mark, command]).encode() + b"\n")
                self._guardian.stdin.flush()
        except BrokenPipeError:
            log.warning("the guardian process has gone; a killed proxy would leave its backends")


class Process:
    """One command and all its members. Once `start` has been called, `stop` must follow."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        supervisor: Supervisor,
        on_lines: Callable[[list[str]], None],
        stop_argv: Sequence[str] = (),
        inherited_files: Sequence[int] = (),
    ) -> None:
        self._argv = argv
        self._env = env
        self._supervisor = supervisor
        self._on_lines = on_lines
        self._stop_argv = stop_argv
        self._inherited_files = inherited_files
        self._mark = uuid.uuid4().hex
        self._loop = asyncio.get_running_loop()
        self._starting: asyncio.Task[None] | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._family: guardian.Family | None = None
        self._exited = asyncio.Event()
        self._partial_line = b""

    @property
    def pid(self) -> int:
        assert self._popen
        return self._popen.pid

    @property
    def stop_argv(self) -> list[str]:
        """The stop command with ${PID} filled in; empty if there is none or nothing started."""
        words = self._stop_argv if self._popen else ()
        return [word.replace(PID, str(self.pid)) for word in words]

    async def start(self) -> None:
        """Start the command, or raise BackendError."""
        self._starting = asyncio.create_task(self._start())
        await asyncio.shield(self._starting)

    async def wait(self) -> int:
        """Return the exit status of the first process, which is negative for a signal."""
        await self._exited.wait()
        self._read_output()  # its last lines often name the cause
        assert self._popen
        return self._popen.returncode

    def members(self) -> list[int]:
        """Return the ids of all its processes. Blocks for a few milliseconds."""
        return self._family.members() if self._family else []

    async def stop(self, timeout: float) -> None:
        """Send SIGTERM, and SIGKILL after `timeout`. Return only when every member has gone."""
        if self._starting:
            await asyncio.gather(self._starting, return_exceptions=True)
        if self._popen is None:
            return
        kill_at = time.monotonic() + timeout
        warn_at = kill_at + _KILL_TIMEOUT
        pause = 0.002
        # Each gets only one SIGTERM: a second makes llama-server skip its clean-up.
        terminated = set() if self._exited.is_set() else {self.pid}
        guardian.signal_all(list(terminated), signal.SIGTERM)
        while alive := await self._possibly_alive():
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                log.error(
                    "process %d cannot be killed, and its cards stay taken until it has gone;"
                    " it is stuck in a driver, or runs as another user and needs a stop_cmd",
                    abs(alive[0]),
                )
            if time.monotonic() >= kill_at:
                guardian.signal_all(alive, signal.SIGKILL)
            else:
                guardian.signal_all(
                    [p for p in alive if p > 0 and p not in terminated], signal.SIGTERM
                )
                terminated.update(alive)
            if self._exited.is_set():
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.05)
            else:
                with contextlib.suppress(TimeoutError):
                    await with_timeout(self._exited.wait(), 0.1)
        await self.wait()
        self._close_output()
        await in_thread(self._supervisor.report, self._mark, None)  # its pipe may be full

    async def _possibly_alive(self) -> list[int]:
        """Return the members, or their process group (a negative id) if /proc cannot be read.

        That happens when the proxy has no file descriptor left. The cards must then stay taken.
        """
        try:
            return await in_thread(self.members)
        except OSError:
            return [-self.pid]

    async def _start(self) -> None:
        try:
            await in_thread(self._spawn)  # the program may lie on a disk that has to spin up
        except (OSError, ValueError) as error:
            raise BackendError(f"cannot run {self._argv[0]}: {error}") from error
        assert self._popen and self._popen.stdout
        os.set_blocking(self._popen.stdout.fileno(), False)
        self._loop.add_reader(self._popen.stdout.fileno(), self._read_output)
        in_thread(self._popen.wait).add_done_callback(lambda _: self._exited.set())

    def _spawn(self) -> None:
        started = procfs.ticks_since_boot() - 1
        self._popen = subprocess.Popen(
            self._argv,
            env={**self._env, guardian.MARK_VARIABLE: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self._inherited_files,
            start_new_session=True,
        )
        self._family = guardian.Family(self.pid, started, self._mark)
        env = dict(self._env) if self._stop_argv else None
        command = {"family": self._family, "stop_argv": self.stop_argv, "env": env}
        self._supervisor.report(self._mark, command)

    def _read_output(self) -> None:
        assert self._popen and self._popen.stdout
        if self._popen.stdout.closed:
            return
        try:
            data = os.read(self._popen.stdout.fileno(), 1 << 16)
        except BlockingIOError:
            return
        text = self._partial_line + data
        takes_all = not data or len(self._partial_line) > _LONGEST_LINE
        end = len(text) if takes_all else text.rfind(b"\n") + 1
        self._partial_line = text[end:]
        if end:
            self._on_lines([line.decode(errors="replace") for line in text[:end].splitlines()])
        if not data:
            self._close_output()

    def _close_output(self) -> None:
        assert self._popen and self._popen.stdout
        if not self._popen.stdout.closed:
            self._loop.remove_reader(self._popen.stdout.fileno())
            self._popen.stdout.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    name = next((s.name for s in signal.Signals if s == -status), str(-status))
    return f"killed by signal {name}, exit status {status}"
