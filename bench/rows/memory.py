"""Resident memory after 20,000 requests from 32 clients, and its growth since the first 5,000.

The clients send small requests as fast as the stand-in answers, and one in 10 is streamed. Every
request is a new conversation, so anything kept for each one shows as growth. The figure is the sum
of the RSS of the contender's own processes, in which shared pages count twice. Backends are left
out. It is measured once.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.bodies import question, request
from bench.contenders import PROXIES, Contender
from bench.models import paced
from bench.results import Line, Target, pick
from bench.run import Run
from bench.workload import STREAMS

MODEL = paced("model", slots=STREAMS)


def measure(run: Run) -> list[Line]:
    early, late = run.size((5_000, 20_000), quick=(320, 960))
    results = run.each(PROXIES, [MODEL], lambda c: [(_mib(c, 0, early), _mib(c, early, late))])
    last = pick(results, lambda mib: mib[1])
    return [
        Line(f"Memory after {late:,} requests", "MiB", last, [Target(100)]),
        Line(f"Growth since request {early:,}", "MiB", pick(results, lambda mib: mib[1] - mib[0])),
    ]


def _mib(contender: Contender, first: int, last: int) -> float:
    """Send the requests with these numbers, and return the contender's memory afterwards."""
    shares = [range(first + n, last, STREAMS) for n in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(partial(_send, contender), shares))
    return contender.server.resident_bytes() / 2**20


def _send(contender: Contender, numbers: range) -> None:
    with contender.client(MODEL) as client:
        for number in numbers:
            body = request(MODEL.name, question(f"What is {number}?"), 16, stream=number % 10 == 0)
            client.chat(MODEL.name, body)
