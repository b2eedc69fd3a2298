"""What every backend offers to a request, and the backend that is only a url."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import urlencode

from proxy.backends.counters import CounterReader
from proxy.backends.health import HealthMonitor
from proxy.catalog.models import Model
from proxy.config.schema import Timeouts
from proxy.kv.manager import SlotCache
from proxy.llama.client import BackendClient
from proxy.records import BackendInfo

_REMOTE_CONNECT_TIMEOUT = 10


class Backend(ABC):
    """One running server of a model. The dispatcher calls `start`, `watch`, `stop` and `close`."""

    client: BackendClient  # these two are there once it has started
    health: HealthMonitor
    on_failure: Callable[[str], None]  # the dispatcher's, which must hear of it before any request
    # Also the dispatcher's. It gets the server's `loaded` event, and the VRAM that the load took.
    on_memory: Callable[[object, Mapping[str, int]], Awaitable[None]]

    def __init__(self, info: BackendInfo, model: Model) -> None:
        self.info = info
        self.model = model
        self.slots: int | None = None  # how many replies it generates at once, if that is known
        self.layers: tuple[int, int] | None = None  # on GPU, and in all
        self.slot_cache: SlotCache | None = None
        self.counters: CounterReader | None = None
        self.evicted = asyncio.Event()  # a failed backend is evicted too
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def load_progress(self) -> float | None:
        """How far its load has come, from 0 to 1, if the server says."""
        return None

    @property
    def ran_out_of_memory(self) -> bool:
        return False

    @abstractmethod
    async def start(self) -> None:
        """Return once it can take requests, or raise BackendError."""

    @abstractmethod
    async def watch(self) -> str:
        """Return once it has crashed or hung, with the message for its clients."""

    @abstractmethod
    async def stop(self) -> None:
        """Return once its cards are free. It may be called at any point after `start` was."""

    async def close(self) -> None:  # noqa: B027
        """Finish what need not delay the next model, after `stop`."""

    def fail(self, message: str) -> None:
        """Have it stopped and its requests ended. Only the first cause counts."""
        if not self.failure.done():
            self.failure.set_result(message)
            self.on_failure(message)


class RemoteBackend(Backend):
    """A server that somebody else runs. Its hanging ends its requests, and nothing more."""

    def __init__(self, info: BackendInfo, model: Model, timeouts: Callable[[], Timeouts]) -> None:
        super().__init__(info, model)
        assert model.settings.url
        self.client = BackendClient(
            model.settings.url, model.settings.api_key, _REMOTE_CONNECT_TIMEOUT
        )
        slots_path = "/slots?" + urlencode({"model": model.served_name, "autoload": "false"})
        self.health = HealthMonitor(
            self.client, timeouts, None, is_llama=False, slots_path=slots_path
        )

    async def start(self) -> None:
        pass

    async def watch(self) -> str:
        return f"{self.model.name} {await self.health.wait_for_hang()}"

    async def stop(self) -> None:
        await self.client.close()
