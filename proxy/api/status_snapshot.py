"""The proxy's present state, as the status page and `llama-dealer status` show it."""

import time
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from proxy.api.services import Services
from proxy.api.status_waits import outlook, replies_by_launch, wait_of
from proxy.catalog.models import Model
from proxy.gpu.card import CardReading
from proxy.records import Usage
from proxy.scheduler.state import Instance, Phase

FORMAT = 1
_JOULES_PER_WATT_HOUR = 3600
_NO_READING = CardReading()
_NO_USAGE = Usage()


class Snapshot:
    """For one moment: it must not be kept across an await."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._state = services.dispatcher.scheduler.state
        self._facilities = services.dispatcher.facilities
        self._now = time.monotonic()
        self._replies = replies_by_launch(self._state)
        self._rates = services.traffic.live_rates()
        self._outlooks: dict[object, dict[str, list[str]]] = {}
        self._copies: dict[str, list[Instance]] = defaultdict(list)
        for instance in self._state.instances.values():
            self._copies[instance.spec.name].append(instance)

    def whole(self) -> dict[str, Any]:
        services, state = self._services, self._state
        # After a reload, a card that is no longer configured may still be held.
        held = [card for i in state.instances.values() for card in i.placement.cards]
        return {
            "format": FORMAT,
            "now": time.time(),
            "started": services.journal.started,
            "config_problem": services.reloader.problem,
            "cards": [self._card(card) for card in dict.fromkeys([*services.catalog.cards, *held])],
            "models": [self.model(model) for model in services.catalog.models.values()],
            "waiting": [self.wait(model) for model in state.queues],
        }

    def wait(self, model: str) -> dict[str, Any]:
        return wait_of(self._state, model, self._replies, self._now)

    def model(self, model: Model) -> dict[str, Any]:
        name, settings = model.name, model.settings
        history, kv = self._state.history(name), self._facilities.kv.stats.get(name)
        copies = [self._copy(instance) for instance in self._copies.get(name, ())]
        failure = max(history.failures.values(), key=lambda failure: failure.at, default=None)
        state = self._state_of(model, {copy["state"] for copy in copies}, bool(failure))
        return {
            "name": name,
            "title": settings.name,
            "aliases": list(settings.aliases),
            "pinned": settings.pinned,
            "state": state,
            "copies": copies,
            "load": self._outlook(name) if state in ("unloaded", "failed", "waiting") else None,
            "load_seconds": history.load_seconds,
            "failure": failure and failure.message,
            "kv_saved_tokens": kv.tokens_saved if kv else 0,
            **self._totals(model),
        }

    def _state_of(self, model: Model, of_copies: set[str], has_failed: bool) -> str:
        if model.settings.url:
            return "remote"  # whether that server is up is not known here
        for state in ("loaded", "loading", "unloading"):
            if state in of_copies:
                return state
        if model.name in self._state.queues:
            return "waiting"
        return "failed" if has_failed else "unloaded"

    def _copy(self, instance: Instance) -> dict[str, Any]:
        place = instance.placement
        layers = self._services.dispatcher.backends[instance.launch].layers
        return {
            "group": place.group,
            "cards": place.cards,
            "state": _state_of_copy(instance),
            "seconds": self._now - instance.since,
            "replies": self._replies[instance.launch],
            "tokens_per_second": self._rates.get((instance.spec.name, place.group)),
            "gpu_layers": layers and layers[0],
            "layers": layers and layers[1],
        }

    def _outlook(self, model: str) -> dict[str, list[str]]:
        """Many models share few placements."""
        spec = self._state.models[model]
        key = model if model in self._state.plans else (spec.placements, spec.vram)
        if (known := self._outlooks.get(key)) is None:
            known = self._outlooks[key] = outlook(self._state, spec, self._now)
            # A sweep holds cards without being a model, and keeps them until it is done.
            models, holders = self._services.catalog.models, known["evicts"]
            known["evicts"] = [name for name in holders if name in models]
            known["waits_for"] = [name for name in holders if name not in models]
        return known

    def _totals(self, model: Model) -> dict[str, Any]:
        """Since the proxy started. Energy counts only where every card of the group has a meter."""
        telemetry, totals = self._facilities.telemetry, self._services.journal.totals
        usage, metered_tokens, joules = _NO_USAGE, 0, 0.0
        for place in model.deployments:
            key = model.name, place.group
            if used := totals.get(key):
                usage += used
            if key in telemetry.model_joules and set(place.cards) <= telemetry.card_joules.keys():
                metered_tokens += used.generated_tokens if used else 0
                joules += telemetry.model_joules[key]
        watt_hours = joules / _JOULES_PER_WATT_HOUR
        return {
            "generated_tokens": usage.generated_tokens,
            "mean_tokens_per_second": usage.output_rate,
            "tokens_per_watt_hour": (
                metered_tokens / watt_hours if metered_tokens and watt_hours else None
            ),
        }

    def _card(self, card: str) -> dict[str, Any]:
        device = self._services.catalog.devices.get(card)
        reading = asdict(self._facilities.telemetry.readings.get(card, _NO_READING))
        del reading["joules"]
        return {
            "name": card,
            "description": device and device.description,
            "owners": [
                {"model": instance.spec.name, "state": _state_of_copy(instance)}
                for instance in self._state.instances.values()
                if card in instance.placement.cards
            ],
            **reading,
        }


def _state_of_copy(instance: Instance) -> str:
    if instance.is_leaving:
        return "unloading"
    return "loading" if instance.phase is Phase.LOADING else "loaded"
