"""Works through a sweep's launches, and keeps the journal."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from proxy.llama import flags
from proxy.tools.sweep.axes import value_axis
from proxy.tools.sweep.bench import Bench, Job
from proxy.tools.sweep.contest import Contest
from proxy.tools.sweep.context import Boundary, largest_context
from proxy.tools.sweep.figures import cause_of
from proxy.tools.sweep.journal import Journal
from proxy.tools.sweep.progress import Progress
from proxy.tools.sweep.results import Result, Sample
from proxy.tools.sweep.variants import Grid, Variant
from proxy.tools.sweep.workload import Workload


class Runner:
    def __init__(
        self,
        contest: Contest,
        workload: Workload,
        bench: Bench,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._contest = contest
        self._workload = workload
        self._bench = bench
        self._journal = journal
        self._progress = progress

    async def measure(self) -> None:
        contest = self._contest
        while agenda := contest.agenda():
            result = agenda[0]
            self._progress.begin(result.variant.label, contest, len(agenda))
            is_enough = partial(self._is_enough, result, contest.bar())
            log = self._journal.log(result.number)
            launch = await self._bench.run(Job(result.variant, self._workload, log, is_enough))
            self._journal.add(launch)
            result.launches.append(launch)
            self._progress.end(result, contest)

    async def search_context(self, grid: Grid, of: Result, limit: int) -> tuple[Boundary, Variant]:
        """Also returns the variant with that context."""
        earlier = {launch.key: launch for launch in self._journal.launches if not launch.samples}
        layers = None if of.failure else of.layers

        async def sized(size: int) -> Variant:
            [choice] = value_axis(flags.CONTEXT.spellings[0], [str(size)]).choices
            return await asyncio.to_thread(grid.variant, (*of.variant.choices, choice))

        async def obstacle(size: int) -> str | None:
            variant = await sized(size)
            variant = replace(variant, key=f"context-{variant.key}")
            self._progress.begin_aside(f"context {size}")
            if not (launch := earlier.get(variant.key)):
                log = self._journal.log(f"{of.number}-context")
                job = Job(variant, self._workload, log, lambda _: True, only_fitting=True)
                launch = await self._bench.run(job)
                self._journal.add(launch)
            cause = launch.failure and cause_of(launch.failure, launch.out_of_memory)
            if not cause and layers and launch.layers and launch.layers < layers:
                cause = "only {} of {} layers stay on GPU".format(*launch.layers)
            self._progress.note(f"context {size}: {cause or 'fits'}")
            return cause

        boundary = await largest_context(limit, obstacle)
        return boundary, await sized(boundary.fits) if boundary.fits else of.variant

    def _is_enough(self, result: Result, bar: float, samples: Sequence[Sample]) -> bool:
        if samples and _learns(result.variant):
            return True
        is_dropped = self._contest.is_dropped(result, bar, samples)
        return is_dropped or len(samples) >= self._contest.rules.repeats


def _learns(variant: Variant) -> bool:
    """An n-gram drafter remembers replies, so a second repeat would be handed the first."""
    line = variant.deployment.command_line()
    types = line.all_items(flags.SPEC_TYPE)
    return "--spec-default" in line.args or any(kind.startswith("ngram") for kind in types)
