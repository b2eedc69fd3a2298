"""Shows on standard error how far the sweep is: a line for each launch, a bar on a terminal."""

from statistics import fmean
from typing import Self

from rich import progress as bars
from rich.console import Console

from proxy.tools.sweep.contest import Contest
from proxy.tools.sweep.figures import cause_of, number
from proxy.tools.sweep.results import Result


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(20),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # the sweep shares its cores with what it measures
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        self._heading = ""
        self._waiting = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def status(self, text: str) -> None:
        self._bar.update(self._task, description=f"{text}: {self._heading}")
        if text.startswith("waiting") and text != self._waiting and self._bar.disable:
            self.note(text)
        self._waiting = text

    def begin(self, label: str, contest: Contest, due: int) -> None:
        done = _launches(contest)
        self._bar.update(self._task, completed=done, total=done + due)
        self._heading = label + _time_left(contest, due)

    def begin_aside(self, heading: str) -> None:
        self._heading = heading

    def end(self, result: Result, contest: Contest) -> None:
        goal, launch = contest.rules.goal, result.last
        if launch.failure:
            outcome = cause_of(launch.failure, launch.out_of_memory)
        else:
            outcome = f"{number(goal.score(launch.samples))} {goal.unit}"
            outcome += ", dropped" * contest.is_dropped(result, contest.bar())
        done, due = _launches(contest), len(contest.agenda())
        label = result.variant.label
        self.note(f"[{done}/{done + due}] {label}: {outcome}{_time_left(contest, due)}")


def _launches(contest: Contest) -> int:
    return sum(len(result.launches) for result in contest.results)


def _time_left(contest: Contest, due: int) -> str:
    """Waiting for cards is not counted, since there is no telling how long that takes."""
    taken = [x.seconds for result in contest.results for x in result.launches if x.samples]
    if not (taken and due):
        return ""
    seconds = round(fmean(taken) * due)
    hours, minutes = divmod(round(seconds / 60), 60)
    text = f"{seconds} s" if seconds < 90 else f"{hours} h " * bool(hours) + f"{minutes} min"
    return f" (about {text} left)"
