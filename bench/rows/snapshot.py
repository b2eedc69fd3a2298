"""A snapshot of over 2 GiB: what saving and restoring it cost.

A tiny model with very wide attention gets a conversation of 1,200 tokens on the real llama-server.
After 10 s of idleness a conflicting stand-in is asked for one token. The first model is then loaded
again by a short request, the snapshot is dropped from the page cache, and the conversation goes on.
That turn, less the backend's own prefill and output time, is what the restore adds. All but the
prefill is done three times; we need not save again for the few tokens that the later rounds add.

`no proxy` makes the same exits and starts, and calls llama-server's own save and restore. All the
while a stand-in on another card streams a token every 5 ms. The peers keep no snapshots.
"""

import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench.bodies import Message, followed_up, notes
from bench.client import BenchError
from bench.contenders import Contender, Dealer, Direct
from bench.models import Model, paced, real
from bench.processes import drop_from_page_cache
from bench.results import Line, Target, beyond, pick
from bench.run import Run
from bench.workload import IDLE_SECONDS, WATCHED_TOKEN_SECONDS, ask, watched_stream, worst_gap_ms
from tests.support.models import TinyModel

BYSTANDER = paced("bystander", token=WATCHED_TOKEN_SECONDS)


@dataclass(frozen=True)
class Costs:
    """What one round's save, swap and restore cost."""

    gib: float
    swap_ms: float
    restore_seconds: float
    gap_ms: float


def measure(run: Run) -> list[Line]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        file = TinyModel(Path(folder) / "wide.gguf", "llama", head=run.size(20480, quick=256))
        file.add_trunk()
        file.write()
        # Four bytes for each number halve the arithmetic that a snapshot of this size takes.
        cache = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attn": "on"}
        wide = real("wide", Path(folder) / "wide.gguf", ctx_size=1536, parallel=1, **cache)
        by_hand = replace(wide, options={**wide.options, "slot-save-path": "."})
        other = replace(paced("other", load=0.3), cards=wide.cards)

        rounds = partial(_rounds, history=notes(run.random(), 1200), count=run.repeats)
        runs = run.each([Dealer], [wide, other, BYSTANDER], rounds)
        runs |= run.each([Direct], [by_hand, other, BYSTANDER], rounds)
    restore = pick(runs, lambda costs: costs.restore_seconds)
    swaps = beyond(pick(runs, lambda costs: costs.swap_ms), Direct.name)
    first_swap = {name: samples[:1] for name, samples in swaps.items()}
    gap = {name: [max(costs.gap_ms for costs in taken)] for name, taken in runs.items()}
    return [
        Line("A large snapshot", "GiB", pick(runs, lambda costs: costs.gib)),
        Line("Added to the first token by its restore", "s", restore, [Target(1.3, Direct.name)]),
        Line("Added to a swap after an idle pause", "ms", swaps, [Target(50)]),
        Line("To the first swap, after the whole save (one run)", "ms", first_swap),
        Line("Worst gap in another stream, of all runs", "ms", gap, [Target(50)]),
    ]


def _rounds(contender: Contender, history: list[Message], count: int) -> list[Costs]:
    wide, other, _ = contender.models
    messages, turn, rounds = history, ask(contender, wide, history), []
    for _ in range(count):
        messages = followed_up(messages, turn, "What opens the window?")
        with watched_stream(contender, BYSTANDER) as arrivals:
            time.sleep(max(0, IDLE_SECONDS - _act_by_hand(contender, wide, "save")))
            swap = ask(contender, other)
            ask(contender, wide)
            snapshots = list(contender.folder.rglob("*.state"))
            gib = max((path.stat().st_size for path in snapshots), default=0) / 2**30
            drop_from_page_cache(snapshots)
            seconds = _act_by_hand(contender, wide, "restore")
            turn = ask(contender, wide, messages)
        if turn.reused_percent < 90:
            raise BenchError(f"only {turn.reused_percent:.0f}% of the conversation came back")
        seconds += turn.seconds_beside_tokens
        rounds.append(Costs(gib, 1000 * swap.seconds, seconds, worst_gap_ms(arrivals)))
    return rounds


def _act_by_hand(contender: Contender, model: Model, action: str) -> float:
    """Save or restore the slot if there is no proxy to do so, and return the seconds taken."""
    if not isinstance(contender, Direct):
        return 0
    with contender.client(model) as client:
        return client.call(f"/slots/0?action={action}", {"filename": "slot.state"}).seconds
