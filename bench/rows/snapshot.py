"""A snapshot of over 2 GiB: what saving and restoring it cost.

A tiny model with very wide attention gets a conversation of 1,200 tokens on the real llama-server.
After 10 s of idleness a conflicting stand-in is asked for one token. The first model is then loaded
again by a short request, the snapshot is dropped from the page cache, and the conversation goes on.
That turn, less the backend's own prefill and output time, is what the restore adds.

`no proxy` makes the same exits and starts, and calls llama-server's own save and restore. All the
while a stand-in on another card streams a token every 5 ms. The peers keep no snapshots.
"""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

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
    """What one contender's save, swap and restore cost."""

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

        def both(rng: Random) -> dict[str, Costs]:
            history = notes(rng, 1200)
            ours = run.each([Dealer], [wide, other, BYSTANDER], lambda c: _costs(c, history))
            bare = run.each([Direct], [by_hand, other, BYSTANDER], lambda c: _costs(c, history))
            return ours | bare

        runs = run.repeat(both)
    restore = pick(runs, lambda costs: costs.restore_seconds)
    swap = beyond(pick(runs, lambda costs: costs.swap_ms), Direct.name)
    return [
        Line("A large snapshot", "GiB", pick(runs, lambda costs: costs.gib)),
        Line("Added to the first token by its restore", "s", restore, [Target(1.3, Direct.name)]),
        Line("Added to a swap after an idle pause", "ms", swap, [Target(50)]),
        Line("Worst gap in another stream", "ms", pick(runs, lambda c: c.gap_ms), [Target(50)]),
    ]


def _costs(contender: Contender, history: list[Message]) -> Costs:
    wide, other, _ = contender.models
    first = ask(contender, wide, history)
    with watched_stream(contender, BYSTANDER) as arrivals:
        time.sleep(max(0, IDLE_SECONDS - _act_by_hand(contender, wide, "save")))
        swap = ask(contender, other)
        ask(contender, wide)
        snapshots = list(contender.folder.rglob("*.state"))
        size = max((path.stat().st_size for path in snapshots), default=0)
        drop_from_page_cache(snapshots)
        restore_seconds = _act_by_hand(contender, wide, "restore")
        turn = ask(contender, wide, followed_up(history, first, "What opens the window?"))
    if turn.reused_percent < 95:
        raise BenchError(f"only {turn.reused_percent:.0f}% of the conversation came back")
    restore_seconds += turn.seconds_beside_tokens
    return Costs(size / 2**30, 1000 * swap.seconds, restore_seconds, worst_gap_ms(arrivals))


def _act_by_hand(contender: Contender, model: Model, action: str) -> float:
    """Save or restore the slot if there is no proxy to do so, and return the seconds taken."""
    if not isinstance(contender, Direct):
        return 0
    with contender.client(model) as client:
        return client.call(f"/slots/0?action={action}", {"filename": "slot.state"}).seconds
