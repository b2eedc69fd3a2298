"""Renders a scrape."""

import asyncio
from dataclasses import dataclass

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from proxy.observe.collectors import StateCollector
from proxy.observe.metrics import Metrics


@dataclass
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


async def scrape(instruments: Metrics, state: StateCollector) -> bytes:
    """Only the state is read on the event loop. With many models, the rest would stall streams."""
    parts = (
        instruments.registry,
        _Collected(list(state.collect())),
        ProcessCollector(registry=None),
    )
    return await asyncio.to_thread(lambda: b"".join(map(generate_latest, parts)))
