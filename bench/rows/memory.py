"""Resident memory after 5,000 requests from 32 clients, and its growth over 25,000 more.

The clients send requests as fast as the stand-in answers. Every request is a new conversation, so
anything kept for each one shows as growth. One in 10 is streamed, and one in 100 is an agent's
conversation of 30 KB. The figure is the sum of the RSS of the contender's own processes, in which
shared pages count twice. Backends are left out. It is measured once.

Failed requests are counted. Like llama-server, the stand-in closes its connection after a stream
without saying so, and at this rate a proxy that pools connections loses some requests to that.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from bench.bodies import agent_request, question, request
from bench.client import BenchError
from bench.contenders import PROXIES, Contender
from bench.models import paced
from bench.results import Line, Target, pick
from bench.run import Run
from bench.workload import STREAMS

MODEL = paced("model", slots=STREAMS)


class Footprint(NamedTuple):
    """A contender's MiB at the two readings, and how many of its requests failed."""

    early: float
    late: float
    failed: int


def measure(run: Run) -> list[Line]:
    early, late = run.size((5_000, 30_000), quick=(320, 960))
    agent = agent_request(MODEL.name, run.random(), 30_000, tokens=16)

    def body(number: int) -> bytes:
        if number % 100 == 1:
            return agent.replace(b"Answer briefly.", b"This is task %d." % number)
        return request(MODEL.name, question(f"What is {number}?"), 16, stream=number % 10 == 0)

    def send(contender: Contender, numbers: range) -> int:
        failed = 0
        with contender.client(MODEL) as client:
            for number in numbers:
                try:
                    client.chat(MODEL.name, body(number))
                except BenchError:
                    failed += 1
                    if failed > len(numbers) / 2:  # refusing requests takes little memory
                        raise
        return failed

    def footprint(contender: Contender) -> list[Footprint]:
        sizes, failed = [], 0
        with ThreadPoolExecutor(STREAMS) as pool:
            for numbers in range(early), range(early, late):
                shares = [numbers[n::STREAMS] for n in range(STREAMS)]
                failed += sum(pool.map(partial(send, contender), shares))
                sizes.append(contender.server.resident_bytes() / 2**20)
        return [Footprint(*sizes, failed)]

    results = run.each(PROXIES, [MODEL], footprint)
    growth = pick(results, lambda r: r.late - r.early)
    return [
        Line(
            f"Memory after {late:,} requests", "MiB", pick(results, lambda r: r.late), [Target(100)]
        ),
        Line(f"Growth since request {early:,}", "MiB", growth),
        Line("Failed requests", "", pick(results, lambda r: r.failed)),
    ]
