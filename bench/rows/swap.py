"""The time that a swap adds to the backend's own exit and load, with nothing to save or restore.

One client asks for one token from a model that is not loaded, which evicts an idle one. The request
is too short for a snapshot; the warm and snapshot rows have those. `no proxy` makes the same exits,
starts and requests, and asks for /health every 2 ms. The figure is the median of a contender's
differences from that, over 5 rounds of one swap each.

What a proxy adds depends on where in its polling period a load ends. So the stand-ins' load times
are spread evenly over a whole second, from 0.3 to 1.3 s. The second line swaps two SmolLM2 files on
the real llama-server. It has one load time, and so no such spread.
"""

from itertools import cycle

from bench.contenders import SWAPPERS, Contender, Direct
from bench.models import Model, paced, smol_pair
from bench.results import Line, Samples, Target, beyond
from bench.run import Run
from bench.workload import ask


def measure(run: Run) -> list[Line]:
    swaps, offset = run.size(5, quick=1), run.random().random()
    spread = [paced(f"m{n}", load=0.3 + (n + offset) / swaps) for n in range(swaps)]
    on_stand_ins = _added(run, [paced("first"), *spread], swaps)
    return [
        Line("Added to a swap, with no save or restore", "ms", on_stand_ins, [Target(50)]),
        Line("The same on the real llama-server", "ms", _added(run, smol_pair(), swaps)),
    ]


def _added(run: Run, models: list[Model], swaps: int) -> Samples:
    with run.together([*SWAPPERS, Direct], models) as contenders:
        order = {contender: cycle(models) for contender in contenders}

        def swap_ms(contender: Contender) -> float:
            return 1000 * ask(contender, next(order[contender])).seconds

        return beyond(run.in_rounds(contenders, swaps, swap_ms), Direct.name)
