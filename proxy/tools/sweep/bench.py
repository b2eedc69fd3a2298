"""Runs one launch of a variant on cards that it holds: load, warm up, measure, stop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from proxy.backends.health import wait_for_trouble
from proxy.backends.server import Server
from proxy.catalog.metadata import layers_asked_for
from proxy.catalog.models import Catalog, Deployment
from proxy.catalog.preflight import find_problem
from proxy.errors import BackendError
from proxy.gpu.sampler import Sampler
from proxy.gpu.sensors import Sensors
from proxy.llama import flags
from proxy.llama.devices import is_cpu
from proxy.process.child import Supervisor
from proxy.tools.sweep import sensors
from proxy.tools.sweep.cards import Announce, Lender
from proxy.tools.sweep.racing import unless
from proxy.tools.sweep.results import Launch, Sample
from proxy.tools.sweep.variants import Variant
from proxy.tools.sweep.workload import PromptTooLong, Workload

_VRAM_RETRY_PAUSE = 1


@dataclass(frozen=True)
class Job:
    variant: Variant
    workload: Workload
    log: Path
    is_enough: Callable[[Sequence[Sample]], bool]
    only_fitting: bool = False  # whether it runs is all that counts


class Bench:
    def __init__(
        self,
        catalog: Catalog,
        supervisor: Supervisor,
        lender: Lender,
        status: Callable[[str], None],
    ) -> None:
        self._catalog = catalog
        self._supervisor = supervisor
        self._lender = lender
        self._status = status
        self._probe = Sensors(catalog.cards, listed=catalog.devices)
        self._telemetry = Sampler()

    async def run(self, job: Job) -> Launch:
        """A variant's failure is in the result. Raises DealerError if the cards cannot be had."""
        variant = job.variant
        if problem := variant.problem or await find_problem(variant.model, variant.deployment):
            return Launch(variant.key, failure=problem)
        await self._telemetry.watch(self._catalog.cards, self._catalog.devices)
        return await self._lender.run(variant.deployment.cards, partial(self._on_cards, job))

    async def _on_cards(self, job: Job, announce: Announce) -> Launch:
        cards, began = job.variant.deployment.cards, time.monotonic()
        vram_before = await self._telemetry.vram_used(cards)
        launch = await self._launch(job, announce)
        unread = [card for card in cards if not is_cpu(card) and card not in vram_before]
        if launch.out_of_memory and unread:
            # With no reading to wait on, the last process's memory may not have been free yet.
            await asyncio.sleep(_VRAM_RETRY_PAUSE)
            launch = await self._launch(job, announce)
        await self._telemetry.wait_for_release(vram_before)
        launch.seconds = time.monotonic() - began
        return launch

    async def _launch(self, job: Job, announce: Announce) -> Launch:
        model, deployment = job.variant.model, _talkative(job.variant.deployment)
        launch = Launch(job.variant.key)
        loading: list[str] = []
        with job.log.open("a", encoding="utf-8", errors="replace", buffering=1) as log:

            def heard(lines: list[str]) -> None:
                log.write("\n".join(lines) + "\n")
                loading.extend(line for line in lines if sensors.TELLS_OF_PIPELINING.search(line))

            log.write(f"$ {model.shown_command(deployment)}\n")
            self._status("loading")
            try:
                server = Server(model, deployment, self._supervisor, heard)
            except BackendError as error:
                return Launch(job.variant.key, failure=model.secrets.mask(str(error)))
            try:
                await announce(server.process.pid)
                await self._try(job, server, launch)
                await server.stop(self._catalog.config.timeouts.stop)
            except BaseException:
                await server.stop(grace=0)
                raise
        launch.pipelined = sensors.is_pipelined(loading)
        launch.layers = server.logged_layers or await asyncio.to_thread(
            layers_asked_for, deployment, bool(self._catalog.devices)
        )
        return launch

    async def _try(self, job: Job, server: Server, launch: Launch) -> None:
        async def trouble() -> BackendError:
            health, timeouts = job.variant.model.settings.health, self._catalog.config.timeouts
            what = await wait_for_trouble(server, health, lambda: timeouts, lambda: True)
            return BackendError(server.explain(what))

        try:
            await server.wait_until_ready()
            await unless(trouble(), self._measure(job, server, launch))
        except PromptTooLong as error:
            if not job.only_fitting:
                launch.failure = f"{error}; shorten the prompt, or lower --tokens"
        except BackendError as error:
            launch.failure = job.variant.model.secrets.mask(str(error))
            # A crash breaks the connection before its last words have been read.
            with contextlib.suppress(TimeoutError):
                ending = await asyncio.wait_for(server.ended(), 1)
                if not launch.failure.startswith(f"{job.variant.model.name} "):
                    launch.failure = server.explain(f"crashed ({ending})")
            launch.out_of_memory = server.output.ran_out_of_memory

    async def _measure(self, job: Job, server: Server, launch: Launch) -> None:
        client, warm_up = server.client, job.workload.warm_up
        self._status("warming up")
        await warm_up.answer(client, await warm_up.rendered(client))
        prompt = await job.workload.rendered(client)
        while not job.is_enough(launch.samples):
            self._status(f"repeat {len(launch.samples) + 1}")
            reply, joules = await sensors.metered(
                partial(job.workload.answer, client, prompt),
                self._probe,
                job.variant.deployment.cards,
            )
            launch.samples.append(Sample(*reply, joules))
        launch.resident_bytes, launch.anonymous_bytes = await asyncio.to_thread(
            lambda: sensors.memory_of(server.process.members())
        )


def _talkative(deployment: Deployment) -> Deployment:
    """From level 4 on, the log says where the layers went and whether pipelining is on."""
    line = deployment.command_line()
    if (line.number(flags.VERBOSITY) or 0) < 4:
        line.set(flags.VERBOSITY, "4")
    return replace(deployment, argv=line.argv)
