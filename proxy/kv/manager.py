"""The KV store as the rest of the proxy sees it."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.concurrency import in_thread
from proxy.kv.model_cache import KvStats, ModelCache
from proxy.kv.prompt import is_single_prompt, read_prompt, with_extra_params
from proxy.kv.slot_cache import SlotCache
from proxy.kv.slot_keeper import Attempt, Stopwatch
from proxy.kv.store import Snapshot, Store
from proxy.kv.transfers import RestoreError, Verification
from proxy.llama import flags
from proxy.paths import cache_folder
from proxy.records import Usage

__all__ = ["KvManager", "KvStats", "SlotCache", "Turn"]

log = logging.getLogger("dealer")

_REFRESH_SECONDS = 60.0
_OPEN_TIMEOUT = 30.0  # enough for a disk to spin up
_CLOSE_TIMEOUT = 120.0


class Turn:
    """One generating request, from its arrival to its end."""

    def __init__(
        self, request_id: int | str, request: Attempt, model: ModelCache, caches: list[SlotCache]
    ) -> None:
        self._id = request_id
        self._request = request  # each attempt gets a copy
        self._prompt = request.prompt
        self._model = model
        self._caches = caches  # of the model's backends at this moment
        self._current: tuple[SlotCache, Attempt] | None = None
        self._head_usage: Usage | None = None
        self._is_handed_over = False
        if model.is_enabled and request.is_savable and model.is_long(request.prompt):
            model.waiting[self] = request.prompt
            self._verify_during_load()

    @property
    def conversation(self) -> Hashable:
        """A key that stays the same over a conversation's turns, or None."""
        prompt = self._prompt
        return (prompt.system, prompt.messages[:1] or prompt.hashes[:1]) if prompt.hashes else None

    @property
    def prefill_seconds(self) -> float:
        """The part of `prepare` that has gone into prefilling the prompt's head, so far."""
        return self._request.prefill_clock.seconds

    def uncached_tokens(self) -> int:
        """Estimate how many tokens neither a backend nor the store holds."""
        total = self._model.estimate_tokens(self._prompt.size)
        return max(0, total - max(self._stored_tokens(), self._held_tokens()))

    async def hand_over(self, cache: SlotCache) -> Usage | None:
        """Prefill the prompt on another backend and store it, for `prepare` to restore.

        Returns that prefill's usage, or None if there was none. A backend's fault is only logged.
        """
        request = replace(self._request, verification=None, prefill_clock=Stopwatch())
        if not (self in self._model.waiting and request.is_single):
            return None
        if self._held_tokens() - self._stored_tokens() > self.uncached_tokens():
            return None  # the other backend would have more than twice as much to prefill
        try:
            if not (await cache.can_restore() and await cache.would_save(request.prompt)):
                return None
            if any(other.reference not in (None, cache.reference) for other in self._caches):
                self._model.warn_once(
                    "its prefill group's KV cache is of no use to its other groups"
                )
                return None
            head = await cache.prefill_head(request)
            usage = await cache.prefill_and_save(request)
        except RestoreError as error:
            log.warning("%s", error)
            return None
        if usage and head:
            _count_as_prefilled(usage, head)
        self._is_handed_over = usage is not None
        return usage

    async def prepare(self, cache: SlotCache | None) -> bytes:
        """Save what the request displaces, restore what it can reuse, and return what to send.

        Raises BackendError if the backend must be replaced. Call it again for the new backend.
        """
        self._end_attempt(None)
        body = self._request.body
        if cache is not None:
            attempt = replace(self._request)
            self._current = cache, attempt
            if self in self._model.waiting and attempt.is_single and attempt.prompt.head_size:
                self._head_usage = await cache.prefill_head(attempt)
            body = await cache.enter(attempt)
        self._stop_waiting()
        return body

    def finish(self, usage: Usage | None) -> str | None:
        """End the turn, and return the sentence that explains a cache miss, if it had one.

        What `prepare` prefilled is moved from the cached tokens of `usage` to the prefilled ones.
        """
        self._stop_waiting()
        if self._request.verification and not self._current:
            self._request.verification.cancel()
        ended = self._end_attempt(usage)
        if usage is None or not self._prompt.hashes:
            return None
        cause = None
        if ended:
            cache, attempt = ended
            self._count_hit_or_miss(cache, attempt, usage)
            cause = attempt.cause
        if self._head_usage:
            _count_as_prefilled(usage, self._head_usage)
        cause = cause or self._model.store.loss(self._model.name, self._prompt)
        sentence = self._model.recent.explain(self._prompt, usage, cause)
        self._model.note_answer(self._id, self._prompt, usage)
        return sentence

    def _stored_tokens(self) -> int:
        snapshot = self._model.best_snapshot(self._prompt, self._model.reference)
        return snapshot.reusable(self._prompt) if snapshot else 0

    def _held_tokens(self) -> int:
        return max((cache.reusable(self._prompt) for cache in self._caches), default=0)

    def _verify_during_load(self) -> None:
        """Begin the checksum of the likely snapshot, if the request has a load to wait for."""
        model = self._model
        if not any(cache.reference for cache in self._caches) and len(model.waiting) == 1:
            snapshot = model.best_snapshot(self._prompt, model.reference)
            if snapshot and snapshot.manifest.checksum:
                self._request.verification = Verification(snapshot)

    def _stop_waiting(self) -> None:
        self._model.waiting.pop(self, None)

    def _end_attempt(self, usage: Usage | None) -> tuple[SlotCache, Attempt] | None:
        ended, self._current = self._current, None
        if ended:
            cache, attempt = ended
            cache.leave(attempt, usage)
        return ended

    def _count_hit_or_miss(self, cache: SlotCache, attempt: Attempt, usage: Usage) -> None:
        """Count a hit or a miss. Only the reply's own count shows that a restore was of use."""
        model, snapshot = self._model, attempt.snapshot
        is_reused = usage.cached_tokens >= attempt.expected_tokens / 2
        if self._head_usage and attempt.source and not is_reused:
            model.note_useless_head(self._prompt.head())
        if snapshot and is_reused:
            model.note_return()
            if not (self._is_handed_over or self._head_usage):
                model.note_hit(usage.cached_tokens, cache.costs.prefill_rate)
        elif snapshot:
            model.stats.misses += 1
            attempt.cause = "the chat template rendered the saved messages differently this time"
            if self._prompt.extends(snapshot.manifest.contents.prompt):
                model.store.discard([snapshot])
        elif attempt.cause:
            model.stats.misses += 1


