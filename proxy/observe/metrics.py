"""Counters and histograms, fed by events. They live in the proxy, so they outlast evictions."""

from dataclasses import dataclass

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
from proxy.records import BackendInfo, BackendKind, Observer, Outcome, Reason, RequestRecord

# By the field of Usage that feeds them.
_TOTALS = {
    "generated_tokens": "Tokens generated.",
    "generation_seconds": "Time spent generating, from replies with timings.",
    "prompt_tokens": "Prompt tokens processed, without the cached ones.",
    "prompt_seconds": "Time spent on prompts, from replies with timings.",
    "cached_tokens": "Prompt tokens taken from the cache.",
    "draft_tokens": "Tokens drafted.",
    "draft_accepted_tokens": "Drafted tokens that were accepted.",
    "prefilled_tokens": "Prompt tokens processed, of replies with timings.",
    "decoded_tokens": "Tokens after the first, of replies with timings.",
    "decode_steps": "Passes of the main model that produced the decoded tokens.",
}
# By the property of Usage that feeds them.
_LATEST = {
    "output_rate": ("last_output_tokens_per_second", "Output speed of the latest reply."),
    "prefill_rate": ("last_prefill_tokens_per_second", "Prefill speed of the latest reply."),
    "acceptance": ("last_draft_acceptance_ratio", "Acceptance in the latest reply that drafted."),
    "accepted_length": ("last_accepted_length", "Mean accepted length in that reply."),
}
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
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ("model", *labels), "dealer", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ("model",), "dealer", registry=registry, buckets=_BUCKETS)

        self._totals = {name: counter(name, text, "group") for name, text in _TOTALS.items()}
        self._latest = {
            source: Gauge(name, text, ("model", "group"), "dealer", registry=registry)
            for source, (name, text) in _LATEST.items()
        }
        self._requests = counter("requests", "Requests, by how they ended.", "outcome")
        self._launches = counter("launches", "Backends started.", "reason")
        self._evictions = counter("evictions", "Backends stopped.", "reason")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a streamed request's arrival to its first token."
        )
        self._queue_wait = histogram("queue_wait_seconds", "Waiting for cards and for a load.")
        self._duration = histogram("request_duration_seconds", "From arrival to the reply's end.")
        self._load = histogram("load_seconds", "From launch to ready, cache restore included.")

    def configure(self, catalog: Catalog) -> None:
        """Starts series at zero: Prometheus does not see an increase in a series' first sample."""
        for model in catalog.models.values():
            for outcome in Outcome:
                self._requests.labels(model.name, outcome)
            for reason in _LAUNCH_REASONS:
                self._launches.labels(model.name, reason)
            for reason in _EVICTION_REASONS:
                self._evictions.labels(model.name, reason)
            for histogram in (self._first_token, self._queue_wait, self._duration, self._load):
                histogram.labels(model.name)
            for deployment in model.deployments:
                for counter in self._totals.values():
                    counter.labels(model.name, deployment.group)

    async def scrape(self, state: Collector) -> bytes:
        """Read the state on the event loop, and render off it, since that would stall streams."""
        parts = (self.registry, _Collected(list(state.collect())), ProcessCollector(registry=None))
        return await in_thread(lambda: b"".join(map(generate_latest, parts)))

    def request_ended(self, record: RequestRecord) -> None:
        model = record.model
        self._requests.labels(model, record.outcome).inc()
        self._queue_wait.labels(model).observe(record.seconds.queue)
        self._duration.labels(model).observe(record.seconds.total)
        if record.first_token_seconds is not None:
            self._first_token.labels(model).observe(record.first_token_seconds)
        if usage := record.usage:
            for name, counter in self._totals.items():
                if amount := getattr(usage, name):
                    counter.labels(model, record.group).inc(amount)
            for source, gauge in self._latest.items():
                if (value := getattr(usage, source)) is not None:
                    gauge.labels(model, record.group).set(value)

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        if info.kind is not BackendKind.HOLD:
            self._launches.labels(info.model, reason).inc()

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        if info.kind is not BackendKind.HOLD:
            self._load.labels(info.model).observe(seconds)

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        if info.kind is not BackendKind.HOLD:
            self._evictions.labels(info.model, reason).inc()
