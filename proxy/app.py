"""Builds the proxy from its parts, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import prometheus_client
import uvloop
from aiohttp import web

from proxy.api.application import HttpApi
from proxy.backends.backend import Backend, RemoteBackend
from proxy.backends.cards import CardGate
from proxy.backends.dispatcher import Dispatcher
from proxy.backends.local import LocalBackend
from proxy.backends.prefetch import keep_next_model_cached
from proxy.backends.prefill import HandOvers, model_behind
from proxy.catalog.build import NO_FILE
from proxy.catalog.metadata import LoadReports
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.specs import runs_alike
from proxy.catalog.watcher import ConfigWatcher
from proxy.concurrency import BackgroundTasks, keep_running, with_timeout
from proxy.config.values import Address
from proxy.errors import DealerError, shutting_down
from proxy.gpu.sampler import Sampler
from proxy.kv.manager import KvManager
from proxy.observe.collectors import StateCollector
from proxy.observe.history import History
from proxy.observe.history_db import HistoryDb
from proxy.observe.logs import EventLog, LogBuffer, start_logging
from proxy.observe.metrics import Metrics
from proxy.paths import file_for_config, state_folder
from proxy.process.child import Supervisor
from proxy.process.locks import CardLocks
from proxy.records import BackendInfo, Observers, Reason
from proxy.text import counted

log = logging.getLogger("dealer")

_MOST_OPEN_FILES = 65536


def serve(
    config_path: Path | None,
    env: Mapping[str, str],
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Run the proxy until SIGTERM or SIGINT. `on_ready` gets its base URL.

    Without a path, the configuration is what the DEALER_* variables in `env` say.
    """
    logs = start_logging()
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MOST_OPEN_FILES), hard_limit))
    watcher = ConfigWatcher(config_path, env)
    catalog = watcher.load()

    async def run(supervisor: Supervisor) -> None:
        await Proxy(catalog, watcher, supervisor, logs).run(on_ready)

    with Supervisor() as supervisor:
        uvloop.run(run(supervisor))


