"""Chooses a request's slot, and what goes into and out of it, on one backend.

A conversation can come from three places: a slot, the server's RAM cache, or a snapshot. The
keeper takes the one that spares most, and first saves what the request is going to displace.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tenacity import AsyncRetrying, retry_if_result, stop_after_delay, wait_fixed

from proxy.concurrency import in_thread
from proxy.kv.calls import SAVE_TIMEOUT, SlotCalls, SlotStatus
from proxy.kv.contents import Contents, after_turn
from proxy.kv.costs import LEAST_TOKENS, Costs
from proxy.kv.model_cache import ModelCache
from proxy.kv.occupancy import TAKEN_SHARE, Held, RamCache, Slot
from proxy.kv.prompt import Prompt
from proxy.kv.server import Server
from proxy.kv.store import Snapshot
from proxy.kv.transfers import Transfers, UnfitServerError, Verification
from proxy.records import Usage

_START_TIMEOUT = 2.0  # by then, a request that was sent is at least in the server's queue
_START_POLL_SECONDS = 0.01
_LEAST_RECALL_TIMEOUT = 30.0
_REPLY_TOKENS = 1024  # room that a request is taken to need beyond its prompt
_FORK_PENALTY = 0.1  # of what a fork would reuse, the most that sparing the original may cost


class Stopwatch:
    """Adds up the time spent in `running` blocks, and can be read during one."""

    def __init__(self) -> None:
        self._ended_seconds = 0.0
        self._began: float | None = None

    @property
    def seconds(self) -> float:
        return self._ended_seconds + (time.monotonic() - self._began if self._began else 0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._began = time.monotonic()
        try:
            yield
        finally:
            self._ended_seconds, self._began = self.seconds, None


@dataclass(eq=False)
class Visit:
    """One request's stay on one backend."""

    route: str
    body: bytes
    prompt: Prompt
    is_single: bool = True  # it takes one slot, which the proxy may choose
    is_savable: bool = True
    verification: Verification | None = None  # begun while the model loaded
    prefill_clock: Stopwatch = field(default_factory=Stopwatch)  # for the store's own prefills
    is_over: bool = False
    # The keeper fills in the rest.
    slot: Slot | None = None
    source: Contents | None = None  # what it starts from
    snapshot: Snapshot | None = None  # the source, if that was restored
    is_recall: bool = False  # the source is in the RAM cache
    cause: str | None = None  # why the store could not help
    has_started: bool = False
    found_unsavable: bool = False  # its slot held a conversation that must not be saved
    found_tokens: int | None = None  # how many its slot held

    @property
    def expected_tokens(self) -> int:
        return self.source.reusable(self.prompt) if self.source else 0


