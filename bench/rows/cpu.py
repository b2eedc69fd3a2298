"""CPU time for each streamed token, with one stream and with 32.

The stand-in streams in llama-server's event shape: 300 tokens 3 ms apart to one client, or 200
tokens 5 ms apart to each of 32. The cost is the user and system time of all the contender's own
processes and threads, from the kernel's CPU clocks, divided by the tokens. Five rounds follow each
other with no gap, so a request's fixed cost and any work that is put off are counted too.
"""

from functools import partial
from itertools import pairwise

from bench.client import BenchError
from bench.contenders import PROXIES, Contender
from bench.models import paced
from bench.results import PEER, Line, Target
from bench.run import Run
from bench.workload import STREAMS, open_streams


def measure(run: Run) -> list[Line]:
    cases = [
        ("CPU for each streamed token", 1, 300, 0.003),
        (f"The same with {STREAMS} streams", STREAMS, 200, 0.005),
    ]
    lines = []
    for label, streams, tokens, pace in cases:
        rounds, tokens = run.size((5, tokens), quick=(1, 100))
        cost = partial(_microseconds, streams=streams, tokens=tokens, rounds=rounds)
        samples = run.each(PROXIES, [paced("model", token=pace, slots=STREAMS)], cost)
        lines.append(Line(label, "µs", samples, [Target(1, PEER)]))
    return lines


def _microseconds(contender: Contender, streams: int, tokens: int, rounds: int) -> list[float]:
    (model,), readings = contender.models, []
    for length in [1] + [tokens] * rounds:  # the first round loads the model
        with open_streams(contender, [model] * streams, length, over=0.01) as clients:
            for client in clients:
                received = client.receive_chat(model.name).body.count(b'"delta":{"content":')
                if received != length:
                    raise BenchError(f"{received} of {length} tokens arrived")
        readings.append(contender.server.cpu_seconds())
    return [1e6 * (after - before) / (streams * tokens) for before, after in pairwise(readings)]
