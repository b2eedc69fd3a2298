"""The latency added to a request: small, large, beside 32 streams, and on the real llama-server.

One client sends requests back to back over a kept connection, so work that a proxy puts off until
after a reply delays the next request. All contenders run at once, each with a backend of its own,
and are measured in 11 shuffled rounds. A round's sample is its median less that of `no proxy`.

The stand-in answers at once, not streamed. The small body is a two-message chat. The large one is
an agent's conversation: ten tools and some 300 messages. The stand-in cannot save that, so for this
line alone our KV store is off, though we still hash the prompt. Each of the 32 streams gets a token
every 20 ms. The real llama-server answers one token from a tiny model.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from bench.bodies import agent_request, question, request
from bench.contenders import ALL, Contender, Direct
from bench.models import Model, gguf_file, paced, real
from bench.results import PEER, Line, Samples, Target, beyond
from bench.run import Run
from bench.workload import STREAMS, open_streams

ROUND_SECONDS = 0.1
NAME = "model"


def measure(run: Run) -> list[Line]:
    def added(model: Model, one_round: Callable[[Contender], float]) -> Samples:
        with run.together(ALL, [model]) as contenders:
            return beyond(run.in_rounds(contenders, run.size(11, quick=1), one_round), Direct.name)

    def alone(body: bytes) -> Callable[[Contender], float]:
        return partial(_round_trip_ms, body=body)

    stand_in, small = paced(NAME), request(NAME, question(), tokens=32)
    large = agent_request(NAME, run.random(), 400_000, tokens=32)
    unsaved = replace(stand_in, settings={"kv_cache": False})
    streaming = paced(NAME, token=0.02, slots=2 * STREAMS)
    tiny = real(NAME, gguf_file("tiny-llama"), ctx_size=512)
    samples = {
        "Latency added to a small request": added(stand_in, alone(small)),
        f"The same beside {STREAMS} streams": added(streaming, _beside_streams),
        "The same on the real llama-server": added(tiny, alone(request(NAME, question(), 1))),
        "Latency added to a 400 KB request": added(unsaved, alone(large)),
    }
    return [Line(label, "ms", taken, [Target(1, PEER)]) for label, taken in samples.items()]


def _round_trip_ms(contender: Contender, body: bytes) -> float:
    with contender.client(contender.models[0]) as client:
        client.chat(NAME, body)  # this one pays for the connection
        seconds, end = [], time.monotonic() + ROUND_SECONDS
        while not seconds or time.monotonic() < end:
            seconds.append(client.chat(NAME, body).seconds)
    return 1000 * median(seconds)


def _beside_streams(contender: Contender) -> float:
    with open_streams(contender, [contender.models[0]] * STREAMS, tokens=12, over=0.02) as clients:
        milliseconds = _round_trip_ms(contender, request(NAME, question(), tokens=0))
        for client in clients:
            client.receive_chat(NAME)
    return milliseconds
