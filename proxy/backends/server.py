"""One server process on its cards: start it, wait until it answers, and stop it for certain."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    wait_exponential,
    wait_fixed,
)

from proxy.backends.cards import CardGate, TakenCards
from proxy.catalog.models import Deployment, Model
from proxy.concurrency import first_of, in_thread, with_timeout
from proxy.config.shell import PORT
from proxy.errors import BackendError
from proxy.llama import flags
from proxy.llama.client import BackendClient
from proxy.llama.log import OutputReader
from proxy.llama.settings import runs_on_cpu
from proxy.process.child import Process, Supervisor, describe_exit

log = logging.getLogger("dealer")

LOCK_TIMEOUT = 5  # enough for the backends of a proxy that was just killed to go
_STOP_COMMAND_TIMEOUT = 120
_UNKNOWN_SIZE_LOAD_TIMEOUT = 3600


class LoadExitError(BackendError):
    """The server's process ended before it had loaded."""


class Server:
    """A deployment's process, with its address and its cards. `stop` must follow `load`."""

    def __init__(
        self,
        model: Model,
        deployment: Deployment,
        supervisor: Supervisor,
        gate: CardGate,
        on_lines: Callable[[list[str]], None],
        slot_folder: Path | None = None,
    ) -> None:
        self.output = OutputReader()
        self.process: Process | None = None
        self.load_status: dict[str, Any] = {}  # the latest event of llama-server's /models/sse
        self._model = model
        self._deployment = deployment
        self._supervisor = supervisor
        self._gate = gate
        self._on_lines = on_lines
        self._slot_folder = slot_folder
        self._cards: TakenCards | None = None
        self._has_failed_to_load = False
        self._vram_taken: dict[str, int] = {}
        self._socket: Path | None = None
        self._key = secrets.token_hex(16) if deployment.needs_key else model.settings.api_key
        if deployment.listens_on_socket:
            self._socket = supervisor.folder / f"{secrets.token_hex(6)}.sock"
        self._port = 0 if self._socket else supervisor.reserve_port()
        address = self._socket or self._with_port(model.settings.url or f"http://127.0.0.1:{PORT}")
        self.client = BackendClient(address, self._key)

    @property
    def logged_layers(self) -> tuple[int, int] | None:
        """The layers on GPU and in all. Under --device none, the log wrongly says offloaded."""
        return None if runs_on_cpu(self._deployment.command_line()) else self.output.layers

    async def load(
        self,
        lock_timeout: float = LOCK_TIMEOUT,
        on_start: Callable[[int], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """Take the cards and load the model, or raise BackendError with the cause.

        A load that fails just after an eviction is tried again, whatever its error says, since
        drivers let go of a card late. `on_start` gets the id of each process that is started.
        """
        name, cards = self._model.name, self._deployment.cards
        try:
            self._cards = await self._gate.take(cards, lock_timeout)
        except BackendError as error:
            raise BackendError(f"{name} cannot start: {error}") from error
        began = 0.0

        def came_too_early(error: BaseException) -> bool:
            return isinstance(error, LoadExitError) and self._gate.may_still_be_busy(cards, began)

        async for attempt in AsyncRetrying(
            retry=retry_if_exception(came_too_early),
            wait=wait_fixed(1),
            before_sleep=lambda _: log.warning(
                "%s failed to load just after an eviction; trying again", name
            ),
        ):
            with attempt:
                await self._end_process(timeout=1)
                began = time.monotonic()
                process = await self._start_process()
                if on_start:
                    await on_start(process.pid)
                await self._wait_until_loaded()
        self._has_failed_to_load = False
        self.output.note_loaded()

    async def measure_vram(self) -> dict[str, int]:
        """Return the VRAM that the load took on each card that can be read."""
        assert self._cards
        before = self._cards.vram_before
        used = await self._gate.vram_used(list(before))
        self._vram_taken = {card: used[card] - before[card] for card in used}
        return self._vram_taken

    async def ended(self) -> str:
        """Wait until the process has ended, and return how."""
        assert self.process
        status = await self.process.wait()
        if status == 0 and self._model.stop_argv:
            await asyncio.Future()  # it has detached, like `docker run -d`; stop_cmd will end it
        return describe_exit(status)

    def explain(self, what: str, quotes_output: bool) -> str:
        """Return a failure's message. Quote output only if no client's text can be in it."""
        name = self._model.name
        lines = [f"{name} {what}"]
        if quotes_output:
            lines += [f"  {line}" for line in self.output.cause()]
        else:
            lines[0] += f"; `llama-dealer logs {name}` shows its output"
        if self.output.ran_out_of_memory:
            cards = ", ".join(self._deployment.cards) or "memory"
            lines.append(
                f"It does not fit in {cards}. Lower its context, give it more cards, or choose"
                " what goes to the CPU (--n-cpu-moe, -ngl N or --fit on)."
            )
        return "\n".join(lines)

    async def stop(self, timeout: float) -> None:
        """Return only once the process is known to be gone and its cards are free.

        Whatever goes wrong is logged and tried again, since giving up would double a card.
        """
        used = await self._gate.vram_used(list(self._vram_taken))
        async for attempt in AsyncRetrying(
            wait=wait_exponential(multiplier=0.1, max=60), before_sleep=self._log_failed_stop
        ):
            with attempt:
                await self._end_process(timeout)
        if cards := self._cards:
            self._cards = None
            others = {card: used[card] - self._vram_taken[card] for card in used}
            await self._gate.give_back(cards, others)
            if not self._has_failed_to_load:  # or its own next try would be repeated in vain
                self._gate.note_vacated(cards.cards)
        self._supervisor.release_port(self._port)
        await self.client.close()

    async def _start_process(self) -> Process:
        assert self._cards
        argv = self._llama_argv() if self._deployment.is_llama else self._deployment.argv
        self.output = OutputReader()
        self.process = Process(
            [self._with_port(word) for word in argv],
            self._environment(),
            self._supervisor,
            self._take_lines,
            [self._with_port(word) for word in self._model.stop_argv],
            self._cards.lock_files or (),
        )
        await self.process.start()
        return self.process

    def _llama_argv(self) -> tuple[str, ...]:
        line = self._deployment.command_line()
        line.set(flags.HOST, str(self._socket or "127.0.0.1"))
        if not self._socket:
            line.set(flags.PORT, str(self._port))
        if self._deployment.help is None or self._deployment.help.knows(flags.METRICS):
            line.set(flags.METRICS)
        if self._slot_folder:
            line.set(flags.SLOT_FOLDER, str(self._slot_folder))
        return line.argv

    def _environment(self) -> dict[str, str]:
        env = self._deployment.environment()
        env |= {name: self._with_port(env[name]) for name in self._deployment.env if name in env}
        if self._deployment.needs_key and self._key and flags.API_KEY.variable:
            env[flags.API_KEY.variable] = self._key  # as a flag, it would show in `ps`
        return env

    def _with_port(self, text: str) -> str:
        return text.replace(PORT, str(self._port))

    async def _wait_until_loaded(self) -> None:
        async def exit_error() -> NoReturn:
            ending = await self.ended()
            self._has_failed_to_load = True
            raise LoadExitError(self.explain(f"failed to load ({ending})", quotes_output=True))

        async def timeout_error() -> NoReturn:
            timeout = self._model.settings.load_timeout or await in_thread(
                default_load_timeout, self._deployment
            )
            await asyncio.sleep(timeout)
            what = f"timed out: not loaded after {timeout:g} s"
            raise BackendError(self.explain(what, quotes_output=True))

        healthy = self.client.wait_until_healthy(self._model.settings.health)
        await first_of(exit_error(), healthy, timeout_error(), self._follow_load())

    async def _follow_load(self) -> NoReturn:
        """Keep `load_status` up to date. A build without the feed answers 404 or 503."""
        if not self._deployment.is_llama:
            await asyncio.Future()
        while True:
            await asyncio.sleep(0.5)
            with contextlib.suppress(BackendError):
                async for event in self.client.events("/models/sse"):
                    self.load_status = event

    async def _end_process(self, timeout: float) -> None:
        if self.process is None:
            return
        problem = await self._run_stop_command(self.process)
        await self.process.stop(timeout)
        if problem and await self.client.is_listening(self._model.settings.health):
            raise BackendError(f"its stop_cmd failed ({problem}), and it still answers")
        if problem:
            log.warning("%s: stop_cmd failed: %s", self._model.name, problem)
        self.process = None
        if self._socket:
            self._socket.unlink(missing_ok=True)

    async def _run_stop_command(self, process: Process) -> str | None:
        """Run the model's stop_cmd, if it has one, and return how that failed."""
        if not process.stop_argv:
            return None
        command = Process(
            process.stop_argv, self._environment(), self._supervisor, self._take_lines
        )
        try:
            await command.start()
            status = await with_timeout(command.wait(), _STOP_COMMAND_TIMEOUT)
        except (BackendError, TimeoutError) as error:
            return str(error) or "timed out"
        finally:
            await command.stop(timeout=1)
        return describe_exit(status) if status else None

    def _log_failed_stop(self, state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        log.error(
            "%s could not be stopped, and keeps its cards until it can: %s",
            self._model.name,
            error,
            exc_info=None if isinstance(error, BackendError | OSError) else error,
        )

    def _take_lines(self, lines: list[str]) -> None:
        masked = self._model.secrets.mask("\n".join(lines)).split("\n")
        self.output.feed(masked)
        self._on_lines(masked)


def default_load_timeout(deployment: Deployment) -> float:
    """Return enough time for a disk that reads 17 MB/s, or for a download of unknown size."""
    files = deployment.command_line().weight_files() if deployment.is_llama else []
    size = sum(file.stat().st_size for file in files if file.is_file())
    return 600 + 60 * (size >> 30) if size else _UNKNOWN_SIZE_LOAD_TIMEOUT
