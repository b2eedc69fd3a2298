"""What the routes work with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from proxy.api.bodies import Bodies
from proxy.api.traffic import Traffic
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Catalog, Target
from proxy.catalog.watcher import ConfigWatcher
from proxy.observe.history import Journal


@dataclass(frozen=True)
class Services:
    dispatcher: Dispatcher
    traffic: Traffic
    bodies: Bodies
    scrape: Callable[[], Awaitable[bytes]]
    reloader: ConfigWatcher
    journal: Journal

    @property
    def catalog(self) -> Catalog:
        return self.dispatcher.catalog

    def choose(self, name: str) -> Target:
        """What a name stands for now. Raises a 404 for an unknown one."""
        targets = self.catalog.resolve(name)
        if len(targets) == 1:
            return targets[0]
        names = [target.model.name for target in targets]
        return targets[names.index(self.dispatcher.scheduler.readiest(names, time.monotonic()))]
