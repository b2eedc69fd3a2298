"""Carries out one run: holds the cards, loads the backend, works it, and stops it."""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from proxy.backends.cards import CardGate
from proxy.backends.health import HealthMonitor, Work
from proxy.backends.server import Server
from proxy.catalog.metadata import layers_asked_for
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import find_problem
from proxy.concurrency import first_of, in_thread, with_timeout
from proxy.errors import BackendError
from proxy.gpu.sampler import Sampler
from proxy.llama import flags
from proxy.llama.client import BackendClient
from proxy.llama.devices import (
    VIRTUAL_CARDS_VARIABLE,
    canonical,
    family_and_number,
    is_cpu,
    visible_ids,
)
from proxy.llama.flags import CommandLine
from proxy.llama.log import REAL_BUFFER
from proxy.paths import state_folder
from proxy.process import procfs
from proxy.process.child import Supervisor
from proxy.process.locks import CardLocks
from proxy.tools.proxy_client import ProxyClient
from proxy.tools.sweep.cards import CardHolder, OnStart
from proxy.tools.sweep.ranking import Run, Sample
from proxy.tools.sweep.report import Progress
from proxy.tools.sweep.workload import PromptTooLongError, Workload

_LAYERS_LOG_LEVEL = 4  # from here on, the log says where layers went and whether pipelining is on
_LAST_WORDS_TIMEOUT = 1
_ABOUT_PIPELINING = re.compile("model buffer size|sched copies|pipeline parallelism")
_PIPELINE_COPIES = re.compile(r"sched copies = (\d+)")
_MASKABLE_CARD = re.compile(r"\b(?:CUDA|ROCm)\d+\b", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    """A backend to start, and what to do with it once it has loaded."""

    key: str  # for the Run
    model: Model
    deployment: Deployment
    log: Path
    work: Callable[[BackendClient, Run], Awaitable[None]]  # raises BackendError
    slot_folder: Path | None = None


class Runner:
    """Runs jobs, one at a time."""

    def __init__(
        self, catalog: Catalog, supervisor: Supervisor, proxy: ProxyClient, progress: Progress
    ) -> None:
        self.load_seconds = 0.0  # of the latest backend
        self._catalog = catalog
        self._supervisor = supervisor
        self._progress = progress
        self._sampler = Sampler(catalog.env)
        self._sampler.watch(catalog.cards, catalog.devices)
        locks = CardLocks(state_folder(catalog.env))
        self._gate = CardGate(locks, self._sampler)
        self._holder = CardHolder(proxy, locks, self._gate, progress)

    async def run(self, job: Job) -> Run:
        """A backend's failure is in the result. Raises DealerError if the cards cannot be had."""
        if problem := await find_problem(job.model, job.deployment):
            return Run(job.key, failure=problem)
        return await self._holder.run(job.deployment.cards, partial(self._run_on_cards, job))

    async def take_samples(
        self,
        workload: Workload,
        cards: Sequence[str],
        is_enough: Callable[[Sequence[Sample]], bool],
        client: BackendClient,
        run: Run,
    ) -> None:
        """The work of an ordinary run: a warm-up, and then the workload until it is enough."""
        self._progress.status("warming up")
        await workload.warm_up(client)
        answer = partial(workload.answer, client, await workload.rendered(client))
        gpus = [card for card in cards if not is_cpu(card)]
        while not is_enough(run.samples):
            self._progress.status(f"repeat {len(run.samples) + 1}")
            (usage, output_hash), joules = await self._sampler.metered(gpus, answer)
            run.samples.append(Sample(usage, output_hash, joules))

    async def _run_on_cards(self, job: Job, on_start: OnStart) -> Run:
        run, began = Run(job.key), time.monotonic()
        deployment = with_layers_logged(job.deployment, self._catalog.cards)
        about_pipelining: list[str] = []
        with job.log.open("a", encoding="utf-8", errors="replace", buffering=1) as log:

            def take_lines(lines: list[str]) -> None:
                log.write("\n".join(lines) + "\n")
                about_pipelining.extend(filter(_ABOUT_PIPELINING.search, lines))

            log.write(f"$ {job.model.shown_command(deployment)}\n")
            self._progress.status("loading")
            server = Server(
                job.model, deployment, self._supervisor, self._gate, take_lines, job.slot_folder
            )
            try:
                await self._load_and_work(job, server, run, on_start)
            except BaseException:
                await server.stop(timeout=0)
                raise
            await server.stop(self._catalog.config.timeouts.stop)
        run.pipelined = is_pipelined(about_pipelining)
        run.layers = server.logged_layers or await in_thread(
            layers_asked_for, job.deployment, bool(self._catalog.devices)
        )
        run.seconds = time.monotonic() - began
        return run

    async def _load_and_work(self, job: Job, server: Server, run: Run, on_start: OnStart) -> None:
        began = time.monotonic()
        try:
            await server.load(on_start=on_start)
            self.load_seconds = time.monotonic() - began
            await self._work_unless_it_dies(job, server, run)
        except BackendError as error:
            run.failure = job.model.secrets.mask(str(error))
            run.out_of_memory = server.output.ran_out_of_memory
        else:
            assert server.process
            members = await in_thread(server.process.members)
            run.resident_bytes, run.anonymous_bytes = await in_thread(_host_memory, members)

    async def _work_unless_it_dies(self, job: Job, server: Server, run: Run) -> None:
        timeouts, health = self._catalog.config.timeouts, job.model.settings.health
        monitor = HealthMonitor(server.client, lambda: timeouts, health, is_llama=True)

        async def hang() -> NoReturn:
            raise BackendError(server.explain(await monitor.wait_for_hang(), quotes_output=True))

        try:
            with monitor.watching(Work(on_hang=lambda _: None)):
                await first_of(job.work(server.client, run), hang())
        except BackendError as error:
            # A crash breaks the connection before the process's last words have been read.
            with contextlib.suppress(TimeoutError):
                if not isinstance(error, PromptTooLongError):
                    ending = await with_timeout(server.ended(), _LAST_WORDS_TIMEOUT)
                    message = server.explain(f"crashed ({ending})", quotes_output=True)
                    raise BackendError(message) from error
            raise


def with_layers_logged(deployment: Deployment, known_cards: Iterable[str]) -> Deployment:
    """Return the deployment with its log level raised, and with other models' cards hidden.

    At that level, f5e6915 opens a context on every CUDA or ROCm card that it sees, which takes
    VRAM from whatever runs there.
    """
    line = deployment.command_line()
    if (line.number(flags.VERBOSITY) or 0) < _LAYERS_LOG_LEVEL:
        line.set(flags.VERBOSITY, str(_LAYERS_LOG_LEVEL))
    # Without --device it holds all that it sees. A wrapper script, `env`, config.ini or virtual
    # cards may number the cards in a way that a mask from here would upset.
    ini_names_cards = any(_MASKABLE_CARD.search(value) for _, value in line.ini)
    is_maskable = deployment.help and not (ini_names_cards or VIRTUAL_CARDS_VARIABLE in line.env)
    env = dict(deployment.env)
    if is_maskable and line.has(flags.DEVICE) and not line.env_words.changes:
        for family in {"CUDA", "ROCm"} & {family_and_number(card)[0] for card in known_cards}:
            env |= _hide_unnamed_cards(line, family, env)
    return replace(deployment, argv=line.argv, env=env)


def _hide_unnamed_cards(line: CommandLine, family: str, own_env: dict[str, str]) -> dict[str, str]:
    """Return a mask for the family's cards that the command names, and renumber them in it."""
    named = _MASKABLE_CARD.findall(
        " ".join(v for flag in flags.NAMING_CARDS for v in line.values(flag))
    )
    numbers = sorted({n for f, n in map(family_and_number, named) if f == family and n is not None})
    new_names = {f"{family}{old}": f"{family}{new}" for new, old in enumerate(numbers)}

    def renumbered(text: str) -> str:
        return _MASKABLE_CARD.sub(lambda card: new_names.get(canonical(card[0]), card[0]), text)

    spellings = {word for flag in flags.NAMING_CARDS for word in flag.spellings}
    for index, word in enumerate(line.args[:-1]):
        if flags.spelling(word) in spellings:
            line.args[index + 1] = renumbered(line.args[index + 1])
    current = {**line.env, **own_env}
    variables = (flag.variable for flag in flags.NAMING_CARDS)
    env = {name: renumbered(current[name]) for name in variables if name and name in current}
    ids = visible_ids(family, line.env)
    mask = ",".join(str(n) if ids is None else "".join(ids[n : n + 1]) for n in numbers)
    if family == "CUDA":
        return env | {"CUDA_VISIBLE_DEVICES": mask or "-1"}
    # HIP's mask applies after ROCR's, so any that is inherited has to be replaced as well.
    kept = ",".join(map(str, range(len(numbers))))
    return env | {"ROCR_VISIBLE_DEVICES": mask, "HIP_VISIBLE_DEVICES": kept or "-1"}


def is_pipelined(lines: Iterable[str]) -> bool | None:
    """Read the log of a load, in which --fit's trials come first and the draft comes last."""
    is_real_load, announced = False, None
    for line in lines:
        if REAL_BUFFER.search(line):
            is_real_load = True
        elif is_real_load and (copies := _PIPELINE_COPIES.search(line)):
            return int(copies[1]) > 1
        elif is_real_load and "pipeline parallelism" in line:
            announced = "enabled" in line  # or else "retrying without"
    return announced


def _host_memory(pids: Iterable[int]) -> tuple[int | None, int | None]:
    """Return the resident bytes, and the part of them that no file backs. Blocks."""
    sizes = list(map(procfs.process_memory, pids))
    resident, anonymous = (sum(s.get(name, 0) for s in sizes) for name in ("VmRSS", "RssAnon"))
    return resident or None, anonymous or None
