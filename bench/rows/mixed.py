"""Three agents with uneven pauses and a person chatting, on loads of unequal cost.

Four stand-ins share four cards. `large` takes all four and loads in 2.2 s. The others load in
1.2 s: `coder` and `writer` both take the last two cards, and `chat` takes the first, so it can run
beside either. An agent on each of the first three makes 12 turns of 0.1 to 0.4 s. Its pauses are
log-normal: 0.06 s at the median, one in ten over 0.3 s, 2 s at most. A person makes 6 turns of 0.3
to 0.8 s on `chat`, 1 to 4 s apart. Each repeat draws other scripts, the same for all contenders.

The scripts are also played with the person ranked first: by `X-Dealer-Priority: high` for us, and
by its model's priority in llama-swap. The router has no priorities.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

from bench.contenders import SWAPPERS, Dealer, LlamaSwap
from bench.models import paced
from bench.results import PEER, Line, Target, pick
from bench.run import Case, Kinds, Run, by_contender
from bench.workload import LOAD, SLOW_LOAD, TOKEN_SECONDS, Outcome, Turn, play

AGENTS = [
    paced("large", 0, 1, 2, 3, load=SLOW_LOAD, token=TOKEN_SECONDS),
    paced("coder", 2, 3, load=LOAD, token=TOKEN_SECONDS),
    paced("writer", 2, 3, load=LOAD, token=TOKEN_SECONDS),
]
CHAT = paced("chat", 0, load=LOAD, token=TOKEN_SECONDS)


def generate(rng: Random, turns: int, is_urgent: bool) -> list[list[Turn]]:
    """Return a script for each model. The person's is the last."""

    def pause() -> float:
        return min(2, rng.lognormvariate(math.log(0.06), 1.25))

    agents = [[Turn(m, rng.randint(10, 40), pause()) for _ in range(turns)] for m in AGENTS]
    chat = replace(CHAT, is_urgent=is_urgent)
    return [
        *agents,
        [Turn(chat, rng.randint(30, 80), rng.uniform(1, 4)) for _ in range(turns // 2)],
    ]


def measure(run: Run) -> list[Line]:
    def cases(kinds: Kinds, is_urgent: bool) -> Iterator[Case[Outcome]]:
        rng = run.random()
        for _ in range(run.repeats):
            scripts = generate(rng, run.size(12, quick=2), is_urgent)
            models = [script[0].model for script in scripts]
            yield Case(kinds, models, partial(play, scripts=scripts))

    outcomes = run.at_once([*cases(SWAPPERS, False), *cases([Dealer, LlamaSwap], True)])
    equal, ranked = by_contender(outcomes[: run.repeats]), by_contender(outcomes[run.repeats :])

    def lines(runs: dict[str, list[Outcome]], label: str, *for_person: Target) -> list[Line]:
        total = pick(runs, lambda outcome: outcome.total_wait)
        person = pick(runs, lambda outcome: max(outcome.waits[-1]))
        return [
            Line(f"{label}: total waiting", "s", total, [Target(0.5, PEER)]),
            Line("Longest wait", "s", pick(runs, lambda outcome: outcome.longest_wait)),
            Line("The person's longest wait", "s", person, for_person),
            Line("Loads", "", pick(runs, lambda outcome: outcome.loads)),
        ]

    return [
        *lines(equal, "Three agents and a person"),
        *lines(ranked, "With the person ranked first", Target(1, PEER)),
    ]
