"""Repeats a row's measurement over its contenders, and goes on when one of them fails."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Generic, TypeVar

from bench.client import BenchError
from bench.contenders import Contender, Dealer, Direct
from bench.models import Model

T = TypeVar("T")
Kinds = Sequence[type[Contender]]


@dataclass(frozen=True)
class Case(Generic[T]):
    """One measurement, to be made on each of some contenders with these models."""

    kinds: Kinds
    models: Sequence[Model]
    measure: Callable[[Contender], T]


def by_contender(runs: Sequence[Mapping[str, T]]) -> dict[str, list[T]]:
    """Gather each contender's results. One that failed in any run gets none."""
    finishers = [name for name in runs[0] if all(name in run for run in runs)]
    return {name: [run[name] for run in runs] for name in finishers}


@dataclass
class Run:
    """The measuring of one row: the options, and the notes and failures that came of it."""

    row: str
    seed: int = 1
    quick: bool = False
    once: bool = False
    with_peers: bool = True
    logs: Path | None = None
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    @property
    def repeats(self) -> int:
        """How often a slow measurement is made."""
        return 1 if self.quick or self.once else 3

    def random(self) -> Random:
        """Return a generator that depends on the seed and the row, whichever other rows run."""
        return Random(f"{self.seed} {self.row}")

    def repeat(self, measure: Callable[[Random], Mapping[str, T]]) -> dict[str, list[T]]:
        """Measure `repeats` times, one after another, on new random draws."""
        rng = self.random()
        return by_contender([measure(rng) for _ in range(self.repeats)])

    def each(
        self, kinds: Kinds, models: Sequence[Model], measure: Callable[[Contender], T]
    ) -> dict[str, T]:
        """Start, measure and stop one contender after another."""
        results = {}
        for kind in kinds:
            results |= self.at_once([Case([kind], models, measure)])[0]
        return results

    def at_once(self, cases: Sequence[Case[T]]) -> list[dict[str, T]]:
        """Start every contender of every case, and then measure them all at the same time.

        It saves time where they cannot disturb each other: in rows that count, and in rows that
        only wait for stand-ins.
        """
        results: list[dict[str, T]] = [{} for _ in cases]

        def take(number: int, contender: Contender) -> None:
            with self.surviving(contender.name):
                results[number][contender.name] = cases[number].measure(contender)

        with ExitStack() as stack:
            jobs = [
                (number, contender)
                for number, case in enumerate(cases)
                for contender in stack.enter_context(self.together(case.kinds, case.models))
            ]
            with ThreadPoolExecutor(max(1, len(jobs))) as pool:
                list(pool.map(lambda job: take(*job), jobs))
        return results

    @contextmanager
    def together(self, kinds: Kinds, models: Sequence[Model]) -> Iterator[list[Contender]]:
        """Start these contenders, each with backends of its own."""
        with ExitStack() as stack:
            started = []
            for kind in self._present(kinds):
                with self.surviving(kind.name):
                    started.append(stack.enter_context(kind(models)))
                    stack.callback(self._take_notes, started[-1])
            yield started

    def in_rounds(
        self, contenders: Sequence[Contender], rounds: int, measure: Callable[[Contender], T]
    ) -> dict[str, list[T]]:
        """Measure in a new order each round, so that drift hits all alike. One more warms up."""
        rng = self.random()
        results: dict[str, list[T]] = {contender.name: [] for contender in contenders}
        for _ in range(1 + rounds):
            for contender in rng.sample(contenders, len(contenders)):
                if (earlier := results.pop(contender.name, None)) is not None:
                    with self.surviving(contender.name):
                        results[contender.name] = [*earlier, measure(contender)]
        return {name: taken[1:] for name, taken in results.items()}

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """Record a contender's failure, and go on."""
        try:
            yield
        except BenchError as error:
            self.failures.append(f"{self.row}: {name} failed: {error}")

    def _present(self, kinds: Kinds) -> Iterator[type[Contender]]:
        for kind in kinds:
            if reason := kind.why_absent():
                self.notes.append(f"{kind.name} is left out: {reason}.")
            elif self.with_peers or issubclass(kind, Dealer | Direct):
                yield kind

    def _take_notes(self, contender: Contender) -> None:
        """Note failed requests and our own warnings, so that no feature is off unnoticed."""
        for error in contender.resent:
            self.notes.append(f"{self.row}: a request to {contender.name} was sent again: {error}")
        if isinstance(contender, Dealer):
            self.notes += [f"{self.row}: we logged: {text}" for text in contender.warnings()[:3]]
        if self.logs:
            self.logs.mkdir(parents=True, exist_ok=True)
            kept = tempfile.mkdtemp(prefix=f"{self.row}-{contender.name}-", dir=self.logs)
            for log in contender.folder.glob("*.log"):
                shutil.copy(log, kept)
