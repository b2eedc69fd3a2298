"""What can be read under /api. Readers poll, so nothing is kept or queued for any of them."""

import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from proxy.api.holds import HoldRoutes
from proxy.api.relay import Relay
from proxy.api.requests import from_history, whole_number
from proxy.api.responses import Route, uncached_json
from proxy.backends.dispatcher import Dispatcher
from proxy.backends.server_states import ServerStates
from proxy.catalog.models import Catalog, Model
from proxy.gpu.card import CardReading
from proxy.gpu.sampler import Sampler
from proxy.kv.manager import KvManager
from proxy.llama.flags import split_options
from proxy.observe.history import History
from proxy.observe.history_file import SetupSpeeds
from proxy.observe.logs import LINES_KEPT, PROXY, LogBuffer
from proxy.records import Usage
from proxy.scheduler.specs import cards_of_auto_group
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
        servers: ServerStates,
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
        self._servers = servers
        self._relay = relay
        self._holds = holds
        self._kv = kv
        self._sampler = sampler
        self._history = history
        self._logs = logs

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/status", self._status),
            Route("GET", "/api/speeds", self._speeds),
            Route("GET", "/api/logs", self._log_lines),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        await self._servers.refresh(m for m in self._catalog().models.values() if m.is_remote)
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
                "history_problem": self._history.db.problem,
                "replying": sum(backend.replies for backend in view.backends.values()),
                "cards": [self._card(card, owners.get(card, [])) for card in cards],
                "models": [
                    self._model(m, view.models[m.name], rates) for m in catalog.models.values()
                ],
                "holds": self._holds.describe(view),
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
            "server": self._servers.of(model) if model.is_remote or view.backends else None,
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
        groups = {deployment.group: deployment.cards for deployment in model.deployments}
        if model.deployments[0].is_auto:
            used_groups = (g for name, g in (*totals, *sampler.model_joules) if name == model.name)
            groups = {group: cards_of_auto_group(group) for group in used_groups}
        for group, cards in groups.items():
            key = model.name, group
            if used := totals.get(key):
                usage += used
            if key in sampler.model_joules and set(cards) <= sampler.card_joules.keys():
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

    async def _speeds(self, request: web.Request) -> web.Response:
        """Answer with the median speeds of each setup: a model's group, build and flags."""
        db, name = self._history.db, request.query.get("model")
        known = await from_history(db.models())
        if "latest" in request.query and known:
            name = known[0]
        if name is None or name in known:  # it need not be configured any more
            names = [name]
        else:
            names = [*dict.fromkeys(t.model.name for t in self._catalog().resolve(name))]
        setups = [setup for name in names for setup in await from_history(db.speeds(name))]
        described = [_describe_setup(setup, setups[:n]) for n, setup in enumerate(setups)]
        return uncached_json({"models": known, "setups": described})

    async def _log_lines(self, request: web.Request) -> web.Response:
        logs, after = self._logs, whole_number(request, "after")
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


def _describe_setup(setup: SetupSpeeds, earlier: list[SetupSpeeds]) -> dict[str, Any]:
    """Compare it with the model's previous setup: on the same group, if there is one."""
    same_model = [other for other in earlier if other.model == setup.model]
    comparable = [other for other in same_model if other.group == setup.group] or same_model
    return asdict(setup) | {
        "by_depth": [{"depth": depth, **asdict(m)} for depth, m in setup.by_depth.items()],
        "changes": _changes(comparable[-1], setup) if comparable else [],
    }


def _changes(old: SetupSpeeds, new: SetupSpeeds) -> list[str]:
    """Return what differs, as in "-ub 512 → 1024" or "added --no-mmap"."""
    before, after = _settings(old), _settings(new)
    changes = []
    for name in before | after:
        if name not in before:
            changes.append(f"added {name} {after[name]}".strip())
        elif name not in after:
            changes.append(f"removed {name} {before[name]}".strip())
        elif before[name] != after[name]:
            changes.append(f"{name} {before[name] or 'none'} → {after[name] or 'none'}")
    return changes


def _settings(setup: SetupSpeeds) -> dict[str, str]:
    values = {"build": [setup.build], "group": [setup.group]}
    try:
        words = shlex.split(setup.flags)
    except ValueError:  # a remote model's url is not quoted
        words = [setup.flags]
    for option in split_options(words):
        values.setdefault(option.flag or "program", []).extend(option.values)
    return {name: " ".join(given) for name, given in values.items()}
