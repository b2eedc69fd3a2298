"""Scores what was measured, decides which run is next, and tells a lead from noise.

Every rate is a sum of tokens over a sum of seconds, never a mean of rates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean, variance

from proxy.records import Usage
from proxy.tools.sweep.variants import Variant

_LARGE_GRID = 8  # from this many variants on, clear losers are dropped
_CLEAR_LOSS = 0.8  # a clear loser's best sample is below this share of the leader's worst
_SIGNIFICANCE = 0.05
_INTEGRATION_STEPS = 500


@dataclass(frozen=True)
class Sample:
    """One measured reply."""

    usage: Usage
    output_hash: str
    joules: float | None = None


@dataclass
class Run:
    """What one backend showed, from its start until it had gone. The resume file keeps these."""

    key: str  # of its variant
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None
    out_of_memory: bool = False
    seconds: float = 0
    resident_bytes: int | None = None
    anonymous_bytes: int | None = None
    layers: tuple[int, int] | None = None  # on GPU, and in all
    pipelined: bool | None = None


@dataclass(eq=False)
class Result:
    """A variant with its runs so far."""

    number: int  # from 1, as in the name of its log
    variant: Variant
    runs: list[Run] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [sample for run in self.runs for sample in run.samples]

    @property
    def failure(self) -> str | None:
        """The first failure. One is enough: a setting that works only at times is of no use."""
        return self.variant.problem or next((run.failure for run in self.runs if run.failure), None)

    @property
    def out_of_memory(self) -> bool:
        return any(run.out_of_memory for run in self.runs)

    @property
    def hashes(self) -> list[str]:
        return list(dict.fromkeys(sample.output_hash for sample in self.samples))

    @property
    def layers(self) -> tuple[int, int] | None:
        """The layers on GPU and in all, of the run with the fewest on GPU."""
        return min((run.layers for run in self.runs if run.layers), default=None)


def total_usage(samples: Sequence[Sample]) -> Usage:
    return sum((sample.usage for sample in samples), Usage())


class Goal(StrEnum):
    """What the variants are ranked by."""

    OUTPUT = "output"
    PREFILL = "prefill"
    ENERGY = "energy"

    @property
    def unit(self) -> str:
        return "tokens per watt-hour" if self is Goal.ENERGY else f"{self} tok/s"

    def score(self, samples: Sequence[Sample]) -> float | None:
        """Return the score of the samples taken together. Higher is better."""
        usage = total_usage(samples)
        if self is not Goal.ENERGY:
            return usage.output_rate if self is Goal.OUTPUT else usage.prefill_rate
        joules = [sample.joules for sample in samples if sample.joules]
        is_complete = samples and len(joules) == len(samples)
        return usage.generated_tokens / sum(joules) * 3600 if is_complete else None

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        """Return the score of each sample that has one."""
        return [score for sample in samples if (score := self.score([sample]))]


@dataclass(frozen=True)
class Rules:
    """What counts, and how much is measured."""

    goal: Goal = Goal.OUTPUT
    repeats: int = 5  # samples in each run
    rounds: int = 3  # runs of the best two variants and of the baseline
    drops_losers: bool = True


class Ranking:
    """The order of the results, and the runs still due. Both follow from the results alone."""

    def __init__(self, results: Sequence[Result], rules: Rules) -> None:
        self.results = results
        self.rules = rules
        self.baseline = results[0]
        self._scores: dict[tuple[int, int], float | None] = {}

    def score(self, result: Result) -> float | None:
        version = result.number, len(result.runs)
        if version not in self._scores:
            score = None if result.failure else self.rules.goal.score(result.samples)
            self._scores[version] = score
        return self._scores[version]

    def ranked(self) -> list[Result]:
        """Return the results that have a score, best first."""
        return sorted(filter(self.score, self.results), key=lambda r: -(self.score(r) or 0))

    def due(self) -> list[Result]:
        """Return one entry for each run that is due as things stand, in order."""
        cutoff = self.cutoff()
        alive = [r for r in self.results if not (r.failure or self.is_dropped(r, cutoff))]
        unmeasured = [r for r in alive if len(r.samples) < self.rules.repeats]
        if sum(not result.failure for result in self.results) < 2:
            return unmeasured
        # The best of many looks better than it is, and one process can be luckier than the next.
        # So the best two and the baseline are run again, alternately.
        best_two = list(dict.fromkeys(self.ranked() + unmeasured))[:2]
        finalists = {*best_two, self.baseline}.intersection(alive)
        return unmeasured + [
            result
            for round_ in range(self.rules.rounds)
            for result in sorted(finalists, key=lambda r: -r.number)
            if len(result.runs) + (result in unmeasured) <= round_
        ]

    def cutoff(self) -> float:
        """Return the score that a variant must reach once, or be dropped as a clear loser."""
        if not self.rules.drops_losers or len(self.results) < _LARGE_GRID:
            return 0
        leader = next((r for r in self.ranked() if len(r.samples) >= self.rules.repeats), None)
        return _CLEAR_LOSS * min(self.rules.goal.scores(leader.samples)) if leader else 0

    def is_dropped(self, result: Result, cutoff: float, running: Sequence[Sample] = ()) -> bool:
        """Whether the result is a clear loser. `running` are the samples of a run under way."""
        samples = [*result.samples, *running]
        if result is self.baseline or not 2 <= len(samples) < self.rules.repeats:
            return False
        return max(self.rules.goal.scores(samples), default=cutoff) < cutoff

    def ties(self) -> list[Result]:
        """Return the results whose gap to the leader is within the noise of samples or of runs."""
        ranked, cutoff, goal = self.ranked(), self.cutoff(), self.rules.goal
        # Among many variants, some pair always lies far apart by chance (Bonferroni's correction).
        level = _SIGNIFICANCE / max(1, len(ranked) - 1)
        # Samples are compared as seconds per token, whose mean is the inverse of the score.
        samples = {r: [1 / score for score in goal.scores(r.samples)] for r in ranked}
        # Runs are compared as logarithms, since a faster variant's runs differ by more tok/s.
        runs = {
            r: [math.log(score) for run in r.runs if (score := goal.score(run.samples))]
            for r in ranked
        }
        repeated = [scores for scores in runs.values() if len(scores) > 1]

        def is_beaten(other: Result, leader: Result) -> bool:
            p_values = [welch_p_value(samples[leader], samples[other])]
            if repeated:
                p_values.append(_pooled_p_value(runs[leader], runs[other], repeated))
            return self.is_dropped(other, cutoff) or max(p_values) < level

        return [other for other in ranked[1:] if not is_beaten(other, ranked[0])]


def welch_p_value(one: Sequence[float], other: Sequence[float]) -> float:
    """Welch's t-test: how often two sets with the same true mean lie this far apart."""
    if len(one) < 2 or len(other) < 2:
        return 1
    gap = abs(fmean(one) - fmean(other))
    spread, other_spread = variance(one) / len(one), variance(other) / len(other)
    total = spread + other_spread
    if total == 0:
        return 0 if gap else 1
    share = spread / total
    freedom = 1 / (share**2 / (len(one) - 1) + (1 - share) ** 2 / (len(other) - 1))
    return t_tail(gap / math.sqrt(total), freedom)


def _pooled_p_value(
    one: Sequence[float], other: Sequence[float], pool: Sequence[Sequence[float]]
) -> float:
    """Student's t-test, for sets too small to show their own variance. `pool` supplies that."""
    freedom = sum(len(values) - 1 for values in pool)
    noise = sum((len(values) - 1) * variance(values) for values in pool) / freedom
    gap, spread = abs(fmean(one) - fmean(other)), noise * (1 / len(one) + 1 / len(other))
    if spread == 0:
        return 0 if gap else 1
    return t_tail(gap / math.sqrt(spread), freedom)


def t_tail(t: float, freedom: float) -> float:
    """Return P(|T| > t) for Student's distribution, by numerical integration.

    With t = sqrt(freedom) * tan(a), the density becomes a power of cos(a) on a finite range.
    """
    start = math.atan(t / math.sqrt(freedom))
    step = (math.pi / 2 - start) / _INTEGRATION_STEPS
    angles = (start + (n + 0.5) * step for n in range(_INTEGRATION_STEPS))
    area = step * sum(abs(math.cos(angle)) ** (freedom - 1) for angle in angles)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    return min(1, 2 * scale * area / math.sqrt(math.pi))
