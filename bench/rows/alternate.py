"""One client alternates between two conflicting models, so lingering for it can only hurt.

Two stand-ins share one card and load in 1.2 s. The client makes 10 one-token turns with no pause,
each on the other model. `no proxy` is the loads alone.
"""

from bench.contenders import SWAPPERS, Direct
from bench.models import paced
from bench.results import Line, Target, pick
from bench.run import Case, Run, by_contender
from bench.workload import LOAD, TOKEN_SECONDS, Turn, play


def measure(run: Run) -> list[Line]:
    models = [paced(name, load=LOAD, token=TOKEN_SECONDS) for name in "ab"]
    script = [Turn(models[n % 2], tokens=1) for n in range(run.size(10, quick=2))]
    case = Case([*SWAPPERS, Direct], models, lambda contender: play(contender, [script]))
    runs = by_contender(run.at_once([case] * run.repeats))
    total = pick(runs, lambda outcome: outcome.total_wait)
    return [Line("One client alternating: total waiting", "s", total, [Target(1.2, Direct.name)])]
