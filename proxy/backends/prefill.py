"""Prefill groups: a long prompt is read on idle cards, and handed over through the KV store.

To the scheduler, a model's prefill groups are a model of their own, which takes only free cards and
gives them up at once. Whatever goes wrong there, the request is prefilled as usual.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from proxy.backends.backend import Backend
from proxy.backends.health import Work
from proxy.catalog.models import Catalog, Model
from proxy.catalog.specs import spec_of
from proxy.concurrency import first_of
from proxy.kv.manager import Turn
from proxy.records import Observer, Observers, RequestRecord, Usage
from proxy.scheduler.specs import ModelSpec

log = logging.getLogger("dealer")

_SUFFIX = ", prefill"  # no model's name has a comma
_LEAST_TIMED_TOKENS = 256  # a shorter prefill is mostly overhead


def prefill_name(model: Model) -> str:
    """Return the scheduler's name for a model's prefill groups."""
    return model.name + _SUFFIX


def model_behind(name: str, catalog: Catalog) -> Model:
    """Return the model that one of the scheduler's names stands for."""
    return catalog.models[name.removesuffix(_SUFFIX)]


def prefill_specs(catalog: Catalog) -> Iterator[ModelSpec]:
    for model in catalog.models.values():
        if model.prefill:
            spec = spec_of(replace(model, deployments=model.prefill.deployments))
            yield ModelSpec(prefill_name(model), spec.placements, spec.ttl, opportunistic=True)


class HandOvers(Observer):
    """Makes hand-overs, and measures whether they are faster than the model's own prefill."""

    def __init__(self, observers: Observers) -> None:
        self._observers = observers
        # The seconds that the latest prefills took for each token, by model.
        self._own: dict[str, float] = {}
        self._handed_over: dict[str, float] = {}

    def request_ended(self, record: RequestRecord) -> None:
        if (usage := record.usage) and usage.prefilled_tokens >= _LEAST_TIMED_TOKENS:
            self._own[record.model] = usage.prompt_seconds / usage.prefilled_tokens

    def forget(self) -> None:
        """Forget the hand-overs' speeds, which a reload may have changed."""
        self._handed_over.clear()

    def would_pay(self, model: Model, turn: Turn, load_seconds: float) -> bool:
        """Return whether to hand a turn over. A speed that is not known yet counts in favour."""
        if model.prefill is None or (tokens := turn.uncached_tokens()) < model.prefill.min_tokens:
            return False
        own, handed_over = self._own.get(model.name), self._handed_over.get(model.name, 0)
        return own is None or load_seconds + tokens * handed_over < tokens * own

    async def prefill_on(self, backend: Backend, turn: Turn, work: Work) -> None:
        """Prefill and store a turn, unless the backend fails or has to give up its cards first."""
        if backend.slot_cache is None:
            return
        began = time.monotonic()
        with backend.health.watching(work):
            usage = await first_of(turn.hand_over(backend.slot_cache), _until_evicted(backend))
        if usage is None:
            return
        seconds, name = time.monotonic() - began, backend.model.name
        log.info("%s: prefilled %d tokens on %s", name, usage.prompt_tokens, backend.info.group)
        self._observers.tell(lambda observer: observer.handed_over(backend.info, usage))
        if usage.prefilled_tokens >= _LEAST_TIMED_TOKENS:
            save_seconds = max(0, seconds - usage.prompt_seconds)  # the restore will take as long
            self._handed_over[name] = (seconds + save_seconds) / usage.prefilled_tokens


async def _until_evicted(backend: Backend) -> Usage | None:
    await backend.evicted.wait()
    return None
