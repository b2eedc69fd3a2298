"""Counters and histograms, fed by events. They live in the proxy, so they outlast evictions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import islice

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from proxy.catalog.models import Catalog
from proxy.concurrency import in_thread
from proxy.records import (
    BackendInfo,
    BackendKind,
    Observer,
    Outcome,
    Phases,
    Reason,
    RequestRecord,
    Usage,
)

# A model has over a hundred series. Those of later models start at their first load or request.
MOST_STARTED_AT_ONCE = 50

# Counters, each named after the field of Usage that feeds it.
_TOTALS = {
    "generated_tokens": "Tokens generated.",
    "generation_seconds": "Time spent generating, as backends measured it.",
    "prompt_tokens": "Prompt tokens processed, without the cached ones.",
    "prompt_seconds": "Time spent on prompts, as backends measured it.",
    "cached_tokens": "Prompt tokens taken from the cache.",
    "draft_tokens": "Tokens drafted.",
    "draft_accepted_tokens": "Drafted tokens that were accepted.",
    "prefilled_tokens": "Prompt tokens processed, of replies whose backend measured their time.",
    "decoded_tokens": "Tokens after the first, of replies whose backend measured their time.",
    "decode_steps": "Passes of the main model that produced the decoded tokens.",
    "clocked_tokens": "Tokens of replies whose backend measured no time.",
    "clocked_seconds": "Time that those tokens took, by the proxy's clock.",
}
# Gauges, by the property of Usage that feeds them.
_LATEST = {
    "output_rate": ("last_output_tokens_per_second", "Output speed of the latest reply."),
    "clocked_rate": ("last_clocked_tokens_per_second", "Output speed by the proxy's clock."),
    "prefill_rate": ("last_prefill_tokens_per_second", "Prefill speed of the latest reply."),
    "acceptance": ("last_draft_acceptance_ratio", "Acceptance in the latest reply that drafted."),
    "accepted_length": ("last_accepted_length", "Mean accepted length in that reply."),
}
_PHASES = [field.name for field in fields(Phases)]
_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)
_LAUNCH_REASONS = (Reason.REQUEST, Reason.REPLICA, Reason.PRELOAD, Reason.MANUAL)
_EVICTION_REASONS = (*(r for r in Reason if r not in _LAUNCH_REASONS), Reason.MANUAL)


@dataclass
class _Collected(Collector):
    """Metric families that have been read already."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics(Observer):
    """Counts what it is told, and renders that together with the present state."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ("model", *labels), "dealer", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, ("model", "group", *labels), "dealer", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ("model",), "dealer", registry=registry, buckets=_BUCKETS)

        self._totals = {name: counter(name, text, "group") for name, text in _TOTALS.items()}
        self._latest = {source: gauge(name, text) for source, (name, text) in _LATEST.items()}
        # Each request touches some fifteen series, and looking one up by its labels is slow.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._drafts = counter("drafts", "Drafts made.", "group")
        self._accepted = counter(
            "drafts_accepted_at_position",
            "Drafts whose token at this position, from 1, was accepted.",
            "group",
            "position",
        )
        setup = ("build", "flags_digest")
        self._info = gauge("backend_info", "The build and flags of the latest load.", *setup)
        self._loaded_at = gauge("backend_loaded_timestamp_seconds", "When that load ended.", *setup)
        self._setups: dict[tuple[str, str], tuple[str, ...]] = {}  # their labels
        self._phases = counter("request_phase_seconds", "Requests' time in each phase.", "phase")
        self._requests = counter("requests", "Requests, by how they ended.", "outcome")
        self._launches = counter("launches", "Backends started.", "reason")
        self._evictions = counter("evictions", "Backends stopped.", "reason")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a streamed request's arrival to its first token."
        )
        self._queue_wait = histogram("queue_wait_seconds", "Waiting for cards, a load and a slot.")
        self._duration = histogram("request_duration_seconds", "From arrival to the reply's end.")
        self._load = histogram("load_seconds", "From launch to ready.")

    def configure(self, catalog: Catalog) -> None:
        """Drop what describes models that have gone, and start the series of the first ones."""
        for name, group in list(self._setups):
            if name not in catalog.models:
                self._forget_setup(name, group)
        self._requests.labels("", Outcome.REFUSED)
        for model in islice(catalog.models.values(), MOST_STARTED_AT_ONCE):
            groups = [place.group for place in model.deployments if not place.is_auto]
            self._start_series(model.name, groups, is_local=not model.is_remote)

    async def scrape(self, state: Collector) -> bytes:
        """Read the state on the event loop, and render off it, since that would stall streams."""
        parts = (self.registry, _Collected(list(state.collect())), ProcessCollector(registry=None))
        return await in_thread(lambda: b"".join(map(generate_latest, parts)))

    def request_ended(self, record: RequestRecord) -> None:
        model = record.model
        self._series(self._requests, model, record.outcome).inc()
        if not model:
            return
        for phase in _PHASES:
            if (seconds := getattr(record.seconds, phase)) > 0:
                self._series(self._phases, model, phase).inc(seconds)
        self._series(self._queue_wait, model).observe(record.seconds.queue)
        self._series(self._duration, model).observe(record.seconds.total)
        if record.first_token_seconds is not None:
            self._series(self._first_token, model).observe(record.first_token_seconds)
        if record.usage:
            self._count(model, record.group, record.usage)

    def handed_over(self, info: BackendInfo, usage: Usage) -> None:
        self._count(info.model, info.group, usage)

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        if info.kind is BackendKind.LOCAL:
            self._start_series(info.model, [info.group], is_local=True)
            self._launches.labels(info.model, reason).inc()

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        if info.kind is BackendKind.LOCAL:
            self._load.labels(info.model).observe(seconds)
            self._forget_setup(info.model, info.group)
            labels = info.model, info.group, info.build, info.flags_digest
            self._setups[info.model, info.group] = labels
            self._info.labels(*labels).set(1)
            self._loaded_at.labels(*labels).set_to_current_time()

    def drafted(self, info: BackendInfo, drafts: int, accepted: Sequence[int]) -> None:
        self._drafts.labels(info.model, info.group).inc(drafts)
        for position, count in enumerate(accepted, 1):
            self._accepted.labels(info.model, info.group, position).inc(count)

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        if info.kind is BackendKind.LOCAL:
            self._evictions.labels(info.model, reason).inc()

    def _count(self, model: str, group: str, usage: Usage) -> None:
        for name, counter in self._totals.items():
            if amount := getattr(usage, name):
                self._series(counter, model, group).inc(amount)
        for source, gauge in self._latest.items():
            if (value := getattr(usage, source)) is not None:
                self._series(gauge, model, group).set(value)

    def _start_series(self, model: str, groups: Sequence[str], is_local: bool) -> None:
        """Start series at zero: Prometheus does not see an increase in a series' first sample."""
        for outcome in Outcome:
            self._requests.labels(model, outcome)
        for phase in _PHASES:
            self._phases.labels(model, phase)
        for histogram in (self._first_token, self._queue_wait, self._duration):
            histogram.labels(model)
        for group in groups:
            for counter in self._totals.values():
                counter.labels(model, group)
        if is_local:
            self._load.labels(model)
            for reason in _LAUNCH_REASONS:
                self._launches.labels(model, reason)
            for reason in _EVICTION_REASONS:
                self._evictions.labels(model, reason)

    def _forget_setup(self, model: str, group: str) -> None:
        if labels := self._setups.pop((model, group), None):
            self._info.remove(*labels)
            self._loaded_at.remove(*labels)
