"""Decides what to measure next, and who leads. It keeps no state beyond the results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.tools.sweep.noise import chance_of_gap, chance_of_pooled_gap
from proxy.tools.sweep.results import Goal, Result, Sample

LARGE_GRID = 8
CLEAR_LOSS = 0.8  # its best repeat against the leader's worst
_FALSE_LEADS = 0.05


@dataclass(frozen=True)
class Rules:
    goal: Goal = Goal.OUTPUT
    repeats: int = 5
    rounds: int = 3
    drops_losers: bool = True


class Contest:
    def __init__(self, results: Sequence[Result], rules: Rules) -> None:
        self.results = results
        self.rules = rules
        self.baseline = results[0]
        self._scores: dict[tuple[int, int], float | None] = {}

    def score(self, result: Result) -> float | None:
        state = result.number, len(result.launches)
        if state not in self._scores:
            self._scores[state] = None if result.failure else self.rules.goal.score(result.samples)
        return self._scores[state]

    def ranked(self) -> list[Result]:
        """Those that have a score, best first."""
        return sorted(filter(self.score, self.results), key=lambda r: -(self.score(r) or 0))

    def agenda(self) -> list[Result]:
        """One entry for each launch that is due as things stand, in order."""
        rules, bar = self.rules, self.bar()
        alive = {r: None for r in self.results if not (r.failure or self.is_dropped(r, bar))}
        first = [r for r in alive if len(r.samples) < rules.repeats]
        # The best of many looks better than it is, and one process can be luckier than the
        # next. So the contenders and the baseline start afresh, in turns.
        contenders = dict.fromkeys([*list(dict.fromkeys(self.ranked() + first))[:2], self.baseline])
        has_rival = sum(not result.failure for result in self.results) > 1
        again = [
            (done, -result.number, result)
            for result in contenders
            if result in alive and has_rival
            for done in range(len(result.launches) + (result in first), rules.rounds)
        ]
        return first + [result for *_, result in sorted(again, key=lambda entry: entry[:2])]

    def bar(self) -> float:
        """A variant that never reaches this is a clear loser."""
        if not self.rules.drops_losers or len(self.results) < LARGE_GRID:
            return 0
        measured = (r for r in self.ranked() if len(r.samples) >= self.rules.repeats)
        leader = next(measured, None)
        return CLEAR_LOSS * min(self.rules.goal.scores(leader.samples)) if leader else 0

    def is_dropped(self, result: Result, bar: float, more: Sequence[Sample] = ()) -> bool:
        samples = [*result.samples, *more]
        if result is self.baseline or not 2 <= len(samples) < self.rules.repeats:
            return False
        return max(self.rules.goal.scores(samples), default=bar) < bar

    def ties(self) -> list[Result]:
        """Those whose gap to the leader is within the noise of repeats, or that of launches."""
        ranked, bar, goal = self.ranked(), self.bar(), self.rules.goal
        # Among many variants, some pair always lies far apart by chance.
        level = _FALSE_LEADS / max(1, len(ranked) - 1)
        # Seconds per token, whose mean is the inverse of the score.
        repeats = {r: [1 / score for score in goal.scores(r.samples)] for r in ranked}
        # Logarithms, since a faster variant's launches differ by more tok/s.
        launches = {
            r: [math.log(score) for x in r.launches if (score := goal.score(x.samples))]
            for r in ranked
        }
        relaunched = [scores for scores in launches.values() if len(scores) > 1]

        def is_beaten(other: Result, leader: Result) -> bool:
            chances = [chance_of_gap(repeats[leader], repeats[other])]
            if relaunched:
                chances.append(chance_of_pooled_gap(launches[leader], launches[other], relaunched))
            return self.is_dropped(other, bar) or max(chances) < level

        return [other for other in ranked[1:] if not is_beaten(other, ranked[0])]