def _count_as_prefilled(usage: Usage, head: Usage) -> None:
    """Count the head that the store prefilled for a request as prefilled, and not as cached."""
    moved = min(usage.cached_tokens, head.prompt_tokens)
    usage.cached_tokens -= moved
    usage.prompt_tokens += moved
    usage.prefilled_tokens += head.prefilled_tokens
    usage.prompt_seconds += head.prompt_seconds


class KvManager:
    """The KV store of the whole proxy."""

    def __init__(self, catalog: Catalog, folder_record: Path) -> None:
        """`folder_record` is the state file that names the folder of this configuration."""
        self._folder_record = folder_record
        self._store = Store(catalog.config.kv_cache, _folder(catalog), self._needed_snapshots)
        self.stats: dict[str, KvStats] = {}
        self._models: dict[str, ModelCache] = {}
        self._caches: dict[str, list[SlotCache]] = {}
        self._disabled: set[str] = set()  # the configured models that must have no snapshots
        self._has_changed = asyncio.Event()
        self._is_indexed = asyncio.Event()
        self.configure(catalog)

    @property
    def disk_bytes(self) -> int:
        return self._store.size

    def configure(self, catalog: Catalog) -> None:
        """Apply a configuration, at once and to running backends too."""
        settings = self._store.settings = catalog.config.kv_cache
        self._store.move_to(_folder(catalog))
        self._disabled = {
            name
            for name, model in catalog.models.items()
            if not (settings.enabled and model.settings.kv_cache)
        }
        for name, model in self._models.items():
            model.is_enabled = self._is_enabled(name)
        self._delete_disabled()
        self._has_changed.set()

    async def run(self) -> None:
        """Keep the index fresh and the folder within its limits, until cancelled."""
        while True:
            self._has_changed.clear()
            try:
                await self._store.refresh()
            except OSError as error:
                log.warning("cannot read the KV cache's folder: %s", error)
            self._delete_disabled()
            self._is_indexed.set()
            with contextlib.suppress(OSError):  # the history warns of an unwritable state folder
                await self._store.empty_former_folder(self._folder_record)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_REFRESH_SECONDS, self._store.settings.expiry)):
                    await self._has_changed.wait()

    async def close(self) -> None:
        """Return once the last saves are in the store."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._store.tasks.wait()

    async def open(self, model: Model, deployment: Deployment) -> SlotCache | None:
        """Return the cache for a backend that is about to be launched, if it is to have one."""
        shared = self._model(model.name)
        if not (shared.is_enabled and deployment.is_llama):
            return None
        if deployment.command_line().has(flags.EMBEDDINGS, flags.RERANK):
            return None
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT):
                folder = await in_thread(self._store.create_slot_folder)
                await self._is_indexed.wait()
        except OSError as error:
            shared.warn_once(f"its KV cache is not kept: {str(error) or 'its disk is too slow'}")
            return None
        caches = self._caches[model.name]
        caches[:] = [cache for cache in caches if not cache.is_closed]
        caches.append(SlotCache(shared, deployment.group, folder))
        return caches[-1]

    def begin_turn(
        self,
        request_id: int | str,
        model: Model,
        route: str,
        fields: Mapping[str, Any],
        body: bytes,
    ) -> Turn:
        """Hash a generating request to any model. `Turn.finish` must follow."""
        fields = with_extra_params(route, fields)
        is_savable = fields.get("cache_prompt") is not False and not fields.get("lora")
        prompt, is_single = read_prompt(route, fields), is_single_prompt(route, fields)
        request = Attempt(route, body, prompt, is_single, is_savable)
        return Turn(request_id, request, self._model(model.name), self._caches[model.name])

    def _model(self, name: str) -> ModelCache:
        if name not in self._models:
            model = self._models[name] = ModelCache(name, self._store)
            model.is_enabled = self._is_enabled(name)
            self.stats[name], self._caches[name] = model.stats, []
        return self._models[name]

    def _is_enabled(self, name: str) -> bool:
        return self._store.settings.enabled and name not in self._disabled

    def _needed_snapshots(self) -> Iterator[Snapshot]:
        for name, model in self._models.items():
            yield from model.needed_snapshots()
            yield from filter(None, (cache.reference for cache in self._caches[name]))

    def _delete_disabled(self) -> None:
        if stored := [s for name in self._disabled for s in self._store.of_model(name)]:
            self._store.discard(stored)


def _folder(catalog: Catalog) -> Path:
    folder = catalog.config.kv_cache.folder or cache_folder(catalog.env) / "kv"
    # Path.expanduser would raise for an unknown user's home.
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
