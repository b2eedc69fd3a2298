"""Gets a slot of one backend ready for each request, and saves what would otherwise be lost."""

import asyncio
import logging
import time
from pathlib import Path
from weakref import WeakValueDictionary

from proxy.concurrency import BackgroundTasks, in_thread
from proxy.errors import BackendError, DealerError
from proxy.kv.calls import SlotCalls
from proxy.kv.contents import after_turn
from proxy.kv.model_cache import ModelCache
from proxy.kv.occupancy import Held
from proxy.kv.prompt import Prompt, head_only, with_fields
from proxy.kv.server import examine
from proxy.kv.slot_keeper import Attempt, SlotKeeper
from proxy.kv.store import Snapshot
from proxy.kv.transfers import RestoreError, SlotEmptiedError, Transfers, UnsupportedServerError
from proxy.llama.client import BackendClient
from proxy.records import Usage

log = logging.getLogger("dealer")

_IDLE_SECONDS = 3.0
_SLEEP_MARGIN_SECONDS = 5.0
_PREPARE_TIMEOUT = 3600.0  # catches a hung disk; each call on the backend has a shorter timeout


class SlotCache:
    """The KV store's side of one backend, from before its launch until its process has gone.

    It decides when the SlotKeeper works, one job at a time, and keeps that work's faults from
    reaching requests.
    """

    def __init__(self, model: ModelCache, group: str, slot_folder: Path) -> None:
        self.model = model
        self.costs = model.costs[group]
        self.slot_folder = slot_folder
        self.is_closed = False
        self._launched_ns = time.time_ns()
        self._tasks = BackgroundTasks()
        self._starting: asyncio.Task[None] | None = None
        self._keeper: SlotKeeper | None = None  # None until examined, and once turned off
        self._examination_error: Exception | None = None
        self._attempts: set[Attempt] = set()
        self._lock = asyncio.Lock()
        self._head_locks = WeakValueDictionary[int, asyncio.Lock]()  # by the head's hash
        self._timers: list[asyncio.TimerHandle] = []

    @property
    def reference(self) -> Snapshot | None:
        return self._keeper.transfers.reference if self._keeper else None

    def reusable(self, prompt: Prompt) -> int:
        """Estimate how many of a prompt's tokens the backend holds now."""
        contents = self._keeper.best_contents(prompt) if self._keeper else None
        return contents.reusable(prompt) if contents else 0

    async def start(self, client: BackendClient) -> None:
        """Begin to examine a backend as soon as it is healthy, before its files can change."""
        self._starting = self._tasks.start(self._examine(SlotCalls(client)))

    async def save_all(self) -> None:
        """Save what is worth it before a planned stop. Never raises for a backend's fault."""
        self._cancel_timers()
        await self._save_idle(is_last_chance=True)

    async def close(self) -> None:
        self.is_closed, self._keeper = True, None
        self._cancel_timers()
        self._tasks.cancel()
        await self._tasks.wait()
        self.model.store.delete_folder(self.slot_folder)

    async def enter(self, attempt: Attempt) -> bytes:
        """Get a slot ready, and return the body to send. `leave` must follow, come what may.

        Raises RestoreError.
        """
        self._cancel_timers()
        self._attempts.add(attempt)
        is_long = self.model.is_long(attempt.prompt)
        if is_long:
            await self._examined()
        keeper = self._keeper
        if keeper and self.model.is_enabled and (is_long or self._could_be_disturbed(keeper)):
            await self._prepare(keeper, attempt)
        elif keeper:
            keeper.note_unprepared(attempt)
        if attempt.slot is None or keeper is None or keeper.server.slot_count == 1:
            return attempt.body
        return with_fields(attempt.body, {"id_slot": attempt.slot.id})

    def leave(self, attempt: Attempt, usage: Usage | None) -> None:
        """Note that a request has ended, with `usage` if it ended well."""
        self._attempts.discard(attempt)
        attempt.is_over = True
        if usage:
            self.costs.learn_prefill(usage)
        if keeper := self._keeper:
            keeper.release(attempt, usage)
            if not self._attempts and keeper.is_in_use:
                self._start_timers(keeper.server.sleep_seconds)

    async def prefill_head(self, attempt: Attempt) -> Usage | None:
        """Prefill and save a request's head by itself, if no snapshot or slot has it yet.

        The request continues from it, so nothing is prefilled twice. Afterwards would be too late:
        a window or a recurrent state cannot be rewound. Requests with the same head wait for it.
        """
        head = attempt.prompt.head()
        if self.model.estimate_tokens(head.size) < self.model.store.settings.min_tokens:
            return None
        if not await self._lacks_head(attempt.prompt):
            return None
        async with self._head_locks.setdefault(head.hashes[-1], asyncio.Lock()):
            if not await self._lacks_head(attempt.prompt):
                return None
            if (body := head_only(attempt.route, attempt.body)) is None:
                return None
            own = Attempt(attempt.route, body, head, prefill_clock=attempt.prefill_clock)
            usage = await self.prefill_and_save(own)
            attempt.cause = own.cause
            return usage

    async def prefill_and_save(self, attempt: Attempt) -> Usage | None:
        """Prefill a prompt and save it at once. Returns None if the prefill failed."""
        usage = None
        try:
            await self.enter(attempt)
            if not (keeper := self._keeper) or attempt.slot is None:
                return None
            with attempt.prefill_clock.running():
                usage = await keeper.calls.prefill(
                    attempt.slot.id, attempt.route, attempt.body, None
                )
            async with self._lock:
                self.leave(attempt, usage)
                await keeper.save_now(attempt)
        except RestoreError:
            raise
        except (BackendError, OSError) as error:
            log.warning("%s: a prefill for the KV store failed: %s", self.model.name, error)
        finally:
            self.leave(attempt, usage)
        return usage

    async def can_restore(self) -> bool:
        """Return whether the backend can save and restore. Runs the prediction check if needed."""
        await self._examined()
        if self._keeper and self.model.is_enabled and self.reference not in self.model.store:
            await self._prepare(self._keeper, None)
        return self.model.is_enabled and self.reference in self.model.store

    async def would_save(self, prompt: Prompt) -> bool:
        """Return whether a prompt would be saved, if it were prefilled for that purpose."""
        if (keeper := self._keeper) is None:
            return False
        tokens, rule = self.model.estimate_tokens(prompt.size), keeper.server.checkpoint_rule
        held = Held(after_turn(None, prompt, 0, tokens, 0, rule), None)
        return await keeper.transfers.is_worth_saving(held, is_last_chance=True)

    def _could_be_disturbed(self, keeper: SlotKeeper) -> bool:
        """Return whether there is anything that a short request could disturb."""
        return keeper.is_in_use or self._lock.locked()

    async def _lacks_head(self, prompt: Prompt) -> bool:
        """Return whether a prompt's head is going to be prefilled, and is worth a snapshot."""
        model, head = self.model, prompt.head()
        if not (model.may_prefill(head) and await self.can_restore() and (keeper := self._keeper)):
            return False
        snapshot = keeper.transfers.best_snapshot(prompt)
        sources = (keeper.best_contents(prompt), snapshot.manifest.contents if snapshot else None)
        if any(contents and contents.covers(head, prompt) for contents in sources):
            return False
        return await self.would_save(head)

    async def _examined(self) -> None:
        """Wait for the examination. Its failure is logged only now that a request needs it."""
        if self._starting:
            await asyncio.wait([self._starting])
        if self._examination_error:
            self._turn_off(self._examination_error)

    async def _examine(self, calls: SlotCalls) -> None:
        try:
            props = await calls.props()
            adapters = await calls.adapters()
            server = await in_thread(examine, self.slot_folder, self._launched_ns, props, adapters)
            if why := self.model.why_unsupported(server.identity):
                raise UnsupportedServerError(why)
        except (DealerError, OSError) as error:
            self._examination_error = error
            return
        self.model.store.weights_bytes[self.model.name] = server.weights_bytes
        transfers = Transfers(self.model, server, calls, self.costs, self.slot_folder)
        self._keeper = SlotKeeper(self.model, server, calls, transfers, self.costs)
        for attempt in self._attempts:
            if not self.model.is_long(attempt.prompt):  # long ones wait for the examination
                self._keeper.note_unprepared(attempt)

    async def _prepare(self, keeper: SlotKeeper, attempt: Attempt | None) -> None:
        """Run the keeper for a request, or else just its prediction check.

        It runs as a task, since a restore must end with its checksum even if the client has left.
        """
        work = self._tasks.start(self._run_keeper(keeper, attempt))
        await asyncio.wait([work], timeout=_PREPARE_TIMEOUT)
        if not work.done():
            raise RestoreError("its KV cache was not ready in time; the disk may have hung")
        if not work.cancelled() and (failure := work.result()):
            raise failure

    async def _run_keeper(self, keeper: SlotKeeper, attempt: Attempt | None) -> RestoreError | None:
        async with self._lock:
            try:
                if self._keeper and not (attempt and attempt.is_over):
                    await (keeper.prepare(attempt) if attempt else keeper.adopt_reference())
            except RestoreError as error:
                self._keeper = None
                return error
            except UnsupportedServerError as error:
                self._turn_off(error)
            except (BackendError, OSError) as error:
                if self.reference is None and not isinstance(error, SlotEmptiedError):
                    self._turn_off(error)
                else:
                    log.warning("%s: cannot get a slot ready: %s", self.model.name, error)
        return None

    async def _save_idle(self, is_last_chance: bool) -> None:
        async with self._lock:
            try:
                if self._keeper and self.model.is_enabled:
                    await self._keeper.save_idle(is_last_chance)
            except UnsupportedServerError as error:
                self._turn_off(error)
            except (BackendError, OSError) as error:
                log.warning("%s: cannot save its KV cache: %s", self.model.name, error)

    def _start_timers(self, sleep_seconds: int | None) -> None:
        def save(is_last_chance: bool) -> None:
            self._tasks.start(self._save_idle(is_last_chance))

        self._cancel_timers()
        loop = asyncio.get_running_loop()
        self._timers.append(loop.call_later(_IDLE_SECONDS, save, False))
        if sleep_seconds:
            delay = max(sleep_seconds / 3, sleep_seconds - _SLEEP_MARGIN_SECONDS)
            self._timers.append(loop.call_later(delay, save, True))

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _turn_off(self, error: Exception) -> None:
        self._keeper = None
        self.model.warn_once(f"its KV cache is not kept: {error}")
