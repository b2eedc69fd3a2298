"""Starts, watches and stops the processes of a contender."""

import contextlib
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

import psutil

from bench.client import HOST, BenchError, Client
from bench.models import BACKEND_LOG_PIPE, ROOT

START_TIMEOUT = STOP_TIMEOUT = 60
POLL_SECONDS = 0.002
OUTPUT_LOG = "output.log"

# A backend may bind its port much later, so ports come from below the range that clients get.
_PORTS = count(os.getpid() % 10 * 1000 + 20_000)


def free_port() -> int:
    """Return a port that is free, and that this run has not handed out before."""
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            return port


def wait_until(condition: Callable[[], object], what: str, poll_seconds: float = 0.05) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"waited {START_TIMEOUT} s for {what}")
        time.sleep(poll_seconds)


def drop_from_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Server:
    """A process that runs in `folder`, keeps its files there and sees no settings of the user's."""

    def __init__(
        self, argv: Sequence[str], folder: Path, port: int, more_env: Mapping[str, str]
    ) -> None:
        self.port = port
        self._log = folder / OUTPUT_LOG
        env = {k: v for k, v in os.environ.items() if not k.startswith(("DEALER_", "LLAMA_"))}
        env |= {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CACHE", "CONFIG", "STATE")}
        env |= {"PYTHONPATH": str(ROOT), **more_env}
        self.started_at = time.perf_counter()
        with self._log.open("ab") as log:
            self._process = psutil.Popen(
                argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_until_healthy(self) -> None:
        def is_healthy() -> bool:
            if self._process.poll() is not None:
                raise BenchError(f"it exited: {self._log.read_text(errors='replace')[-500:]}")
            with contextlib.suppress(BenchError), Client(self.port) as client:
                return bool(client.call("/health"))
            return False

        wait_until(is_healthy, "/health", POLL_SECONDS)

    def stop(self) -> None:
        """End the process, and whatever it leaves behind."""
        if self._process.poll() is not None:
            return
        children = self._process.children(recursive=True)
        self.terminate()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def terminate(self) -> None:
        """Send SIGTERM, and return the moment the process has gone. A timed wait would poll."""
        killer = threading.Timer(STOP_TIMEOUT, self._process.kill)
        killer.start()
        self._process.terminate()
        self._process.wait()
        killer.cancel()

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._own())

    def cpu_seconds(self) -> float:
        # This is the id that clock_getcpuclockid(3) gives. It counts nanoseconds, /proc only ticks.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._own())

    def _own(self) -> list[psutil.Process]:
        """Return the process with its workers and helpers, but not the backends."""
        children = self._process.children(recursive=True)
        return [self._process, *(child for child in children if "--model" not in child.cmdline())]


class BackendLog:
    """What all of a contender's backends logged. Counts come from here, not from the contender."""

    def __init__(self, folder: Path) -> None:
        self._pipe, self._file = folder / BACKEND_LOG_PIPE, folder / "backends.log"

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Copy the backends' --log-file to a file. It is a pipe, since each start truncates it."""
        os.mkfifo(self._pipe)
        with self._pipe.open("r+b", buffering=0) as pipe, self._file.open("wb") as file:
            copier = subprocess.Popen(["cat"], stdin=pipe, stdout=file)
        try:
            yield
        finally:
            copier.terminate()
            copier.wait()

    def loads(self) -> int:
        """Return how many backends began to load."""
        return self._text().count("load_model: loading model")

    def prefills(self) -> list[tuple[int, float]]:
        """Return the tokens and the seconds of each prefill."""
        found = re.findall(r"prompt eval time = +(\S+) ms / +(\d+) tokens", self._text())
        return [(int(tokens), float(milliseconds) / 1000) for milliseconds, tokens in found]

    def _text(self) -> str:
        time.sleep(0.2)  # llama-server logs from a thread of its own
        return self._file.read_text(errors="replace")
