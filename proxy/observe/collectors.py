"""Metrics that are read from the proxy's present state at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.catalog.models import Catalog
from proxy.gpu.sampler import Sampler
from proxy.kv.manager import KvManager
from proxy.scheduler.specs import ALL_CARDS
from proxy.scheduler.view import Phase, View

Rows = Iterable[tuple[Sequence[str], float | None]]

# Gauges, by the field of CardReading that feeds them.
_SENSORS = {
    "vram_used": ("card_vram_used_bytes", "Memory in use on the card."),
    "vram_total": ("card_vram_size_bytes", "The card's memory."),
    "busy": ("card_busy_ratio", "The card's load."),
    "watts": ("card_power_watts", "The card's power draw."),
    "celsius": ("card_temperature_celsius", "The card's temperature."),
}
# Counters, by the field of KvStats that feeds them.
_KV_TOTALS = {
    "hits": ("kv_hits", "Restored conversations that the next reply reused."),
    "misses": ("kv_misses", "Saved conversations that came back and were prefilled."),
    "saves": ("kv_saves", "Conversations saved."),
    "tokens_saved": ("kv_saved_tokens", "Prompt tokens that a restore spared."),
    "seconds_saved": ("kv_saved_seconds", "Prefill time that a restore spared, estimated."),
    "save_seconds": ("kv_save_seconds", "Time spent saving."),
    "written_bytes": ("kv_written_bytes", "Bytes of snapshots written."),
    "restore_seconds": ("kv_restore_seconds", "Time spent restoring."),
}


@dataclass
class StateCollector(Collector):
    """The proxy's state at one moment, as metrics."""

    catalog: Catalog
    view: View
    layers: Mapping[tuple[str, str], tuple[int, int]]  # on GPU and in all, by model and group
    live_rates: Mapping[tuple[str, str], float]
    sampler: Sampler
    kv: KvManager

    def collect(self) -> Iterator[Metric]:
        yield from self._models()
        yield from self._cards()
        yield from self._sensors()
        yield from self._snapshots()

    def _models(self) -> Iterator[Metric]:
        models = self.view.models
        backends = Counter((b.model, b.phase) for b in self.view.backends.values())
        yield _gauge(
            "queued_requests",
            "Requests that wait for cards, a load or a slot.",
            "model",
            (([m], models[m].waiting) for m in models),
        )
        yield _gauge(
            "running_requests",
            "Requests at a backend.",
            "model",
            (([m], models[m].running) for m in models),
        )
        yield _gauge(
            "backends",
            "The model's backends in each state; all are 0 while it is unloaded.",
            "model state",
            (([m, phase], backends[m, phase]) for m in models for phase in Phase),
        )
        yield _gauge(
            "live_tokens_per_second",
            "Recent output speed of the replies that are streaming now, estimated from events.",
            "model group",
            self.live_rates.items(),
        )
        yield _gauge(
            "model_index",
            "The model's position in the configuration, from 0, which picks its colour.",
            "model",
            (([m], index) for index, m in enumerate(self.catalog.models)),
        )
        layers = self.layers
        on_gpu = ((labels, counts[0]) for labels, counts in layers.items())
        yield _gauge("gpu_layers", "Layers of a loaded model on a GPU.", "model group", on_gpu)
        in_all = ((labels, counts[1]) for labels, counts in layers.items())
        yield _gauge("model_layers", "Layers of a loaded model in all.", "model group", in_all)

    def _cards(self) -> Iterator[Metric]:
        claims = [(b.cards, b.model, b.group) for b in self.view.backends.values()]
        claims += [(h.cards, h.name, "hold") for h in self.view.holds.values() if h.granted]
        owners = Counter(
            (card, name, group)
            for cards, name, group in claims
            for card in (self.catalog.cards if ALL_CARDS in cards else cards)
        )
        yield _gauge(
            "card_owner",
            "1 for each model or hold that owns the card.",
            "card model group",
            owners.items(),
        )
        counts = Counter(card for card, _, _ in owners)
        yield _gauge(
            "card_owners",
            "How many own the card; 0 while it is free.",
            "card",
            (([card], counts[card]) for card in self.catalog.cards),
        )

    def _sensors(self) -> Iterator[Metric]:
        sampler, readings = self.sampler, self.sampler.readings.items()
        for field, (name, text) in _SENSORS.items():
            yield _gauge(name, text, "card", (([c], getattr(r, field)) for c, r in readings))
        heat = [([c, t.sensor], t) for c, reading in readings for t in reading.temperatures]
        yield _gauge(
            "card_sensor_celsius",
            "The temperature at one of the card's sensors.",
            "card sensor",
            ((labels, temperature.celsius) for labels, temperature in heat),
        )
        yield _gauge(
            "card_sensor_limit_celsius",
            "The temperature at that sensor from which the card slows itself down.",
            "card sensor",
            ((labels, temperature.limit) for labels, temperature in heat),
        )
        yield _gauge(
            "card_silent",
            "1 while the card's driver does not answer.",
            "card",
            (([card], card in sampler.silent) for card in self.catalog.cards),
        )
        by_card = (([card], joules) for card, joules in sampler.card_joules.items())
        yield _counter("card_energy_joules", "Energy that the card used.", "card", by_card)
        yield _counter(
            "energy_joules",
            "Energy that cards used while the model owned them, idle time included.",
            "model group",
            sampler.model_joules.items(),
        )

    def _snapshots(self) -> Iterator[Metric]:
        kv, models = self.kv, self.catalog.models
        carried = [name for name, model in models.items() if model.settings.is_llama]
        for field, (name, text) in _KV_TOTALS.items():
            rows = (([m], getattr(kv.stats[m], field) if m in kv.stats else 0) for m in carried)
            yield _counter(name, text, "model", rows)
        yield _gauge("kv_disk_bytes", "Disk that snapshots take.", "", [([], kv.disk_bytes)])


def _gauge(name: str, text: str, labels: str, rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"dealer_{name}", text, labels=labels.split()), rows)


def _counter(name: str, text: str, labels: str, rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"dealer_{name}", text, labels=labels.split()), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric([str(label) for label in labels], value)
    return family
