"""The worst gap in a stream while something else is stuck or crowded.

A stand-in on the first card sends a token every 5 ms, and the gap includes those 5 ms. Meanwhile:

- A sensor hangs: a file of the second card's mock /sys never answers. Two models on that card are
  swapped eight times, with a scrape of /metrics after each. The peers read no sensors.
- A model file blocks in open(), as on a sleeping NAS. That model is asked for, the models are
  listed six times, and two others are swapped eight times. The peers open no model files.
- 1,000 requests for 100 models wait for a busy card, and after two seconds all hang up.
- The contender starts with 2,000 models at a URL (llama-swap's `peers`; the router has none). The
  stream is from the last of them, and its first token ends the start-up.
"""

import fcntl
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from bench.client import HOST, BenchError
from bench.contenders import SWAPPERS, Contender, Dealer, Direct, LlamaSwap
from bench.models import Model, paced
from bench.results import Line, Target, pick
from bench.run import Kinds, Run
from bench.workload import WATCHED_TOKEN_SECONDS, ask, open_streams, watched_stream, worst_gap_ms

BYSTANDER = paced("bystander", 0, token=WATCHED_TOKEN_SECONDS)
SWAPPED = [paced(name, 1) for name in "ab"]
ASLEEP = paced("asleep", 2)
BUSY = paced("busy", 1, token=1)


def measure(run: Run) -> list[Line]:
    def gap(
        label: str, kinds: Kinds, models: Sequence[Model], disturb: Callable[..., None]
    ) -> Line:
        def watch(contender: Contender) -> float:
            with watched_stream(contender, BYSTANDER) as arrivals:
                disturb(contender)
            return worst_gap_ms(arrivals)

        samples = run.repeat(lambda _: run.each(kinds, [BYSTANDER, *models], watch))
        return Line(label, "ms", samples, [Target(50)])

    wanted = [paced(f"m{n}", 1) for n in range(run.size(100, quick=10))]
    crowd = f"While {10 * len(wanted):,} requests for {len(wanted)} models wait and hang up"
    return [
        gap("Worst gap in a stream while a sensor hangs", [Dealer], SWAPPED, _hang_sensor),
        gap("While a model file blocks", [Dealer], [*SWAPPED, ASLEEP], _block_file),
        gap(crowd, SWAPPERS, [BUSY, *wanted], lambda contender: _crowd(contender, 10 * wanted)),
        *_start_with_urls(run, run.size(2000, quick=100)),
    ]


def _swap(dealer: Dealer) -> None:
    for model in 4 * SWAPPED:
        ask(dealer, model)
        with dealer.client(model) as client:
            client.call("/metrics")


def _hang_sensor(dealer: Dealer) -> None:
    with dealer.machine.gpus[1].hung():
        _swap(dealer)


def _block_file(dealer: Dealer) -> None:
    # While this process has a write lease, the kernel makes any other's open() wait.
    with (dealer.folder / f"{ASLEEP.name}.gguf").open("ab", buffering=0) as file:
        file.write(bytes(32))  # so that nothing known about the file still holds
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # unlike SIGIO, it is ignored by default
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        with open_streams(dealer, [ASLEEP], tokens=1), ExitStack() as listings:
            for _ in range(6):
                listings.enter_context(dealer.client(ASLEEP)).send("/v1/models", b"")
            _swap(dealer)
            if fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_WRLCK:
                raise BenchError("nothing tried to open the file, so nothing blocked")


def _crowd(contender: Contender, models: Sequence[Model]) -> None:
    with watched_stream(contender, BUSY):
        with open_streams(contender, models, tokens=1, over=1) as clients:
            time.sleep(2)
            if answered := sum(client.has_answer() for client in clients):
                raise BenchError(f"{answered} requests were answered, though their card was busy")
        time.sleep(1)


def _start_with_urls(run: Run, count: int) -> list[Line]:
    names = [*(f"m{n}" for n in range(count - 1)), BYSTANDER.name]

    class DealerWithUrls(Dealer):
        """llama-dealer with only `url` models."""

        def config(self) -> dict[str, Any]:
            return super().config() | {"models": {name: {"url": url} for name in names}}

    class LlamaSwapWithPeer(LlamaSwap):
        """llama-swap with only a peer's models."""

        def config(self) -> dict[str, Any]:
            return super().config() | {"peers": {"peer": {"proxy": url, "models": names}}}

    def watch(contender: Contender) -> tuple[float, float]:
        with watched_stream(contender, BYSTANDER) as arrivals:
            time.sleep(1.5)
        return arrivals[0] - contender.server.started_at, worst_gap_ms(arrivals)

    with Direct([BYSTANDER]) as remote:
        ask(remote, BYSTANDER)
        url = f"http://{HOST}:{remote.running[BYSTANDER.name].port}"
        runs = run.repeat(lambda _: run.each([DealerWithUrls, LlamaSwapWithPeer], [], watch))
    label = f"Just after a start with {count:,} `url` models"
    return [
        Line(label, "ms", pick(runs, lambda result: result[1]), [Target(50)]),
        Line("From that start to the first token", "s", pick(runs, lambda result: result[0])),
    ]
