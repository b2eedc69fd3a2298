"""Wires the proxy together, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import prometheus_client
import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from proxy.api import (
    chat_page,
    claims,
    inference,
    model_events,
    models,
    monitoring,
    status,
    status_actions,
    status_page,
    upstream,
)
from proxy.api.bodies import Bodies
from proxy.api.guard import Guard
from proxy.api.services import Services
from proxy.api.traffic import Traffic
from proxy.backends.backend import Facilities
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.build import load_catalog
from proxy.catalog.load_reports import LoadReports
from proxy.catalog.models import Catalog
from proxy.catalog.specs import runs_alike
from proxy.catalog.watcher import ConfigWatcher
from proxy.concurrency import keep_running
from proxy.config.values import Address
from proxy.errors import ApiError, DealerError, shutting_down
from proxy.kv.cache import KvCache
from proxy.observe.collectors import StateCollector
from proxy.observe.event_log import EventLog
from proxy.observe.exposition import scrape
from proxy.observe.history import Journal
from proxy.observe.metrics import Metrics
from proxy.observe.stderr import StderrHandler, open_standard_streams
from proxy.paths import state_folder
from proxy.process.child import Supervisor
from proxy.records import Observer, Reason

log = logging.getLogger("dealer")

_ROUTE_MODULES = (
    chat_page,
    claims,
    inference,
    model_events,
    models,
    monitoring,
    status,
    status_actions,
    status_page,
    upstream,
)
_TIDY_SECONDS = 600


def serve(config_path: Path, on_ready: Callable[[str], None] | None = None) -> None:
    """Blocks until SIGTERM or SIGINT. `on_ready` gets the base URL."""
    open_standard_streams()
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T", handlers=[StderrHandler()]
    )
    log.setLevel(logging.INFO)
    # aiohttp would quote malformed requests, keys and prompts included.
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_bad_request)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    reloader = ConfigWatcher(config_path)
    catalog = load_catalog(config_path)

    async def run(supervisor: Supervisor) -> None:
        await _Proxy(catalog, reloader, supervisor).run(on_ready)

    with Supervisor() as supervisor:
        uvloop.run(run(supervisor))


class _Proxy:
    def __init__(self, catalog: Catalog, reloader: ConfigWatcher, supervisor: Supervisor) -> None:
        kv = KvCache(catalog.config.kv_cache)
        self._facilities = facilities = Facilities(
            catalog, supervisor, kv, LoadReports(state_folder())
        )
        log.addHandler(facilities.log_buffer)
        self._instruments = Metrics()
        journal = Journal()
        observers: list[Observer] = [self._instruments, facilities.telemetry, journal, EventLog()]
        self._dispatcher = Dispatcher(facilities, observers)
        self._traffic = Traffic(self._dispatcher, observers)
        state = StateCollector(self._dispatcher, self._traffic.live_rates)
        metrics = partial(scrape, self._instruments, state)
        bodies = Bodies(lambda: facilities.catalog.config)
        self._services = Services(
            self._dispatcher, self._traffic, bodies, metrics, reloader, journal
        )
        self._stopping = asyncio.Event()

    async def run(self, on_ready: Callable[[str], None] | None) -> None:
        loop, facilities = asyncio.get_running_loop(), self._facilities
        loop.add_signal_handler(signal.SIGHUP, self._services.reloader.ask)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal, number)
        self._instruments.configure(facilities.catalog)
        await facilities.telemetry.watch(facilities.catalog.cards, facilities.catalog.devices)
        runner = web.AppRunner(
            self._application(), access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await runner.setup()
        site, url = await _listen(runner, facilities.catalog.config.listen)
        log.info("serving %d models on %s", len(facilities.catalog.models), url)
        self._preload(before=None)
        gc.freeze()  # what exists by now stays, so collections need not look at it again
        if on_ready:
            on_ready(url)

        async with asyncio.TaskGroup() as group:
            chores = (
                keep_running(self._traffic.run),
                keep_running(facilities.telemetry.run),
                keep_running(partial(self._services.reloader.run, self._reload)),
                keep_running(facilities.kv.tidy, _TIDY_SECONDS),
            )
            tasks = [group.create_task(chore) for chore in chores]
            await self._stopping.wait()
            await site.stop()
            await self._drain()
            for task in tasks:
                task.cancel()
        await runner.cleanup()
        log.info("stopped")

    def _application(self) -> web.Application:
        guard = Guard(lambda: self._facilities.catalog.config)
        application = web.Application(middlewares=[guard.middleware])
        application.on_response_prepare.append(guard.add_cors_headers)
        for module in _ROUTE_MODULES:
            application.add_routes(module.routes(self._services))
        return application

    async def _reload(self, catalog: Catalog) -> None:
        before = self._facilities.catalog
        if catalog.config.listen != before.config.listen:
            raise DealerError(f"changing listen from {before.config.listen} takes a restart")
        self._instruments.configure(catalog)
        self._facilities.kv.settings = catalog.config.kv_cache
        self._dispatcher.reconfigure(catalog)
        self._preload(before)
        await self._facilities.telemetry.watch(catalog.cards, catalog.devices)
        await self._facilities.kv.tidy()

    def _preload(self, before: Catalog | None) -> None:
        """A reload must not bring back a model that has been evicted since and is unchanged."""
        models = self._facilities.catalog.models.values()
        for model in sorted(models, key=lambda model: not model.settings.pinned):
            old = before.models.get(model.name) if before else None
            is_new = not (old and old.settings.preload and runs_alike(old, model))
            if model.settings.url or (model.settings.preload and is_new):
                with contextlib.suppress(ApiError):  # the queue is full
                    self._dispatcher.warm(model.name, Reason.PRELOAD)

    async def _drain(self) -> None:
        timeout = self._facilities.catalog.config.timeouts.drain
        log.info("shutting down; replies have %g s to end, a second signal stops at once", timeout)
        self._dispatcher.begin_closing()
        closed = asyncio.create_task(self._dispatcher.wait_closed())
        await asyncio.wait([closed], timeout=timeout)
        self._traffic.interrupt_all(shutting_down())
        self._dispatcher.end_claims()
        await closed

    def _on_stop_signal(self, number: int) -> None:
        if self._stopping.is_set():
            log.warning("stopping at once")
            self._facilities.supervisor.abandon()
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


def _is_not_about_a_bad_request(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
