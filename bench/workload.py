"""Plays clients' scripts against a contender."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from threading import Event

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_after_delay

from bench.bodies import Message, message, question, request
from bench.client import CHAT, REPLY_TIMEOUT, BenchError, Client, Reply
from bench.contenders import Contender
from bench.models import Model

TOKEN_SECONDS = 0.01  # the pace of the stand-ins that scripts are played on
WATCHED_TOKEN_SECONDS = 0.005  # the pace of a stream whose gaps are measured
STREAMS = 32
IDLE_SECONDS = 10  # a pause in which a contender can do what it does when idle
# llama-swap asks for /health 0.25 s after a start, and then once a second. With loads this short
# that would be most of the difference, so loads end just before it asks. The swap row measures it.
LOAD, SLOW_LOAD = 1.22, 2.22


@dataclass(frozen=True)
class Turn:
    """One streamed request of a script."""

    model: Model
    tokens: int
    pause: float = 0  # between the previous reply's end and this request


@dataclass(frozen=True)
class Outcome:
    """What the clients of some scripts saw. A wait is a turn's time less that of its tokens."""

    seconds: float  # until the last client had finished
    waits: list[list[float]]  # for each script
    loads: int

    @property
    def total_wait(self) -> float:
        return sum(map(sum, self.waits))

    @property
    def longest_wait(self) -> float:
        return max(map(max, self.waits))


def play(contender: Contender, scripts: Sequence[Sequence[Turn]]) -> Outcome:
    """Play each script as a client with one conversation. All start together.

    A failed request is sent twice more, as the SDKs do, and the run notes it. llama.cpp's router
    (f5e6915) now and then evicts a model just as it forwards a request to it.
    """
    retrying = Retrying(
        retry=retry_if_exception_type(BenchError),
        stop=stop_after_attempt(3) | stop_after_delay(REPLY_TIMEOUT),
        before_sleep=lambda attempt: contender.resent.append(str(attempt.outcome.exception())),
        reraise=True,
    )

    def converse(number: int) -> list[float]:
        messages, waits = question(f"This is task {number}."), []
        for turn in scripts[number]:
            time.sleep(turn.pause)
            asked = time.perf_counter()
            retrying(ask, contender, turn.model, messages, turn.tokens, stream=True)
            waits.append(time.perf_counter() - asked - turn.tokens * TOKEN_SECONDS)
            messages += [message("assistant", "Done."), message("user", "Next.")]
        return waits

    began = time.perf_counter()
    with ThreadPoolExecutor(len(scripts)) as pool:
        waits = list(pool.map(converse, range(len(scripts))))
    return Outcome(time.perf_counter() - began, waits, contender.backend_log.loads())


def ask(
    contender: Contender,
    model: Model,
    messages: Sequence[Message] = (),
    tokens: int = 1,
    stream: bool = False,
) -> Reply:
    """Send one request on a new connection. The reply's seconds include any swap."""
    body = request(model.name, messages or question(), tokens, stream)
    began = time.perf_counter()
    with contender.client(model) as client:
        reply = client.chat(model.name, body)
        return Reply(reply.status, reply.body, time.perf_counter() - began)


@contextmanager
def open_streams(
    contender: Contender, models: Sequence[Model], tokens: int, over: float = 0
) -> Iterator[list[Client]]:
    """Ask each model for a stream, spread `over` some seconds, and hang up on leaving.

    Nothing reads the streams meanwhile. The kernel's buffers hold some hundreds of tokens.
    """
    with ExitStack() as stack:
        clients = []
        for number, model in enumerate(models):
            clients.append(stack.enter_context(contender.client(model)))
            body = request(model.name, question(f"This is task {number}."), tokens, stream=True)
            clients[-1].send(CHAT, body)
            time.sleep(over / len(models))
        yield clients


@contextmanager
def watched_stream(
    contender: Contender, model: Model, tokens: int = 10**6
) -> Iterator[list[float]]:
    """Read a stream from its first token to the end of the block, and note when each piece came."""
    arrivals: list[float] = []
    done = Event()

    def read(pieces: Iterator[bytes]) -> None:
        for _ in pieces:
            arrivals.append(time.perf_counter())
            if done.is_set():
                return
        raise BenchError(f"the stream from {model.name} ended early")

    with open_streams(contender, [model], tokens) as (client,), ThreadPoolExecutor(1) as pool:
        pieces = client.pieces()
        next(pieces)
        arrivals.append(time.perf_counter())
        reading = pool.submit(read, pieces)
        try:
            yield arrivals
        finally:
            done.set()
        reading.result()


def worst_gap_ms(arrivals: Sequence[float]) -> float:
    return 1000 * max(later - earlier for earlier, later in pairwise(arrivals))
