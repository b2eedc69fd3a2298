"""The KV store as the rest of the proxy sees it."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.kv.misses import RecentRequests
from proxy.kv.prompt import BYTES_PER_TOKEN, Prompt, read_prompt
from proxy.llama.client import BackendClient
from proxy.records import Usage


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


class SlotCache:
    """Saves and restores the slots of one backend. Not opened yet."""

    slot_folder: Path

    async def start(self, client: BackendClient) -> None: ...

    async def save_all(self) -> None: ...

    async def close(self) -> None: ...


class Turn:
    """One generating request, from its arrival to its end."""

    def __init__(
        self, request_id: int | str, prompt: Prompt, body: bytes, recent: RecentRequests
    ) -> None:
        self._id, self._prompt, self._body, self._recent = request_id, prompt, body, recent
        self.prefill_seconds = 0.0

    @property
    def conversation(self) -> Hashable:
        prompt = self._prompt
        return (prompt.system, prompt.messages[:1] or prompt.hashes[:1]) if prompt.hashes else None

    def uncached_tokens(self) -> int:
        return self._prompt.size // BYTES_PER_TOKEN

    async def hand_over(self, cache: SlotCache) -> Usage | None:
        return None

    async def prepare(self, cache: SlotCache | None) -> bytes:
        return self._body

    def finish(self, usage: Usage | None) -> str | None:
        if usage is None or not self._prompt.hashes:
            return None
        sentence = self._recent.explain(self._prompt, usage, None)
        self._recent.add(self._id, self._prompt, usage)
        return sentence


class KvManager:
    """The KV store of the whole proxy."""

    def __init__(self, catalog: Catalog) -> None:
        self.stats: Mapping[str, KvStats] = {}
        self.disk_bytes = 0
        self._recent: defaultdict[str, RecentRequests] = defaultdict(RecentRequests)

    def configure(self, catalog: Catalog) -> None: ...

    async def run(self) -> None:
        await asyncio.Future()

    async def close(self) -> None: ...

    async def open(self, model: Model, deployment: Deployment) -> SlotCache | None:
        return None

    def begin_turn(
        self,
        request_id: int | str,
        model: Model,
        route: str,
        fields: Mapping[str, Any],
        body: bytes,
    ) -> Turn:
        return Turn(request_id, read_prompt(route, fields), body, self._recent[model.name])
