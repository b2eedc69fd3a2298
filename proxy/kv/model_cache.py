"""One model's part of the store, and the measurements that outlive its backends."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from proxy.kv.contents import Contents
from proxy.kv.costs import Costs
from proxy.kv.misses import RecentRequests
from proxy.kv.prompt import BYTES_PER_TOKEN, Prompt
from proxy.kv.server import Identity
from proxy.kv.store import Snapshot, Store
from proxy.records import Usage

log = logging.getLogger("dealer")

_MOST_FIRST_TURN_SAVES = 16  # in a row, before any conversation has had a second turn
_MOST_PROTECTED_REQUESTS = 32  # the oldest waiting requests, whose snapshots are not deleted
_MOST_USELESS_HEADS = 4  # after that many, no head of the model is prefilled by itself again
_RATIO_SAMPLE_BYTES = 2048  # a shorter prompt is mostly chat template
_RETRY_SECONDS = 3600  # until a failed prediction check is repeated


@dataclass
class KvStats:
    """What the store has gained and cost one model since the proxy started."""

    hits: int = 0
    misses: int = 0
    saves: int = 0
    tokens_saved: int = 0
    seconds_saved: float = 0
    save_seconds: float = 0
    restore_seconds: float = 0
    written_bytes: int = 0


class ModelCache:
    """What all backends of one model share."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self.store = store
        self.is_enabled = True
        self.stats = KvStats()
        self.recent = RecentRequests()
        self.costs: defaultdict[str, Costs] = defaultdict(Costs)  # by group
        self.waiting: dict[object, Prompt] = {}  # requests that have yet to get their restore
        self.chosen: dict[object, Snapshot] = {}  # for a restore that is about to happen
        self.reference: Snapshot | None = None  # the one that a backend adopted last
        self.adopting = asyncio.Lock()  # so that replicas which start together share a reference
        # For each setup, the reference on which a backend with it has passed the prediction check.
        self.checked: dict[str, Snapshot] = {}
        self._useless_heads: set[tuple[int, ...]] = set()
        self._first_turn_saves = 0
        self._bytes_per_token = float(BYTES_PER_TOKEN)
        self._unsupported: dict[Identity, tuple[str, float]] = {}
        self._warned: set[str] = set()

    def best_snapshot(self, prompt: Prompt, reference: Snapshot | None) -> Snapshot | None:
        """Return the snapshot that `prompt` can reuse most of. A `reference` limits the choice."""
        usable = [
            snapshot
            for snapshot in self.store.of_model(self.name)
            if (reference is None or snapshot.manifest.reference == reference.name)
            and snapshot.reusable(prompt) > 0
        ]
        return max(
            usable,
            key=lambda s: (s.reusable(prompt), -s.manifest.size),
            default=None,
        )

    def needed_snapshots(self) -> Iterator[Snapshot]:
        yield from self.chosen.values()
        for prompt in islice(self.waiting.values(), _MOST_PROTECTED_REQUESTS):
            if snapshot := self.best_snapshot(prompt, self.reference):
                yield snapshot

    def estimate_tokens(self, size: int) -> int:
        return int(size / self._bytes_per_token)

    def is_long(self, prompt: Prompt) -> bool:
        """Return whether a prompt may reach `min_tokens`. Others need no work from the store."""
        return prompt.size >= 2 * self.store.settings.min_tokens and bool(prompt.hashes)

    def note_answer(self, request_id: int | str, prompt: Prompt, usage: Usage) -> None:
        if self.recent.is_second_turn(prompt):
            self.note_return()
        self.recent.add(request_id, prompt, usage)
        tokens = usage.prompt_tokens + usage.cached_tokens
        if prompt.size >= _RATIO_SAMPLE_BYTES and tokens:
            self._bytes_per_token = prompt.size / tokens

    def note_save(self, contents: Contents) -> None:
        self.stats.saves += 1
        self._first_turn_saves += _is_first_turn(contents)

    def note_return(self) -> None:
        """Note a second turn or a useful restore, so that first turns are saved again."""
        self._first_turn_saves = 0

    def note_hit(self, tokens: int, prefill_rate: float) -> None:
        self.stats.hits += 1
        self.stats.tokens_saved += tokens
        self.stats.seconds_saved += tokens / prefill_rate if prefill_rate else 0

    def is_likely_to_return(self, contents: Contents) -> bool:
        """Return False for a first turn while a batch job sends prompts that never return."""
        return self._first_turn_saves < _MOST_FIRST_TURN_SAVES or not _is_first_turn(contents)

    def note_useless_head(self, head: Prompt) -> None:
        """Note a head that was prefilled by itself in vain: its request did not reuse it."""
        self._useless_heads.add(head.hashes[-1:])
        self.warn_once("with its chat template, sessions could not share a system prompt's cache")

    def may_prefill(self, head: Prompt) -> bool:
        useless = self._useless_heads
        return len(useless) < _MOST_USELESS_HEADS and head.hashes[-1:] not in useless

    def mark_unsupported(self, identity: Identity, why: str) -> None:
        """Remember a failed prediction check, so that the next backends do not repeat it."""
        self._unsupported[identity] = why, time.monotonic() + _RETRY_SECONDS

    def why_unsupported(self, identity: Identity) -> str | None:
        why, until = self._unsupported.get(identity, (None, 0))
        return why if time.monotonic() < until else None

    def warn_once(self, message: str) -> None:
        """Log what would otherwise repeat at every swap."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", self.name, message)


def _is_first_turn(contents: Contents) -> bool:
    if contents.prompt.messages:
        return not contents.prompt.stem_size
    return len(contents.marks) <= 1
