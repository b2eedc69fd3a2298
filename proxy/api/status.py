"""What can be read under /api. Readers poll, so nothing is kept or queued for any of them."""

import re
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from proxy.api.holds import HoldRoutes
from proxy.api.relay import Relay
from proxy.api.requests import describe_ended
from proxy.api.responses import Route, uncached_json
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Catalog, Model
from proxy.errors import bad_request
from proxy.gpu.card import CardReading
from proxy.gpu.sampler import Sampler
from proxy.kv.manager import KvManager
from proxy.observe.history import History
from proxy.observe.logs import LINES_KEPT, PROXY, LogBuffer
from proxy.records import Usage
from proxy.scheduler.view import BackendView, ModelState, ModelView, View

FORMAT = 1
_JOULES_PER_WATT_HOUR = 3600
_WITHOUT_BACKEND = (ModelState.UNLOADED, ModelState.FAILED, ModelState.WAITING)


class StatusRoutes:
    """The proxy's present state and recent past, for the status page and the commands."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        config_problem: Callable[[], str | None],
        dispatcher: Dispatcher,
        relay: Relay,
        holds: HoldRoutes,
        kv: KvManager,
        sampler: Sampler,
        history: History,
        logs: LogBuffer,
    ) -> None:
        self._catalog = catalog
        self._config_problem = config_problem
        self._dispatcher = dispatcher
        self._relay = relay
        self._holds = holds
        self._kv = kv
        self._sampler = sampler
        self._history = history
        self._logs = logs

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/status", self._status),
            Route("GET", "/api/history", self._recent_history),
            Route("GET", "/api/logs", self._log_lines),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        catalog, view, rates = self._catalog(), self._dispatcher.view(), self._relay.live_rates()
        owners = _owners_by_card(view)
        # After a reload, a card that is no longer configured may still be in use.
        cards = dict.fromkeys([*catalog.cards, *owners])
        return uncached_json(
            {
                "format": FORMAT,
                "now": time.time(),
                "started": self._history.started,
                "config_problem": self._config_problem(),
                "cards": [self._card(card, owners.get(card, [])) for card in cards],
                "models": [
                    self._model(m, view.models[m.name], rates) for m in catalog.models.values()
                ],
                "holds": self._holds.describe(),
                "waiting": [model.wait for model in view.models.values() if model.wait],
            }
        )

    def _card(self, card: str, owners: list[dict[str, str]]) -> dict[str, Any]:
        device = self._catalog().devices.get(card)
        reading = asdict(self._sampler.readings.get(card) or CardReading())
        del reading["joules"]
        return {
            "name": card,
            "description": device and device.description,
            "owners": owners,
        } | reading

    def _model(
        self, model: Model, view: ModelView, rates: dict[tuple[str, str], float]
    ) -> dict[str, Any]:
        settings, kv = model.settings, self._kv.stats.get(model.name)
        can_load = view.state in _WITHOUT_BACKEND and not model.is_remote
        return {
            "name": model.name,
            "title": settings.name,
            "aliases": list(settings.aliases),
            "pinned": settings.pinned,
            "trial": model.trial
            and {
                "flags": model.secrets.mask(shlex.join(model.trial.flags)),
                "ends_at": model.trial.ends_at,
            },
            "state": "remote" if model.is_remote else view.state,
            "copies": [self._backend(backend, rates) for backend in view.backends],
            "load": self._dispatcher.forecast(model.name) if can_load else None,
            "load_seconds": view.load_seconds,
            "failure": view.failure,
            "kv_saved_tokens": kv.tokens_saved if kv else 0,
            **self._totals(model),
        }

    def _backend(self, view: BackendView, rates: dict[tuple[str, str], float]) -> dict[str, Any]:
        backend = self._dispatcher.backend(view.id)
        on_gpu, in_all = backend.layers or (None, None)
        return {
            "group": view.group,
            "cards": view.cards,
            "state": view.state,
            "seconds": view.seconds,
            "load_progress": backend.load_progress,
            "replies": view.replies,
            "tokens_per_second": rates.get((view.model, view.group)),
            "gpu_layers": on_gpu,
            "layers": in_all,
        }

    def _totals(self, model: Model) -> dict[str, Any]:
        """Return totals since the start. Energy counts where all cards of a group have a meter."""
        sampler, totals = self._sampler, self._history.totals
        usage, metered_tokens, joules = Usage(), 0, 0.0
        for deployment in model.deployments:
            key = model.name, deployment.group
            if used := totals.get(key):
                usage += used
            if key in sampler.model_joules and set(deployment.cards) <= sampler.card_joules.keys():
                metered_tokens += used.generated_tokens if used else 0
                joules += sampler.model_joules[key]
        watt_hours = joules / _JOULES_PER_WATT_HOUR
        return {
            "generated_tokens": usage.generated_tokens,
            "mean_tokens_per_second": usage.output_rate,
            "tokens_per_watt_hour": (
                metered_tokens / watt_hours if metered_tokens and watt_hours else None
            ),
        }

    async def _recent_history(self, request: web.Request) -> web.Response:
        history, after = self._history, _after(request)
        return uncached_json(
            {
                "latest": history.latest,
                "requests": [
                    {"number": entry.number} | describe_ended(entry.record)
                    for entry in history.requests_after(after)
                ],
                "spans": history.spans_after(after),
            }
        )

    async def _log_lines(self, request: web.Request) -> web.Response:
        logs, after = self._logs, _after(request)
        if "model" in request.query:
            sources = {t.model.name for t in self._catalog().resolve(request.query["model"])}
            lines = sorted(line for source in sources for line in logs.after(after, source))
        else:
            lines = logs.after(after, None if "all" in request.query else PROXY)
        return uncached_json(
            {
                "started": self._history.started,
                "latest": lines[-1].number if lines else after,
                "overflowed": after > 0 and len(lines) >= LINES_KEPT,
                "lines": [
                    {"at": line.at, "model": line.source or None, "text": line.text}
                    for line in lines[-LINES_KEPT:]
                ],
            }
        )


def _owners_by_card(view: View) -> dict[str, list[dict[str, str]]]:
    users = [(b.model, b.state, b.cards) for b in view.backends.values()]
    users += [(h.name, ModelState.LOADED, h.cards) for h in view.holds.values() if h.granted]
    owners: dict[str, list[dict[str, str]]] = {}
    for name, state, cards in users:
        for card in cards:
            owners.setdefault(card, []).append({"model": name, "state": state})
    return owners


def _after(request: web.Request) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query.get("after", "0")):
        raise bad_request("`after` must be the `latest` of an earlier answer")
    return int(text)
