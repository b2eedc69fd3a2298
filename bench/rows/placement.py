"""Automatic placement: loads on mixed small and large models, and the time to place one.

Nine stand-ins of 5 to 100 GiB have four cards of 32 GiB and name none of them. One client makes 60
requests. Models are drawn by popularity, the nth as often as 1/n. Each repeat shuffles the ranks;
in the second line they go by size, as where small models embed and write titles.

We have `groups: auto`. The router evicts by measured memory and spreads every model over all
cards, so it can use their sum. `no proxy` runs one model at a time. llama-swap knows no sizes.

The time is the pure scheduler's, with 48 models that take 1 to 16 of 16 cards. It is the slowest
step between a request and its grant, at the 99th percentile of 500 requests. It is CPU time: the
scheduler never waits, so on a busy machine the clock would show other programs' time slices.
"""

import time
from collections import deque
from dataclasses import replace
from itertools import count
from random import Random
from statistics import quantiles

from bench.contenders import Contender, Dealer, Direct, Router
from bench.models import Model
from bench.results import OURS, Line, Target
from bench.run import Case, Run
from bench.workload import ask
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import ModelSpec, Spread
from tests.support.paced_backend import CARD_GIB, CONTEXT, Profile

GIB = 1 << 30
AUTO = Model("", (), {"ctx-size": CONTEXT}, settings={"groups": "auto"})
MODELS = [
    replace(AUTO, name=f"{gib}-gib", profile=Profile(0, 0, gib))
    for gib in (5, 7, 9, 12, 18, 24, 40, 55, 100)
]


def measure(run: Run) -> list[Line]:
    def count_loads(rng: Random, is_by_size: bool = False) -> dict[str, int]:
        popularity = [1 / rank for rank in range(1, len(MODELS) + 1)]
        ranked = MODELS if is_by_size else rng.sample(MODELS, len(MODELS))
        wanted = rng.choices(ranked, popularity, k=run.size(60, quick=12))

        def loads(contender: Contender) -> int:
            for model in wanted:
                ask(contender, model)
            return contender.backend_log.loads()

        return run.at_once([Case([Dealer, Router, Direct], MODELS, loads)])[0]

    targets = [Target(0.5, Direct.name), Target(1, Router.name)]
    by_size = run.repeat(lambda rng: count_loads(rng, is_by_size=True))
    steps = run.repeat(lambda rng: {OURS: _placement_ms(rng, run.size(500, quick=100))})
    return [
        Line("Loads, for small and large models", "", run.repeat(count_loads), targets),
        Line("The same, with the smaller asked more often", "", by_size, targets),
        Line("Placing a model among 16 cards", "ms", steps, [Target(5)]),
    ]


def _placement_ms(rng: Random, requests: int) -> float:
    cards = tuple(f"ROCm{number}" for number in range(16))
    specs = {}
    for number, width in enumerate([1] * 32 + [2] * 8 + [4] * 4 + [8] * 3 + [16]):
        needs = (rng.randint(4 if width == 1 else 17, CARD_GIB) * GIB,) * width
        name = f"m{number}"
        specs[name] = ModelSpec(name, (), spreads=(Spread(cards, needs),), shares=True)
    scheduler, clock = Scheduler(), count(step=60)  # a minute apart, no step waits for a timer
    scheduler.handle(events.Configured(specs, dict.fromkeys(cards, CARD_GIB * GIB)), next(clock))

    def slowest_step(ticket: int) -> float:
        pending, steps = deque([events.Requested(ticket, rng.choice(list(specs)))]), []
        is_granted = False
        while pending:
            began = time.thread_time()
            issued = scheduler.handle(pending.popleft(), next(clock))
            steps.append(time.thread_time() - began)
            is_granted |= any(isinstance(command, commands.Grant) for command in issued)
            pending += filter(None, map(_answer, issued))
        if not is_granted:
            raise RuntimeError("a request was never served")
        return max(steps)

    return 1000 * quantiles(map(slowest_step, range(1, requests + 1)), n=100)[-1]


def _answer(command: object) -> object:
    """Return the event that follows when a command succeeds at once."""
    match command:
        case commands.Inspect(model, group):
            return events.Inspected(model, group)
        case commands.Evict(backend):
            return events.Stopped(backend)
        case commands.Launch(backend):
            return events.Ready(backend)
        case commands.Grant(ticket):
            return events.Released(ticket)
    return None
