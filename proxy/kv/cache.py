"""The KV cache of the whole proxy."""

import asyncio
import logging

from proxy.catalog.models import Deployment, Model
from proxy.config.schema import KvSettings
from proxy.kv.carrier import Carrier
from proxy.kv.identity import declared_key, digest
from proxy.kv.ledger import KvStats, Ledger
from proxy.kv.shelf import Shelf
from proxy.kv.slots import TROUBLE, cause
from proxy.kv.store import Store
from proxy.llama import flags

__all__ = ["KvCache", "KvStats"]

log = logging.getLogger("dealer")


class KvCache:
    def __init__(self, settings: KvSettings) -> None:
        self.settings = settings
        self.stats: dict[str, KvStats] = {}
        self.disk_bytes = 0
        self._ledgers: dict[str, Ledger] = {}
        self._tidying = asyncio.Lock()

    async def tidy(self) -> None:
        """Enforces the expiry and the budget, and clears up after crashes."""
        try:
            async with self._tidying:
                self.disk_bytes = await asyncio.to_thread(lambda: Store(self.settings).tidy())
        except OSError as error:
            log.warning("cannot tidy the KV cache: %s", cause(error))

    async def open(self, model: Model, deployment: Deployment) -> Carrier | None:
        """For a process that is about to be launched. None if it is not to be carried."""
        if not (self.settings.enabled and model.settings.kv_cache and deployment.is_llama):
            return None
        line = deployment.command_line()
        if line.has(flags.EMBEDDINGS, flags.RERANK):
            return None
        try:
            store = Store(self.settings)
            key, folder = await asyncio.to_thread(
                lambda: (declared_key(model.name, line), store.new_slot_folder())
            )
        except TROUBLE as error:
            log.warning("%s: not carrying its KV cache: %s", model.name, cause(error))
            return None
        stats = self.stats.setdefault(model.name, KvStats())
        ledger = self._ledgers.setdefault(key, Ledger(model.name, key, stats))
        placement = digest(deployment.argv, sorted(deployment.env.items()))
        return Carrier(Shelf(self, store, folder, ledger, placement))
