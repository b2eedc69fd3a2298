"""Samples, their targets, and the Markdown table that shows both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from bench.contenders import ALL, Dealer, LlamaSwap

T = TypeVar("T")
Samples = dict[str, list[float]]  # by contender
OURS, PEER = Dealer.name, LlamaSwap.name


@dataclass(frozen=True)
class Target:
    """A bound on our figure: a plain amount, or a multiple of another contender's figure."""

    bound: float
    of: str | None = None
    at_least: bool = False

    def describe(self, unit: str) -> str:
        amount = _amount(self.bound, unit)
        if self.of:
            amount = self.of if self.bound == 1 else f"{self.bound:g}x {self.of}"
        return f"{'≥' if self.at_least else '≤'} {amount}"

    def is_met(self, figures: Mapping[str, float]) -> bool | None:
        """Return None if the other contender has no figure. Having none ourselves is a miss."""
        if OURS not in figures:
            return False
        if self.of and self.of not in figures:
            return None
        limit = self.bound * (figures[self.of] if self.of else 1)
        return figures[OURS] >= limit if self.at_least else figures[OURS] <= limit


@dataclass(frozen=True)
class Line:
    """One measure of a row. A contender's figure is the median of its samples."""

    label: str
    unit: str
    samples: Samples
    targets: Sequence[Target] = ()

    @property
    def figures(self) -> dict[str, float]:
        return {name: median(samples) for name, samples in self.samples.items()}


def pick(results: Mapping[str, Sequence[T]], sample: Callable[[T], float]) -> Samples:
    """Take one sample from each result of each contender."""
    return {name: list(map(sample, runs)) for name, runs in results.items()}


def beyond(samples: Samples, baseline: str) -> Samples:
    """Return what the others add to the baseline, sample by sample."""
    return {
        name: [sample - base for sample, base in zip(own, samples[baseline], strict=True)]
        for name, own in samples.items()
        if name != baseline and baseline in samples
    }


def table(rows: Mapping[str, Sequence[Line]], judged: bool = True) -> str:
    """Return the rows as Markdown, with a column for each contender that has a figure."""
    measured = {name for lines in rows.values() for line in lines for name in line.samples}
    names = [kind.name for kind in ALL if kind.name in measured]
    head = ["Row", "Measure", *names, "Target"]
    cells = [head, ["---"] * len(head)]
    for row, lines in rows.items():
        for index, line in enumerate(lines):
            figures = [_amount(line.figures.get(name), line.unit) for name in names]
            verdicts = "; ".join(_verdict(line, target, judged) for target in line.targets)
            cells.append(["" if index else f"`{row}`", line.label, *figures, verdicts])
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _verdict(line: Line, target: Target, judged: bool) -> str:
    met = target.is_met(line.figures) if judged else None
    word = {True: "met", False: "**missed**", None: "not judged"}[met]
    return f"{target.describe(line.unit)}: {word}"


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"
    return f"{number}{unit}" if unit in ("", "x", "%") else f"{number} {unit}"