class Proxy:
    """Owns every long-lived part, and the catalog that is in force."""

    def __init__(
        self, catalog: Catalog, watcher: ConfigWatcher, supervisor: Supervisor, logs: LogBuffer
    ) -> None:
        self._catalog = catalog
        self._watcher = watcher
        self._supervisor = supervisor
        self._logs = logs
        self._stopping = asyncio.Event()
        state = state_folder(catalog.env)
        self._reports = LoadReports(state)
        own_file = partial(file_for_config, config=watcher.path or NO_FILE, env=catalog.env)
        self._kv = KvManager(catalog, own_file("kv-folders"))
        self._sampler = Sampler(catalog.env)
        self._gate = CardGate(CardLocks(state), self._sampler)
        self._history_db = HistoryDb(state)
        self._metrics, history = Metrics(), History(self._history_db)
        self._observers = Observers(self._metrics, self._sampler, history, EventLog())
        self._hand_overs = HandOvers(self._observers)
        self._observers.add(self._hand_overs)
        self._dispatcher = Dispatcher(
            self.catalog, self._new_backend, self._observers, self._sampler
        )
        self._api = HttpApi(
            catalog=self.catalog,
            config_problem=lambda: watcher.problem,
            holds_file=own_file("holds"),
            dispatcher=self._dispatcher,
            hand_overs=self._hand_overs,
            gate=self._gate,
            supervisor=supervisor,
            kv=self._kv,
            sampler=self._sampler,
            reports=self._reports,
            history=history,
            logs=logs,
            observers=self._observers,
            next_request_id=self._history_db.next_request_id,
            scrape=self._scrape,
        )

    def catalog(self) -> Catalog:
        """Return the catalog in force. The parts call this each time, so a reload is one step."""
        return self._catalog

    async def run(self, on_ready: Callable[[str], None] | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._watcher.ask)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal, number)
        runner = web.AppRunner(
            self._api.application, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await runner.setup()
        await self._history_db.open()
        site, url = await _listen(runner, self._catalog.config.listen)
        self._configure(self._catalog, before=None)
        log.info("serving %s on %s", counted(len(self._catalog.models), "model"), url)
        gc.freeze()  # what exists by now stays, so collections need not look at it again
        gc.set_threshold(2000)  # Python 3.13's default; full collections stall every stream
        if on_ready:
            on_ready(url)

        background = BackgroundTasks()
        for work in (
            self._sampler.run,
            self._kv.run,
            partial(self._watcher.run, self._reload),
            partial(keep_next_model_cached, self._dispatcher.view, self._deployment),
        ):
            background.start(keep_running(work))
        await self._stopping.wait()
        await site.stop()
        await self._drain()
        background.cancel()
        await self._kv.close()
        await runner.cleanup()
        await self._history_db.close()
        log.info("stopped")

    def _deployment(self, model: str, group: str) -> Deployment:
        return model_behind(model, self._catalog).deployment(group)

    def _new_backend(self, info: BackendInfo, model: Model, deployment: Deployment) -> Backend:
        if model.is_remote:
            return RemoteBackend(info, model, lambda: self._catalog.config.timeouts)
        return LocalBackend(
            info,
            model,
            deployment,
            catalog=self.catalog,
            supervisor=self._supervisor,
            gate=self._gate,
            kv=self._kv,
            reports=self._reports,
            logs=self._logs,
            observers=self._observers,
        )

    async def _scrape(self) -> bytes:
        state = StateCollector(
            self._catalog,
            self._dispatcher.view(),
            self._dispatcher.layers(),
            self._api.relay.live_rates(),
            self._sampler,
            self._kv,
        )
        return await self._metrics.scrape(state)

    def _reload(self, catalog: Catalog) -> None:
        """Put a new catalog in force, or refuse it before anything has changed."""
        if catalog.config.listen != (listen := self._catalog.config.listen):
            raise DealerError(f"changing listen from {listen} takes a restart")
        self._configure(catalog, before=self._catalog)

    def _configure(self, catalog: Catalog, before: Catalog | None) -> None:
        self._catalog = catalog
        self._metrics.configure(catalog)
        self._sampler.watch(catalog.cards, catalog.devices)
        self._kv.configure(catalog)
        self._hand_overs.forget()
        self._dispatcher.configure(self._reports.load_seconds(catalog))
        for model in sorted(catalog.models.values(), key=lambda model: not model.settings.pinned):
            # A reload must not bring back a model that is unchanged and has been evicted since.
            old = before.models.get(model.name) if before else None
            is_new = not (old and old.settings.preload and runs_alike(old, model))
            # The scheduler loads `preload: always` by itself, and evicts nothing for it.
            if model.is_remote or (model.settings.preload is True and is_new):
                self._dispatcher.load(model.name, Reason.PRELOAD)

    async def _drain(self) -> None:
        timeout = self._catalog.config.timeouts.drain
        log.info("shutting down; replies have %g s to end, a second signal stops at once", timeout)
        closed = asyncio.create_task(self._dispatcher.close())
        with contextlib.suppress(TimeoutError):
            await with_timeout(asyncio.shield(closed), timeout)
        self._api.relay.interrupt_all(shutting_down())
        await closed

    def _on_stop_signal(self, number: int) -> None:
        if self._stopping.is_set():
            log.warning("stopping at once")
            self._supervisor.abandon()
            os._exit(128 + number)
        self._stopping.set()


async def _listen(runner: web.AppRunner, listen: str) -> tuple[web.TCPSite, str]:
    address = Address.parse(listen)
    site = web.TCPSite(runner, address.host, address.port, backlog=2048)
    try:
        await site.start()
    except OSError as error:
        raise DealerError(f"cannot listen on {listen}: {error.strerror}") from None
    return site, address._replace(port=runner.addresses[0][1]).url
