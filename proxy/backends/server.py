"""One server process with its address: start it, wait until it answers, stop it."""

import asyncio
import logging
import socket
import uuid
from collections.abc import Callable
from pathlib import Path

from proxy.catalog.models import Deployment, Model
from proxy.config.shell import PORT
from proxy.errors import BackendError
from proxy.llama import flags
from proxy.llama.claims import runs_on_cpu
from proxy.llama.client import BackendClient
from proxy.llama.log import OutputReader
from proxy.process.child import Process, Supervisor, describe_exit

log = logging.getLogger("dealer")

_STOP_COMMAND_SECONDS = 120
_ports_in_use: set[int] = set()  # a server may not bind its port until it has loaded


class Server:
    def __init__(
        self,
        model: Model,
        deployment: Deployment,
        supervisor: Supervisor,
        on_lines: Callable[[list[str]], None],
        slot_folder: Path | None = None,
    ) -> None:
        """Starts the process. Raises BackendError; otherwise `stop` must follow."""
        self.output = OutputReader()
        self.is_llama = deployment.is_llama
        self.progressed_at = 0.0  # when its slots were last seen to have moved on
        self._model = model
        self._deployment = deployment
        self._supervisor = supervisor
        self._on_lines = on_lines
        self._socket = supervisor.folder / f"{uuid.uuid4().hex[:12]}.sock"
        self._port = 0 if deployment.is_llama else _free_port()
        argv = deployment.argv
        if deployment.is_llama:
            supervisor.folder.mkdir(mode=0o700, exist_ok=True)  # /tmp gets cleaned over the months
            line = deployment.command_line()
            line.set(flags.HOST, str(self._socket))
            if slot_folder:
                line.set(flags.SLOT_FOLDER, str(slot_folder))
            argv = line.argv
        own_env = {name: self._with_port(value) for name, value in deployment.env.items()}
        self._env = {k: own_env.get(k, v) for k, v in deployment.environment().items()}
        self._stop_argv = list(map(self._with_port, model.stop_argv))
        self.process = Process(
            list(map(self._with_port, argv)), self._env, supervisor, self._heard, self._stop_argv
        )
        _ports_in_use.add(self._port)
        address = self._socket if deployment.is_llama else f"http://127.0.0.1:{self._port}"
        self.client = BackendClient(address, model.settings.api_key)

    @property
    def logged_layers(self) -> tuple[int, int] | None:
        """On GPU and in all. Under --device none, a build with cards logs them as offloaded."""
        return None if runs_on_cpu(self._deployment.command_line()) else self.output.layers

    async def wait_until_ready(self) -> None:
        """Raises BackendError with the exit status and the log lines that name the cause."""
        settings = self._model.settings
        healthy = asyncio.create_task(self.client.wait_until_healthy(settings.health))
        ended = asyncio.create_task(self.ended())
        try:
            timeout = settings.load_timeout or await asyncio.to_thread(
                default_load_timeout, self._deployment
            )
            await asyncio.wait([healthy, ended], timeout=timeout, return_when="FIRST_COMPLETED")
            if ended.done():
                raise BackendError(self.explain(f"failed to load ({ended.result()})"))
            if not healthy.done():
                raise BackendError(self.explain(f"timed out: not loaded after {timeout:g} s"))
            healthy.result()
            self.output.note_loaded()
        finally:
            healthy.cancel()
            ended.cancel()

    async def ended(self) -> str:
        status = await self.process.wait()
        if status == 0 and self._stop_argv:
            await asyncio.Future()  # it detached, like `docker run -d`; stop_cmd will end it
        return describe_exit(status)

    def explain(self, what: str) -> str:
        lines = [f"{self._model.name} {what}", *(f"  {line}" for line in self.output.cause())]
        if self.output.ran_out_of_memory:
            cards = ", ".join(self._deployment.cards) or "memory"
            lines.append(
                f"It does not fit in {cards}. Lower its context, give it more cards, or choose"
                " what goes to the CPU (--n-cpu-moe, -ngl N or --fit on)."
            )
        return "\n".join(lines)

    async def stop(self, grace: float) -> None:
        if self._stop_argv:
            await self._run_stop_command()
        await self.process.stop(grace)
        self._socket.unlink(missing_ok=True)
        _ports_in_use.discard(self._port)

    async def _run_stop_command(self) -> None:
        try:
            command = Process(self._stop_argv, self._env, self._supervisor, self._heard)
            try:
                if status := await asyncio.wait_for(command.wait(), _STOP_COMMAND_SECONDS):
                    raise BackendError(describe_exit(status))
            finally:
                await command.stop(grace=1)
        except (BackendError, TimeoutError) as error:
            log.warning("%s: stop_cmd failed: %s", self._model.name, str(error) or "timed out")

    def _heard(self, lines: list[str]) -> None:
        masked = self._model.secrets.mask("\n".join(lines)).split("\n")
        self.output.feed(masked)
        self._on_lines(masked)

    def _with_port(self, text: str) -> str:
        return text.replace(PORT, str(self._port))


def default_load_timeout(deployment: Deployment) -> float:
    """Enough for a disk that reads 17 MB/s, or for a download where the size is unknown."""
    files = deployment.command_line().weight_files() if deployment.is_llama else []
    size = sum(file.stat().st_size for file in files if file.is_file())
    return 600 + 60 * (size >> 30) if size else 3600


def _free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _ports_in_use:
            return port
