"""A long prompt on a model with a prefill group, while its main group streams another reply.

Both groups are real llama-servers with a tiny model, on one CPU thread each. What is simulated is
the difference in their speed: the main group has a microbatch so small that it prefills about three
times slower. The table has the speeds that were reached. The prompt has 5,000 tokens, and its time
includes the prefill group's load, the save and the restore. `no proxy` is the main group alone,
which is also all that the peers offer.

The stream's speed from that request to its first token is compared with the speed of the same
tokens in an undisturbed stream.
"""

import time
from bisect import bisect
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from bench.bodies import Message, notes
from bench.contenders import Contender, Dealer, Direct
from bench.models import gguf_file, real
from bench.processes import wait_until
from bench.results import Line, Target, pick
from bench.run import Run
from bench.workload import ask, watched_stream

SLOW_MICROBATCH = 2


@dataclass(frozen=True)
class Handover:
    """What one contender made of the long prompt."""

    seconds: float
    prefill_rate: float
    stream_percent: float


class DealerWithSpareCard(Dealer):
    """llama-dealer with one more group, which no model runs on."""

    def config(self) -> dict[str, Any]:
        config = super().config()
        config["groups"]["spare"] = {"cards": ["CPU1"]}
        return config


def measure(run: Run) -> list[Line]:
    tokens = run.size(5000, quick=2000)
    file = gguf_file("tiny-llama")
    model = real("model", file, ctx_size=32768, parallel=2, ubatch_size=SLOW_MICROBATCH)
    prefill = {"groups": ["spare"], "args": "--ubatch-size 512", "min_tokens": tokens // 2}
    model = replace(model, settings={"prefill": prefill})

    def both(rng: Random) -> dict[str, Handover]:
        prompt = notes(rng, tokens)
        return run.each([DealerWithSpareCard, Direct], [model], lambda c: _hand_over(c, prompt))

    runs = run.repeat(both)
    first_token = pick(runs, lambda result: result.seconds)
    speed = pick(runs, lambda result: result.stream_percent)
    label = f"First token of {tokens:,}, with a faster prefill group"
    return [
        Line(label, "s", first_token, [Target(0.5, Direct.name)]),
        Line("Speed of the group that prefilled", "tok/s", pick(runs, lambda r: r.prefill_rate)),
        Line("Speed that another stream keeps", "%", speed, [Target(90, at_least=True)]),
    ]


def _hand_over(contender: Contender, prompt: list[Message]) -> Handover:
    (model,) = contender.models
    with watched_stream(contender, model) as beside:
        wait_until(lambda: len(beside) > 20, "the stream's first tokens")
        began = time.perf_counter()
        seconds = ask(contender, model, prompt).seconds
        wait_until(lambda: beside[-1] > began + seconds, "the stream to go on")
    first, last = bisect(beside, began) - 1, bisect(beside, began + seconds)
    with watched_stream(contender, model) as alone:
        wait_until(lambda: len(alone) > last, "the undisturbed stream")
    percent = 100 * (alone[last] - alone[first]) / (beside[last] - beside[first])
    tokens, prefill_seconds = max(contender.backend_log.prefills())
    return Handover(seconds, tokens / prefill_seconds, percent)
