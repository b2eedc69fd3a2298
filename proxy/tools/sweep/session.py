"""Drives one sweep: plans it, works through its runs, and reports, also when it is interrupted."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import missing_files
from proxy.concurrency import in_thread
from proxy.config.load import suggest
from proxy.errors import DealerError
from proxy.gpu.sensors import Sensors
from proxy.llama import flags
from proxy.llama.client import BackendClient
from proxy.llama.devices import is_cpu
from proxy.llama.gguf import read_header
from proxy.llama.settings import CONTEXT_STEP, slots
from proxy.process.child import Supervisor
from proxy.text import counted
from proxy.tools.proxy_client import ProxyClient
from proxy.tools.sweep import axes
from proxy.tools.sweep.axes import Axis
from proxy.tools.sweep.keys import sweep_id
from proxy.tools.sweep.measure import Job, Runner
from proxy.tools.sweep.ranking import Goal, Ranking, Result, Rules, Run, Sample
from proxy.tools.sweep.report import Progress, report, short_cause
from proxy.tools.sweep.resume import ResumeFile, default_folder
from proxy.tools.sweep.variants import Grid, Variant, with_fixed_cards
from proxy.tools.sweep.winner import advice, as_configuration
from proxy.tools.sweep.workload import Handover, PromptTooLongError, Workload

TRAINED_CONTEXT = -1  # as the limit of the context search: the model's own length
_CONTEXT_PRECISION = 0.02


def plan_grid(
    catalog: Catalog, name: str, varied: Sequence[Axis], groups: Sequence[str], orders: bool
) -> Grid:
    """Return the grid that the user asked for. With nothing else, the model's groups are varied."""
    model = _find_model(catalog, name)
    catalog = with_fixed_cards(catalog, model.name)
    model = catalog.models[model.name]
    if not (varied or groups or orders) and len(axes.named_groups(model)) > 1:
        groups = axes.named_groups(model)
    every = [axes.group_axis(catalog, groups)] if groups else []
    if orders:
        every.append(axes.order_axis(catalog, model, groups))
    every += varied
    return Grid(catalog, model, every, axes.check_axes(model, every))


def _find_model(catalog: Catalog, name: str) -> Model:
    if name not in catalog.names:
        raise DealerError(f"unknown model {name}; {suggest(name, catalog.models)}")
    if name in catalog.config.pools:
        raise DealerError(f"{name} is a pool; sweep one of {', '.join(catalog.config.pools[name])}")
    model = catalog.names[name][0].model
    if not model.settings.is_llama:
        raise DealerError(f"{name} is a url or `engine: other`; only a llama-server can be swept")
    if model.deployments[0].command_line().has(flags.EMBEDDINGS, flags.RERANK):
        raise DealerError(f"{name} embeds or reranks; a sweep measures models that generate text")
    return model


@dataclass(frozen=True)
class Options:
    """How a grid is measured, and where its results go."""

    workload: Workload
    rules: Rules
    context_limit: int | None  # None: no search for the largest context
    folder: Path | None
    fresh: bool
    try_command: Sequence[str]  # `llama-dealer try`, with the options that find this configuration


@dataclass(frozen=True)
class ContextLimit:
    """What the search for the largest context found."""

    fits: int  # 0 if none does
    fails: int | None  # None if the limit itself fits
    cause: str = ""

    def __str__(self) -> str:
        if not self.fits:
            return f"No context fits, not even {self.fails}: {self.cause}."
        above = f"{self.fails}: {self.cause}" if self.fails else "the search ends there"
        caution = "It was neither timed nor filled, so leave a margin."
        return f"Largest context that fits: {self.fits} ({above}). {caution}"


