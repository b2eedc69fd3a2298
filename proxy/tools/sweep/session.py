"""One sweep from start to report, whether it ends or is interrupted."""

import asyncio
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from proxy.errors import DealerError
from proxy.kv.identity import digest
from proxy.process.child import Supervisor
from proxy.tools.proxy_client import ProxyClient
from proxy.tools.sweep import table
from proxy.tools.sweep.bench import Bench
from proxy.tools.sweep.cards import Lender
from proxy.tools.sweep.contest import Contest, Rules
from proxy.tools.sweep.context import Boundary, trained_context
from proxy.tools.sweep.figures import rows_of
from proxy.tools.sweep.journal import Journal, default_folder
from proxy.tools.sweep.paste import as_configuration
from proxy.tools.sweep.plot import plot
from proxy.tools.sweep.progress import Progress
from proxy.tools.sweep.results import Result
from proxy.tools.sweep.runner import Runner
from proxy.tools.sweep.sheet import write_csv
from proxy.tools.sweep.variants import Grid, Variant
from proxy.tools.sweep.workload import Workload

TRAINED = -1  # as a limit on the context: the model's own length


@dataclass(frozen=True)
class Order:
    grid: Grid
    variants: list[Variant]
    workload: Workload
    rules: Rules
    context_limit: int | None
    folder: Path | None
    fresh: bool


class Session:
    def __init__(self, order: Order, remote: ProxyClient) -> None:
        self._order = order
        self._remote = remote
        results = [Result(number, variant) for number, variant in enumerate(order.variants, 1)]
        self._contest = Contest(results, order.rules)
        self._context: tuple[Boundary, Variant] | None = None
        self._signal = 0

    def run(self) -> int:
        """Returns the exit status."""
        order = self._order
        if order.context_limit == TRAINED:
            trained_context(order.variants[0].deployment)  # better to fail now than hours on
        sweep = digest([variant.key for variant in order.variants], order.workload)
        try:
            folder = order.folder or default_folder(order.grid.model.name, sweep)
            with Journal(folder, sweep, order.fresh) as journal:
                return self._run(journal)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = error.filename or "the sweep's files"
            raise DealerError(f"cannot write {where}: {error.strerror}") from None

    def _run(self, journal: Journal) -> int:
        by_key = {result.variant.key: result for result in self._contest.results}
        for launch in journal.launches:
            if launch.key in by_key:
                by_key[launch.key].launches.append(launch)
        but = ", without --fresh," * self._order.fresh
        again = f"the same command{but} goes on from {journal.folder}"
        try:
            with Supervisor() as supervisor, Progress() as progress:
                asyncio.run(self._work(journal, supervisor, progress))
        except asyncio.CancelledError:
            self._report(journal.folder)
            print(f"Interrupted, so this is not final; {again}.")
            return 128 + self._signal
        except DealerError as error:
            if not self._report(journal.folder):
                raise
            raise DealerError(f"{error}\nThe sweep is not finished; {again}.") from None
        self._report(journal.folder)
        ranked = self._contest.ranked()
        winner = ranked[0].variant if ranked else None
        if self._context:
            print(_about(self._context[0]))
            winner = self._context[1] if self._context[0].fits else winner
        journal.finish()
        if winner is None:
            raise DealerError(f"no variant could be measured; see {journal.folder / 'logs'}")
        text = as_configuration(winner, self._order.grid.catalog.config)
        (journal.folder / "winner.yaml").write_text(text)
        print(f"\n{text}", end="")
        return 0

    async def _work(self, journal: Journal, supervisor: Supervisor, progress: Progress) -> None:
        order, contest = self._order, self._contest
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._stop, task, number)
        count = len(order.variants)
        progress.note(f"{order.grid.model.name}: {count} variant{'s' * (count > 1)}.")
        if journal.launches:
            progress.note(f"Resuming from {journal.folder}; --fresh would start again.")
        lender = Lender(self._remote, progress.note, progress.status)
        bench = Bench(order.grid.catalog, supervisor, lender, progress.status)
        runner = Runner(contest, order.workload, bench, journal, progress)
        await runner.measure()
        best = next(iter(contest.ranked()), contest.baseline)
        if (limit := order.context_limit) and (best.out_of_memory or not best.failure):
            limit = trained_context(best.variant.deployment) if limit == TRAINED else limit
            self._context = await runner.search_context(order.grid, best, limit)

    def _stop(self, task: asyncio.Task[object], number: int) -> None:
        if self._signal:
            os._exit(128 + number)  # the guardian ends the backend
        self._signal = number
        task.cancel()

    def _report(self, folder: Path) -> bool:
        """False if there is nothing to report yet."""
        contest, grid = self._contest, self._order.grid
        if not any(result.launches for result in contest.results):
            return False
        rows = rows_of(contest)
        write_csv(folder / "results.csv", grid.axes, rows)
        svg = plot(grid.model.name, contest.rules.goal, rows)
        (folder / "results.svg").write_text(svg, encoding="utf-8")
        table.show(contest, rows)
        print(f"Wrote results.csv and results.svg to {folder}.")
        return True


def _about(boundary: Boundary) -> str:
    if not boundary.fits:
        return f"No context fits, not even {boundary.fails}: {boundary.cause}."
    above = f"{boundary.fails}: {boundary.cause}" if boundary.fails else "the search ends there"
    advice = "It is set below, but was neither timed nor filled, so leave a margin."
    return f"Largest context that fits: {boundary.fits} ({above}). {advice}"