class SlotKeeper:
    """Tracks and changes what one backend holds. Only one of its coroutines may run at a time."""

    def __init__(
        self,
        model: ModelCache,
        server: Server,
        calls: SlotCalls,
        transfers: Transfers,
        costs: Costs,
    ) -> None:
        self.server = server
        self.calls = calls
        self.transfers = transfers
        self._model = model
        self._costs = costs
        self._slots = [Slot(number) for number in range(server.slot_count)]
        self._ram = RamCache(0)  # sizes are unknown until there is a reference
        self._running: set[Visit] = set()
        self._has_untracked = False  # the server may hold short conversations

    @property
    def is_in_use(self) -> bool:
        """Whether the backend holds, or is about to hold, a conversation that is tracked."""
        return bool(self._ram.parked) or any(slot.held or slot.is_taken for slot in self._slots)

    def best_contents(self, prompt: Prompt) -> Contents | None:
        held = self._best_held(prompt)
        return held.contents if held else None

    def note_unarranged(self, visit: Visit) -> None:
        """Note a request that is sent as it is, for the server to find it a slot."""
        self._running.add(visit)

    async def adopt_reference(self) -> None:
        """Run the prediction check, unless the server has passed it. Raises UnfitServerError."""
        if self.transfers.reference in self._model.store:
            return
        await self._read_slots(None)
        if (slot := self._free_slot()) is None:
            return
        await self._make_way(slot, None, Prompt())
        is_first = self.transfers.reference is None
        await self.transfers.adopt_reference(slot.id)
        # In build 9222, a request for a given slot neither fills the RAM cache nor looks in it.
        if is_first and not self.transfers.is_old_build:
            capacity = self.server.ram_cache_bytes
            if math.isinf(capacity):  # the server then keeps one context's worth of tokens
                capacity = self.transfers.sizes(Contents(Prompt(), self.server.context)).whole
            self._ram = RamCache(capacity)

    async def arrange(self, visit: Visit) -> None:
        """Get the backend ready for a request, and give it a slot if it needs a certain one."""
        if self._model.is_long(visit.prompt):
            await self.adopt_reference()
        await self._read_slots(visit.prompt)
        try:
            if visit.is_single and visit.prompt.hashes:
                await self._arrange_slot(visit)
            else:  # the server chooses, and may take any slot
                for slot in self._slots:
                    await self._displace(slot, None)
        finally:
            self._model.chosen.pop(visit, None)
            self._running.add(visit)
            self._note_idle_slots_copied(visit.slot)
            if visit.is_over:
                self.release(visit, None)

    def release(self, visit: Visit, usage: Usage | None) -> None:
        """Note what a request has left in its slot. One still being arranged is released later."""
        if visit not in self._running:
            return
        self._running.remove(visit)
        slot, prompt, expected = visit.slot, visit.prompt, visit.expected_tokens
        if slot is None:
            self._has_untracked = True
            tokens = self._model.estimate_tokens(prompt.size) + _REPLY_TOKENS
            if usage:
                tokens = usage.prompt_tokens + usage.cached_tokens + usage.generated_tokens
            if self._ram.parked:
                contents = after_turn(None, prompt, 0, tokens, 0, self.server.checkpoint_rule)
                self._ram.add(self.transfers.sizes(contents).whole)
            return
        slot.is_taken, slot.used = False, time.monotonic()
        if usage:
            cached, total = usage.cached_tokens, usage.cached_tokens + usage.prompt_tokens
            rule, generated = self.server.checkpoint_rule, usage.generated_tokens
            contents = after_turn(visit.source, prompt, cached, total, generated, rule)
            if visit.is_recall and cached < expected / 2:
                self._ram.distrust(self.transfers.sizes(contents).whole)
        else:
            # The slot holds some part of the prompt, and perhaps of a reply. /slots will tell.
            total = max(expected, self._model.estimate_tokens(prompt.size))
            rule = self.server.checkpoint_rule
            contents = after_turn(visit.source, prompt, expected, total, 0, rule)
            contents = replace(contents, tokens=expected)
        may_recall = usage and visit.is_savable and self._model.is_long(prompt)
        request = (visit.route, visit.body) if may_recall else None
        # A request that failed may never have reached its slot, which then still holds another.
        slot.held = Held(
            contents,
            request,
            is_savable=visit.is_savable and (usage is not None or not visit.found_unsavable),
            is_exact=usage is not None,
            earlier_tokens=None if visit.source else visit.found_tokens,
        )

    async def save_now(self, visit: Visit) -> None:
        """Save what a request has just left in its slot."""
        if visit.slot:
            await self._save(visit.slot, is_last_chance=True)

    async def save_idle(self, is_last_chance: bool) -> None:
        """Save the idle slots and, as the last chance, what is unsaved in the RAM cache."""
        held = [*(slot.held for slot in self._slots), *self._ram.parked]
        if not any(h and (self.transfers.unsaved_tokens(h) or not h.is_exact) for h in held):
            return
        if (await self.calls.props()).is_sleeping:  # any other call would wake it
            self._forget_all()
            return
        await self._read_slots(None)
        for slot in sorted(self._slots, key=lambda slot: -slot.used):
            await self._save(slot, is_last_chance)
        if is_last_chance:
            for parked in reversed(self._ram.parked):
                await self._recall_and_save(parked)

    async def _arrange_slot(self, visit: Visit) -> None:
        prompt = visit.prompt
        if self.server.adapters and await self.calls.adapters() != self.server.adapters:
            visit.is_savable, visit.cause = False, "the scales of the LoRA adapters have changed"
        held = self._best_held(prompt)
        snapshot = self._better_snapshot(visit, held) if visit.is_savable else None
        if snapshot:
            self._model.chosen[visit] = snapshot
        home = next((s for s in self._slots if held and s.held is held and not snapshot), None)
        if (slot := home or self._free_slot()) is None:
            return
        visit.slot, visit.found_tokens, slot.is_taken = slot, slot.tokens, True
        visit.found_unsavable = bool(slot.held and not slot.held.is_savable)
        if home and held:
            # Either it is a later turn, or it cuts another conversation down to what they share.
            if not prompt.follows(held.contents.prompt):
                await self._save(home, is_last_chance=True)
            visit.source, home.held = held.contents, None
            await self._make_way(home, None, prompt)
            return
        wanted, previous = None if snapshot else held, slot.held
        is_displacing = await self._make_way(slot, wanted, prompt, for_restore=bool(snapshot))
        if snapshot:
            needs_reset = is_displacing or bool(self.server.adapters)
        else:
            # The server does not park a conversation of which the request shares half.
            shared = previous.contents.shared_tokens(prompt) if previous else 0
            is_alike = previous is not None and shared > TAKEN_SHARE * previous.contents.tokens
            needs_reset = bool(wanted) or is_alike or (self._has_untracked and previous is None)
        if needs_reset:
            await self.calls.reset(slot.id)
        if snapshot:
            if problem := await self.transfers.restore(slot.id, snapshot, visit.verification):
                visit.cause = problem
            else:
                visit.source, visit.snapshot = snapshot.manifest.contents, snapshot
            await self._make_way(slot, None, prompt)  # for replies that ended during the restore
        elif wanted in self._ram.parked and wanted:
            visit.source, visit.is_recall = wanted.contents, True
            self._ram.remove(wanted)
        else:
            self._ram.note_lookup(prompt)

    def _best_held(self, prompt: Prompt) -> Held | None:
        """Return what the backend holds that spares `prompt` most, and is fair to start from."""

        def worth(held: Held) -> int:
            contents, tokens = held.contents, held.contents.reusable(prompt)
            is_fair = prompt.follows(contents.prompt) or tokens >= TAKEN_SHARE * contents.tokens
            return tokens if is_fair and tokens >= LEAST_TOKENS else 0

        held = [*(slot.held for slot in self._slots if slot.held), *self._ram.parked]
        return max(filter(worth, held), key=worth, default=None)

    def _better_snapshot(self, visit: Visit, held: Held | None) -> Snapshot | None:
        """Return the snapshot to restore, if there is one that beats what the backend holds."""
        prompt = visit.prompt
        at_hand = held.contents.reusable(prompt) if held else 0
        snapshot = self.transfers.best_snapshot(prompt)
        stored = snapshot.manifest.contents.reusable(prompt) if snapshot else 0
        other = self._model.best_snapshot(prompt, None)
        if other and other.manifest.contents.reusable(prompt) > max(stored, at_hand):
            visit.cause = self.server.identity.difference(other.manifest.identity)
        if snapshot is None:
            return None
        if snapshot.manifest.contents.tokens >= self.server.context:
            visit.cause = "its snapshot is longer than this backend's context"
            return None
        gain = stored - at_hand
        if held and not prompt.follows(held.contents.prompt):
            # Starting from another conversation destroys the rest of it.
            gain += min(held.contents.tokens - at_hand, int(_FORK_PENALTY * at_hand))
        if self._costs.restore_pays(snapshot.manifest.size, gain):
            return snapshot
        if gain >= LEAST_TOKENS:
            visit.cause = "restoring its snapshot would have taken longer than the prefill"
        return None

    def _free_slot(self) -> Slot | None:
        """Return the slot whose contents matter least, of those that no request has.

        One that is processing but holds nothing known has a request that the server placed itself.
        """
        free = [s for s in self._slots if not s.is_taken and (s.held or not s.is_processing)]

        def importance(slot: Slot) -> tuple[bool, bool, bool, float]:
            is_long = slot.held is not None and self._model.is_long(slot.held.contents.prompt)
            return slot.is_processing, is_long, slot.held is not None, slot.used

        return min(free, key=importance, default=None)

    async def _make_way(
        self, slot: Slot, wanted: Held | None, prompt: Prompt, for_restore: bool = False
    ) -> bool:
        """Displace what a request in `slot` will push out. Return whether the server parks any."""
        server, others = self.server, [s for s in self._slots if s.held and s is not slot]
        if server.is_unified and not server.clears_idle_slots:
            # The server purges idle slots when the shared cache is full, but not for a restore.
            tokens = sum(s.held.contents.tokens for s in others if s.held) + _REPLY_TOKENS
            is_full = tokens + self._model.estimate_tokens(prompt.size) > server.context
            if is_full or (for_restore and server.window):
                for other in others:
                    await self._save(other, is_last_chance=True)
                    other.held = None
                    await self.calls.erase(other.id)
        is_parking = False
        leaving = [slot, *self._slots] if server.clears_idle_slots else [slot]
        # Another reply may end during each save, so the slots are looked at anew.
        while occupied := next((s for s in leaving if s.held), None):
            is_parking |= await self._displace(occupied, wanted)
        return is_parking

    async def _displace(self, slot: Slot, wanted: Held | None) -> bool:
        """Save a slot's conversation if need be, and return whether it is left to be parked."""
        if (held := slot.held) is None:
            return False
        size = self.transfers.sizes(held.contents).whole
        is_harmful = self._ram.would_lose(size, wanted)
        await self._save(slot, is_last_chance=is_harmful or not self._ram.fits(size))
        slot.held = None
        is_unsaved = self.transfers.unsaved_tokens(held) > 0
        if is_harmful and (wanted or not is_unsaved):
            await self.calls.erase(slot.id)
            return False
        self._ram.add(size, held, is_unsaved)
        return True

    async def _save(self, slot: Slot, is_last_chance: bool) -> None:
        held = slot.held
        if held and await self.transfers.is_worth_saving(held, is_last_chance):
            await self.transfers.save(slot.id, held)

    async def _recall_and_save(self, held: Held) -> None:
        """Bring a parked conversation into a slot by its last request. Its reply is lost."""
        if not (held.request and held in self._ram.parked and (slot := self._free_slot())):
            return
        route, body = held.request
        unanswered = replace(held.contents, tokens=held.contents.marks[-1].tokens)
        if not await self.transfers.is_worth_saving(Held(unanswered, None), is_last_chance=True):
            return
        for other in self._slots:
            if other.held and (other is slot or self.server.clears_idle_slots):
                other.held = None  # it has had its chance, and parking it would push others out
                await self.calls.erase(other.id)
        await self.calls.reset(slot.id)
        self._ram.remove(held)
        # If it has left the RAM cache after all, the server begins to prefill all of it.
        worth = self._costs.prefill_seconds(self.transfers.unsaved_tokens(held))
        timeout = min(max(worth, _LEAST_RECALL_TIMEOUT), SAVE_TIMEOUT)
        await self.calls.prefill(slot.id, route, body, timeout)
        slot.held = Held(unanswered, None)
        await self.transfers.save(slot.id, slot.held)

    async def _read_slots(self, prompt: Prompt | None) -> None:
        """Correct the picture by /slots, once the requests that were sent have reached a slot."""
        if self.server.sleep_seconds:
            if await in_thread(self.server.has_other_files):  # it loads them again when it wakes
                raise UnfitServerError("one of its files has changed since it started")
            if (await self.calls.props()).is_sleeping:
                self._forget_all()
        for status in await self._wait_for_starts(prompt):
            self._correct(self._slots[status.id], status)

    async def _wait_for_starts(self, prompt: Prompt | None) -> list[SlotStatus]:
        """Return /slots when it agrees with the requests that are running.

        Until a request has started, its slot is idle, and the next request would clear it. And a
        client may send its next turn a moment before the proxy has seen the last one end.
        """

        def is_early(statuses: list[SlotStatus]) -> bool:
            is_awaited = any(
                not v.has_started or (prompt and prompt.follows(v.prompt)) for v in self._running
            )
            busy = sum(status.is_processing for status in statuses)
            return bool(statuses) and is_awaited and busy < len(self._running)

        async def read() -> list[SlotStatus]:
            """Leave out the slots that were released meanwhile, whose entries are out of date."""
            asked = time.monotonic()
            statuses = await self.calls.slots()
            return [s for s in statuses if s.id in ids and self._slots[s.id].used < asked]

        ids = range(len(self._slots))
        statuses: list[SlotStatus] = await AsyncRetrying(
            retry=retry_if_result(is_early),
            wait=wait_fixed(_START_POLL_SECONDS),
            stop=stop_after_delay(_START_TIMEOUT),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(read)
        for visit in self._running:
            visit.has_started = True
        return statuses

    def _correct(self, slot: Slot, status: SlotStatus) -> None:
        held = slot.held
        if held and not slot.agrees_with(status):
            # A request that started just as this one ended has sent it to the RAM cache.
            slot.held = None
            if self.server.clears_idle_slots and held.contents.tokens > 1:
                size = self.transfers.sizes(held.contents).whole
                self._ram.add(size, held, self.transfers.unsaved_tokens(held) > 0)
        slot.is_processing, slot.tokens = status.is_processing, status.tokens

    def _note_idle_slots_copied(self, taken: Slot | None) -> None:
        if self.server.parks_idle_slots:
            for slot in self._slots:
                if slot is not taken and slot.held and not slot.held.is_copied:
                    slot.held.is_copied = True
                    self._ram.add(self.transfers.sizes(slot.held.contents).whole)

    def _forget_all(self) -> None:
        self._ram.clear()
        for slot in self._slots:
            slot.held = None