async def largest_context(
    limit: int, obstacle: Callable[[int], Awaitable[str | None]]
) -> ContextLimit:
    """Bisect to within 2%, or one step. `obstacle` says why a size does not fit."""
    if not (cause := await obstacle(limit)):
        return ContextLimit(limit, None)
    fits, fails = 0, limit
    while fails - fits > max(CONTEXT_STEP, fits * _CONTEXT_PRECISION):
        size = max(fits + CONTEXT_STEP, (fits + fails) // 2 // CONTEXT_STEP * CONTEXT_STEP)
        if found := await obstacle(size):
            fails, cause = size, found
        else:
            fits = size
    return ContextLimit(fits, fails, cause)


def _trained_context(deployment: Deployment) -> int:
    """Return the --ctx-size that gives each slot the length that the model was trained for."""
    line = deployment.command_line()
    header = next(map(read_header, line.weight_files(flags.MODEL)), None)
    if not (header and header.context_length):
        raise DealerError("the model's own context length is unknown; write --max-context TOKENS")
    return header.context_length * (1 if slots(line).unified else slots(line).count)


class Session:
    """One sweep, from its first run to its report. The constructor refuses one that must fail."""

    def __init__(self, grid: Grid, options: Options, proxy: ProxyClient) -> None:
        self._grid = grid
        self._options = options
        self._proxy = proxy
        variants = grid.variants()
        _refuse_if_none_can_run(variants)
        if options.rules.goal is Goal.ENERGY:
            _require_power_readings(grid.catalog, variants)
        if options.context_limit == TRAINED_CONTEXT:
            _trained_context(variants[0].deployment)
        results = [Result(number, variant) for number, variant in enumerate(variants, 1)]
        self._ranking = Ranking(results, options.rules)
        self._progress = Progress()
        self._winner: Variant | None = None
        self._findings: list[str] = []  # printed below the table
        self._signal = 0

    def run(self) -> int:
        """Return the exit status."""
        options, workload = self._options, self._options.workload
        keys = [result.variant.key for result in self._ranking.results]
        sweep = sweep_id(keys, workload.prompt, workload.tokens)
        try:
            folder = options.folder or default_folder(self._grid.model.name, sweep)
            with ResumeFile(folder, sweep, options.fresh) as resume:
                return self._run_and_report(resume)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = error.filename or "the sweep's files"
            raise DealerError(f"cannot write {where}: {error.strerror}") from None

    def _run_and_report(self, resume: ResumeFile) -> int:
        by_key = {result.variant.key: result for result in self._ranking.results}
        for run in resume.earlier_runs:
            if run.key in by_key:
                by_key[run.key].runs.append(run)
        command = (
            "the same command, without --fresh," if self._options.fresh else "the same command"
        )
        again = f"{command} goes on from {resume.folder}"
        try:
            with Supervisor() as supervisor, self._progress:
                asyncio.run(self._measure(resume, supervisor))
        except asyncio.CancelledError:
            self._report(resume.folder)
            print(f"Interrupted, so this is not final; {again}.")
            return 128 + self._signal
        except DealerError as error:
            if not self._report(resume.folder):
                raise
            raise DealerError(f"{error}\nThe sweep is not finished; {again}.") from None
        self._report(resume.folder)
        for finding in self._findings:
            print(finding)
        resume.finish()
        if self._winner is None:
            raise DealerError(f"no variant could be measured; see {resume.folder / 'logs'}")
        entry = as_configuration(self._winner, self._grid.model)
        (resume.folder / "winner.yaml").write_text(entry, encoding="utf-8")
        if text := advice(self._grid, self._winner, self._options.try_command):
            print(f"\n{text}")
        return 0

    def _report(self, folder: Path) -> bool:
        """Return False if there is nothing to report yet."""
        has_runs = any(result.runs for result in self._ranking.results)
        if has_runs:
            report(self._ranking, self._grid.axes, folder)
        return has_runs

    async def _measure(self, resume: ResumeFile, supervisor: Supervisor) -> None:
        ranking, progress = self._ranking, self._progress
        self._cancel_on_signals()
        progress.note(f"{self._grid.model.name}: {counted(len(ranking.results), 'variant')}.")
        if resume.earlier_runs:
            progress.note(f"Resuming from {resume.folder}; --fresh would start again.")
        runner = Runner(self._grid.catalog, supervisor, self._proxy, progress)
        while due := ranking.due():
            result, variant = due[0], due[0].variant
            progress.begin_run(result, ranking)
            is_enough = partial(self._is_enough, result, ranking.cutoff())
            cards = variant.deployment.cards
            work = partial(runner.take_samples, self._options.workload, cards, is_enough)
            log = resume.log_path(result.number)
            run = await runner.run(Job(variant.key, variant.model, variant.deployment, log, work))
            resume.add(run)
            result.runs.append(run)
            progress.end_run(result, ranking)
        best = next(iter(ranking.ranked()), ranking.baseline)
        self._winner = best.variant if ranking.score(best) else None
        if (limit := self._options.context_limit) and (best.out_of_memory or not best.failure):
            limit = _trained_context(best.variant.deployment) if limit == TRAINED_CONTEXT else limit
            await self._search_context(best, limit, runner, resume)
        if self._grid.model.prefill and not ranking.baseline.failure:
            for deployment in self._grid.model.prefill.deployments:
                self._findings.append(await self._try_prefill(deployment, runner, resume))

    def _is_enough(self, result: Result, cutoff: float, samples: Sequence[Sample]) -> bool:
        if samples and _remembers_replies(result.variant.deployment):
            return True
        is_dropped = self._ranking.is_dropped(result, cutoff, samples)
        return is_dropped or len(samples) >= self._ranking.rules.repeats

    async def _search_context(
        self, best: Result, limit: int, runner: Runner, resume: ResumeFile
    ) -> None:
        """Find the best variant's largest context, and make that the winner."""
        earlier = {run.key: run for run in resume.earlier_runs}
        layers = None if best.failure else best.layers

        async def sized(size: int) -> Variant:
            choice = axes.flag_choice(flags.CONTEXT.spellings[0], str(size))
            return await in_thread(self._grid.variant, (*best.variant.choices, choice))

        async def answer_once(client: BackendClient, _: Run) -> None:
            with contextlib.suppress(PromptTooLongError):  # the size fits the cards all the same
                await self._options.workload.warm_up(client)

        async def obstacle(size: int) -> str | None:
            variant = await sized(size)
            key = f"context-{variant.key}"
            self._progress.heading = f"context {size}"
            if not (run := earlier.get(key)):
                log = resume.log_path(f"{best.number}-context")
                run = await runner.run(
                    Job(key, variant.model, variant.deployment, log, answer_once)
                )
                resume.add(run)
            cause = run.failure and short_cause(run.failure, run.out_of_memory)
            if not cause and layers and run.layers and run.layers < layers:
                cause = "only {} of {} layers stay on GPU".format(*run.layers)
            self._progress.note(f"context {size}: {cause or 'fits'}")
            return cause

        found = await largest_context(limit, obstacle)
        self._findings.append(str(found))
        if found.fits:
            self._winner = await sized(found.fits)

    async def _try_prefill(self, there: Deployment, runner: Runner, resume: ResumeFile) -> str:
        """Return whether prefilling on this deployment pays, for the model as configured."""
        model = self._grid.model
        assert model.prefill
        here, handover = (
            model.deployments[0],
            Handover(self._options.workload, model.prefill.min_tokens),
        )
        self._progress.heading = f"prefill on {there.group}"
        log = resume.log_path("prefill")
        with tempfile.TemporaryDirectory(dir=resume.folder.absolute()) as folder:

            async def failure_of(
                deployment: Deployment, work: Callable[[BackendClient], Awaitable[None]]
            ) -> str | None:
                job = Job("prefill", model, deployment, log, lambda c, _: work(c), Path(folder))
                run = await runner.run(job)
                return run.failure and short_cause(run.failure, run.out_of_memory)

            failure = await failure_of(there, handover.prefill_there)
            load_seconds = runner.load_seconds
            if failure := failure or await failure_of(here, handover.prefill_here):
                return f"Prefill on {there.group} does not work: {failure}; see {log}."
        return handover.verdict(there.group, here.group, load_seconds)

    def _cancel_on_signals(self) -> None:
        task = asyncio.current_task()
        assert task

        def cancel(number: int) -> None:
            if self._signal:
                os._exit(128 + number)  # at a second signal; the guardian process ends the backend
            self._signal = number
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
                asyncio.get_running_loop().add_signal_handler(number, cancel, number)


def _refuse_if_none_can_run(variants: Sequence[Variant]) -> None:
    """The baseline counts only if it is alone, since nothing could be compared with it."""
    problems = [v.problem or "; ".join(missing_files(v.deployment)) for v in variants]
    if all(problems[1:] or problems):
        raise DealerError(f"no variant can run: {variants[0].model.secrets.mask(problems[-1])}")


def _require_power_readings(catalog: Catalog, variants: Sequence[Variant]) -> None:
    matched = Sensors(catalog.cards, catalog.env, listed=catalog.devices).cards
    for variant in variants:
        gpus = [card for card in variant.deployment.cards if not is_cpu(card)]
        if unread := [card for card in gpus or ["the CPU"] if card not in matched]:
            raise DealerError(f"cannot rank by energy: {unread[0]} gives no power readings")


def _remembers_replies(deployment: Deployment) -> bool:
    """Whether it has an n-gram drafter, which would draft a second repeat from the first."""
    line = deployment.command_line()
    types = line.all_items(flags.SPEC_TYPE)
    return "--spec-default" in line.args or any(kind.startswith("ngram") for kind in types)
