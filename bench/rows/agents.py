"""Two agents on conflicting models.

Two stand-ins share one card and load in 1.2 s. Each agent makes 10 streamed turns of 0.15 s, with
0.03 s for a tool between them. Both start together, with nothing loaded.
"""

from bench.contenders import SWAPPERS
from bench.models import paced
from bench.results import PEER, Line, Target, pick
from bench.run import Case, Run, by_contender
from bench.workload import LOAD, TOKEN_SECONDS, Turn, play


def measure(run: Run) -> list[Line]:
    models = [paced(name, load=LOAD, token=TOKEN_SECONDS) for name in "ab"]
    scripts = [[Turn(model, 15, pause=0.03)] * run.size(10, quick=2) for model in models]
    case = Case(SWAPPERS, models, lambda contender: play(contender, scripts))
    runs = by_contender(run.at_once([case] * run.repeats))
    total = pick(runs, lambda outcome: outcome.total_wait)
    return [
        Line("Two agents on conflicting models: total waiting", "s", total, [Target(0.5, PEER)]),
        Line("Longest wait", "s", pick(runs, lambda outcome: outcome.longest_wait)),
        Line("Loads", "", pick(runs, lambda outcome: outcome.loads)),
    ]
