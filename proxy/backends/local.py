"""The backend whose process the proxy runs itself."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import xxhash

from proxy.backends.backend import Backend
from proxy.backends.cards import CardGate
from proxy.backends.counters import CounterReader
from proxy.backends.health import HealthMonitor
from proxy.backends.server import Server
from proxy.catalog.metadata import LoadReports, layers_asked_for
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import find_problem
from proxy.concurrency import first_of, in_thread, with_timeout
from proxy.errors import BackendError
from proxy.kv.manager import KvManager
from proxy.llama.files import built_at
from proxy.llama.memory import can_measure
from proxy.observe.logs import LogBuffer
from proxy.process.child import Supervisor
from proxy.records import BackendInfo, Observers

log = logging.getLogger("dealer")

_PROPS_TIMEOUT = 10


class LocalBackend(Backend):
    """A server process with its KV cache, from the scheduler's Launch until its cards are free."""

    def __init__(
        self,
        info: BackendInfo,
        model: Model,
        deployment: Deployment,
        *,
        catalog: Callable[[], Catalog],
        supervisor: Supervisor,
        gate: CardGate,
        kv: KvManager,
        reports: LoadReports,
        logs: LogBuffer,
        observers: Observers,
    ) -> None:
        command = model.shown_command(deployment)
        digest = xxhash.xxh32_hexdigest(ascii(command).encode())
        super().__init__(replace(info, flags=command, flags_digest=digest), model)
        self._deployment = deployment
        self._catalog = catalog
        self._supervisor = supervisor
        self._gate = gate
        self._kv = kv
        self._reports = reports
        self._logs = logs
        self._observers = observers
        self._server: Server | None = None
        self._props: dict[str, Any] = {}
        self._load_seconds: float | None = None  # set once it is ready

    @property
    def load_progress(self) -> float | None:
        """The share of the model's weights. A draft and a projector each start again from 0."""
        match self._server and self._server.load_status:
            case {"data": {"progress": {"stages": [first, *_], "current": now}}} if now != first:
                return 1.0
            case {"data": {"progress": {"value": int(value) | float(value)}}}:
                return float(value)
        return None

    @property
    def ran_out_of_memory(self) -> bool:
        return self._server is not None and self._server.output.ran_out_of_memory

    async def start(self) -> None:
        began, model, deployment = time.monotonic(), self.model, self._deployment
        if problem := await find_problem(model, deployment):
            raise BackendError(problem)
        self.slot_cache = await self._kv.open(model, deployment)
        self._server = Server(
            model,
            deployment,
            self._supervisor,
            self._gate,
            partial(self._logs.add, model.name),
            self.slot_cache.slot_folder if self.slot_cache else None,
        )
        self.client = self._server.client
        self.health = HealthMonitor(
            self.client,
            lambda: self._catalog().config.timeouts,
            model.settings.health,
            deployment.is_llama,
        )
        await self._server.load()
        if deployment.is_llama:
            await self._read_props()
            self.counters = CounterReader(
                self.client,
                lambda drafts, accepted: self._observers.tell(
                    lambda observer: observer.drafted(self.info, drafts, accepted)
                ),
            )
        if self.slot_cache:
            await self.slot_cache.start(self.client)
        self._load_seconds = time.monotonic() - began

    async def watch(self) -> str:
        server = self._server
        assert server

        async def crash() -> str:
            return f"crashed ({await server.ended()})"

        async with asyncio.TaskGroup() as group:
            recording = group.create_task(self._record_load(server))
            what = await first_of(crash(), self.health.wait_for_hang())
            recording.cancel()
        return server.explain(what, quotes_output=False)

    async def stop(self) -> None:
        if self._server is None:
            return
        timeouts = self._catalog().config.timeouts
        try:
            if self.slot_cache and self._load_seconds is not None and not self.failure.done():
                await with_timeout(self.slot_cache.save_all(), timeouts.batch)
        except Exception:
            log.exception("%s: unexpected error while its KV cache was saved", self.model.name)
        await self._server.stop(timeouts.stop)

    async def close(self) -> None:
        if self.slot_cache:
            await self.slot_cache.close()

    async def _read_props(self) -> None:
        """Learn the server's slots and build. A fork that does not tell them gets no slot queue."""
        with contextlib.suppress(BackendError, TimeoutError):
            props = await with_timeout(self.client.call("/props"), _PROPS_TIMEOUT)
            self._props = props if isinstance(props, dict) else {}
        slots = self._props.get("total_slots")
        self.slots = slots if isinstance(slots, int) and slots > 0 else None
        # A commit that is compiled again, with other options or another ROCm, reports the same.
        line = self._deployment.command_line()
        date = await in_thread(built_at, line.program, line.env)
        reported = str(self._props.get("build_info", ""))[:100]
        self.info = replace(self.info, build=f"{reported} {date}".strip())

    async def _read_loaded_event(self) -> object:
        """Return the event with a measured model's buffers, which its server repeats on request."""
        if self.model.is_measured and can_measure(self._deployment.help):
            with contextlib.suppress(BackendError, TimeoutError):
                async with asyncio.timeout(_PROPS_TIMEOUT):
                    async for event in self.client.events("/models/sse"):
                        return event
        return None

    async def _record_load(self, server: Server) -> None:
        """Note what the load took. It runs beside the first replies, so that they do not wait."""
        assert self._load_seconds is not None
        may_share = self.model.settings.vram or self.model.is_measured
        taken = await server.measure_vram() if may_share else {}
        if not (self.model.prefill and self._deployment in self.model.prefill.deployments):
            await self._reports.record(self.model, self._load_seconds, self._props)
        await self.on_memory(await self._read_loaded_event(), taken)
        if self._deployment.is_llama:
            self.layers = server.logged_layers or await in_thread(
                layers_asked_for, self._deployment, bool(self._catalog().devices)
            )
