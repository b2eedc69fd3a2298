"""Chooses a request's slot, and what goes into and out of it, on one backend.

A conversation can come from three places: a slot, the server's RAM cache, or a snapshot. The
keeper takes the one with the most reusable tokens, and first saves what the request will displace.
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
from proxy.kv.occupancy import RECALL_FRACTION, Held, RamCache, Slot
from proxy.kv.prompt import Prompt
from proxy.kv.server import Server
from proxy.kv.store import Snapshot
from proxy.kv.transfers import Transfers, UnsupportedServerError, Verification
from proxy.records import Usage

_START_TIMEOUT = 2.0  # by then, a request that was sent is at least in the server's queue
_START_POLL_SECONDS = 0.01
_LEAST_RECALL_TIMEOUT = 30.0
_REPLY_TOKENS = 1024  # room that a request is taken to need beyond its prompt
# A prompt that forks from a held conversation overwrites the rest of it. A snapshot that avoids
# this is preferred, even if it has up to this fraction fewer reusable tokens.
_FORK_PENALTY = 0.1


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
class Attempt:
    """One request on one backend."""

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
    found_tokens: int | None = None  # the token count of its slot before it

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
        self._running: set[Attempt] = set()
        self._has_untracked = False  # the server may hold short conversations

    @property
    def is_in_use(self) -> bool:
        """Whether the backend holds, or is about to hold, a conversation that is tracked."""
        return bool(self._ram.parked) or any(slot.held or slot.is_taken for slot in self._slots)

    def best_contents(self, prompt: Prompt) -> Contents | None:
        held = self._best_held(prompt)
        return held.contents if held else None

    def note_unprepared(self, attempt: Attempt) -> None:
        """Note a request that is sent unchanged, so that the server chooses its slot."""
        self._running.add(attempt)

    async def adopt_reference(self) -> None:
        """Run the prediction check, unless it has been passed. Raises UnsupportedServerError."""
        if self.transfers.reference in self._model.store:
            return
        await self._read_slots(None)
        if (slot := self._free_slot()) is None:
            return
        await self._displace_for(slot, None, Prompt())
        is_first = self.transfers.reference is None
        await self.transfers.adopt_reference(slot.id)
        # In build 9222, a request for a given slot neither fills the RAM cache nor looks in it.
        if is_first and not self.transfers.is_old_build:
            capacity = self.server.ram_cache_bytes
            if math.isinf(capacity):  # the server then keeps one context's worth of tokens
                capacity = self.transfers.sizes(Contents(Prompt(), self.server.context)).whole
            self._ram = RamCache(capacity)

    async def prepare(self, attempt: Attempt) -> None:
        """Get the backend ready for a request, and choose its slot if it takes just one."""
        if self._model.is_long(attempt.prompt):
            await self.adopt_reference()
        await self._read_slots(attempt.prompt)
        try:
            if attempt.is_single and attempt.prompt.hashes:
                await self._prepare_slot(attempt)
            else:  # the server chooses, and may take any slot
                for slot in self._slots:
                    await self._displace(slot, None)
        finally:
            self._model.chosen.pop(attempt, None)
            self._running.add(attempt)
            self._note_idle_slots_copied(attempt.slot)
            if attempt.is_over:
                self.release(attempt, None)

    def release(self, attempt: Attempt, usage: Usage | None) -> None:
        """Note what a request has left in its slot. If `prepare` is still running, it does this."""
        if attempt not in self._running:
            return
        self._running.remove(attempt)
        slot, prompt, expected = attempt.slot, attempt.prompt, attempt.expected_tokens
        rule = self.server.checkpoint_rule
        if slot is None:
            self._has_untracked = True
            tokens = self._model.estimate_tokens(prompt.size) + _REPLY_TOKENS
            if usage:
                tokens = usage.prompt_tokens + usage.cached_tokens + usage.generated_tokens
            if self._ram.parked:
                contents = after_turn(None, prompt, 0, tokens, 0, rule)
                self._ram.add(self.transfers.sizes(contents).whole)
            return
        slot.is_taken, slot.used = False, time.monotonic()
        if usage:
            cached, total = usage.cached_tokens, usage.cached_tokens + usage.prompt_tokens
            contents = after_turn(
                attempt.source, prompt, cached, total, usage.generated_tokens, rule
            )
            if attempt.is_recall and cached < expected / 2:
                self._ram.lower_capacity(self.transfers.sizes(contents).whole)
        else:
            # The slot holds some part of the prompt, and perhaps of a reply. /slots will tell.
            total = max(expected, self._model.estimate_tokens(prompt.size))
            contents = after_turn(attempt.source, prompt, expected, total, 0, rule)
            contents = replace(contents, tokens=expected)
        may_recall = usage and attempt.is_savable and self._model.is_long(prompt)
        request = (attempt.route, attempt.body) if may_recall else None
        # A failed request may never have reached its slot, which then has its old conversation.
        slot.held = Held(
            contents,
            request,
            is_savable=attempt.is_savable and (usage is not None or not attempt.found_unsavable),
            is_exact=usage is not None,
            earlier_tokens=None if attempt.source else attempt.found_tokens,
        )

    async def save_now(self, attempt: Attempt) -> None:
        """Save what a request has just left in its slot."""
        if attempt.slot:
            await self._save(attempt.slot, is_last_chance=True)

    async def save_idle(self, is_last_chance: bool) -> None:
        """Save the idle slots and, as the last chance, what is unsaved in the RAM cache."""
        if not any(self.transfers.unsaved_tokens(h) or not h.is_exact for h in self._all_held()):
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

    async def _prepare_slot(self, attempt: Attempt) -> None:
        prompt = attempt.prompt
        if self.server.adapters and await self.calls.adapters() != self.server.adapters:
            attempt.is_savable, attempt.cause = (
                False,
                "the scales of the LoRA adapters have changed",
            )
        held = self._best_held(prompt)
        snapshot = self._better_snapshot(attempt, held) if attempt.is_savable else None
        if snapshot:
            self._model.chosen[attempt] = snapshot
        home = next((s for s in self._slots if held and s.held is held and not snapshot), None)
        if (slot := home or self._free_slot()) is None:
            return
        attempt.slot, attempt.found_tokens, slot.is_taken = slot, slot.tokens, True
        attempt.found_unsavable = bool(slot.held and not slot.held.is_savable)
        if home and held:
            # A prompt that does not continue the conversation overwrites its unshared part.
            if not prompt.follows(held.contents.prompt):
                await self._save(home, is_last_chance=True)
            attempt.source, home.held = held.contents, None
            await self._displace_for(home, None, prompt)
            return
        wanted, previous = None if snapshot else held, slot.held
        is_displacing = await self._displace_for(slot, wanted, prompt, for_restore=bool(snapshot))
        if snapshot:
            needs_reset = is_displacing or bool(self.server.adapters)
        else:
            # The server does not park a conversation that the request largely shares; a reset does.
            shared = previous.contents.shared_tokens(prompt) if previous else 0
            is_alike = previous is not None and shared > RECALL_FRACTION * previous.contents.tokens
            needs_reset = bool(wanted) or is_alike or (self._has_untracked and previous is None)
        if needs_reset:
            await self.calls.reset(slot.id)
        if snapshot:
            if problem := await self.transfers.restore(slot.id, snapshot, attempt.verification):
                attempt.cause = problem
            else:
                attempt.source, attempt.snapshot = snapshot.manifest.contents, snapshot
            # The request also displaces the replies that have ended during the restore.
            await self._displace_for(slot, None, prompt)
        elif wanted in self._ram.parked and wanted:
            attempt.source, attempt.is_recall = wanted.contents, True
            self._ram.remove(wanted)
        else:
            self._ram.note_lookup(prompt)

    def _all_held(self) -> list[Held]:
        return [*(slot.held for slot in self._slots if slot.held), *self._ram.parked]

    def _best_held(self, prompt: Prompt) -> Held | None:
        """Return the held conversation that `prompt` can reuse most of.

        One that it does not continue counts only if they share much, since the rest is lost.
        """

        def worth(held: Held) -> int:
            contents, tokens = held.contents, held.contents.reusable(prompt)
            may_use = prompt.follows(contents.prompt) or tokens >= RECALL_FRACTION * contents.tokens
            return tokens if may_use and tokens >= LEAST_TOKENS else 0

        return max(filter(worth, self._all_held()), key=worth, default=None)

    def _better_snapshot(self, attempt: Attempt, held: Held | None) -> Snapshot | None:
        """Return the snapshot to restore, if there is one that beats what the backend holds."""
        prompt = attempt.prompt
        held_tokens = held.contents.reusable(prompt) if held else 0
        snapshot = self.transfers.best_snapshot(prompt)
        stored = snapshot.reusable(prompt) if snapshot else 0
        other = self._model.best_snapshot(prompt, None)
        if other and other.reusable(prompt) > max(stored, held_tokens):
            attempt.cause = self.server.identity.difference(other.manifest.identity)
        if snapshot is None:
            return None
        if snapshot.manifest.contents.tokens >= self.server.context:
            attempt.cause = "its snapshot is longer than this backend's context"
            return None
        gain = stored - held_tokens
        if held and not prompt.follows(held.contents.prompt):
            # Starting from another conversation destroys the rest of it.
            gain += min(held.contents.tokens - held_tokens, int(_FORK_PENALTY * held_tokens))
        if self._costs.restore_pays(snapshot.manifest.size, gain):
            return snapshot
        if gain >= LEAST_TOKENS:
            attempt.cause = "restoring its snapshot would have taken longer than the prefill"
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

    async def _displace_for(
        self, slot: Slot, wanted: Held | None, prompt: Prompt, for_restore: bool = False
    ) -> bool:
        """Displace what a request in `slot` will push out. Return whether any will be parked."""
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
        # Search the slots again after each save, since another reply may have ended during it.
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
        """Recall a parked conversation by sending its last request again, and save it.

        The snapshot lacks the last reply, which that request does not contain.
        """
        if not (held.request and held in self._ram.parked and (slot := self._free_slot())):
            return
        route, body = held.request
        unanswered = replace(held.contents, tokens=held.contents.marks[-1].tokens)
        if not await self.transfers.is_worth_saving(Held(unanswered, None), is_last_chance=True):
            return
        for other in self._slots:
            if other.held and (other is slot or self.server.clears_idle_slots):
                other.held = None  # its save is done, and parking it would push others out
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
        """Correct the slots' records from /slots, once the requests sent have reached a slot."""
        if self.server.sleep_seconds:
            if await in_thread(self.server.has_other_files):  # it loads them again when it wakes
                raise UnsupportedServerError("one of its files has changed since it started")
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
        for attempt in self._running:
            attempt.has_started = True
        return statuses

    def _correct(self, slot: Slot, status: SlotStatus) -> None:
        held = slot.held
        if held and not slot.agrees_with(status):
            # The server may have parked it for a request that began just as its reply ended.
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
