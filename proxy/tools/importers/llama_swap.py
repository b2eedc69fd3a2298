"""A llama-swap file, as a draft of ours."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidationError

from proxy.config.load import explain
from proxy.errors import SettingError
from proxy.llama.claims import UNKNOWN_CARDS
from proxy.tools.importers import swap_routing
from proxy.tools.importers.draft import Draft
from proxy.tools.importers.swap_file import Engines, SwapModel, SwapSettings, UnexpandedFile
from proxy.tools.importers.swap_macros import VARIABLE, Macros, our_variables
from proxy.tools.importers.swap_model import EVERY_CARD, convert_filters, convert_model

_COMES_FROM = {
    **dict.fromkeys(("engine", "groups", "url"), "cmd"),
    **dict.fromkeys(("remove", "overrides"), "filters"),
    "stop_cmd": "cmdStop",
    "health": "checkEndpoint",
    "served_name": "useModelName",
}
_OUR_SHORTEST_LOAD_TIMEOUT = 600


def convert_swap(data: Any) -> Draft:
    """Raises SettingError or ValidationError, with keys of the llama-swap file."""
    if not isinstance(data, dict) or not (data.get("models") or data.get("peers")):
        raise SettingError((), "expected llama-swap's `models:`, or a preset file's [sections]")
    file = UnexpandedFile.model_validate(data)
    macros = Macros(_texts(file.macros, "macros"))
    settings = _settings(file.model_extra or {}, macros)
    engines = _engines(settings)
    draft = Draft("llama-swap", _ran_together(engines))
    fragments = macros.fragments(taken=set(VARIABLE.findall(str(data))))

    for name, written in file.models.items():
        try:
            if written is None:
                raise ValueError("it has no cmd")
            own = macros.within(name, _texts(written.macros, "models", name, "macros"))
            model = SwapModel.model_validate(own.expand(written.model_extra))
            ours = convert_model(name, written, model, own, fragments, partial(draft.note, name))
        except ValidationError as error:
            path, message = explain(error.errors()[0])
            raise SettingError(("models", name, *path), message) from None
        except ValueError as error:
            draft.note(name, f"left out, because {error}")
            draft.rejected[name] = data["models"][name]
            continue
        if (ttl := settings.global_ttl if model.ttl < 0 else model.ttl) > 0 and "cmd" in ours:
            ours["ttl"] = ttl
        if settings.health_check_timeout > _OUR_SHORTEST_LOAD_TIMEOUT and "cmd" in ours:
            ours["load_timeout"] = settings.health_check_timeout
        draft.note_dropped(name, model.undeclared())
        draft.models[name] = _in_order(ours, list(data["models"][name]))

    _add_peers(draft, settings)
    _add_preloads(draft, settings.hooks.on_startup.preload)
    commands = " ".join(m.get(k, "") for m in draft.models.values() for k in ("cmd", "stop_cmd"))
    draft.settings = {
        "api_keys": [our_variables(key) for key in settings.api_keys],
        "fragments": {name: text for name, text in fragments.items() if f"${{{name}}}" in commands},
        "pools": _pools(draft, settings),
    }
    if any("groups" in model for model in draft.models.values()):
        draft.settings["groups"] = {EVERY_CARD: {"cards": [UNKNOWN_CARDS]}}
    draft.persistent = {m for g in engines.groups.values() if g.persistent for m in g.members}
    if 0 < settings.health_check_timeout <= _OUR_SHORTEST_LOAD_TIMEOUT:
        draft.note("healthCheckTimeout", "dropped, since the default load_timeout is longer")
    draft.note_dropped("top level", settings.undeclared())
    return draft


def _in_order(ours: dict[str, Any], written: list[str]) -> dict[str, Any]:
    place = {key: index for index, key in enumerate(written)}
    keys = sorted(ours, key=lambda key: place.get(_COMES_FROM.get(key) or key, len(place)))
    return {key: ours[key] for key in keys}


def _texts(macros: dict[str, Any], *path: str) -> dict[str, str]:
    for name, value in macros.items():
        if not isinstance(value, str):
            raise SettingError((*path, name), "a macro must be text or a number")
    return macros


def _settings(written: dict[str, Any], macros: Macros) -> SwapSettings:
    # Other top-level keys often hold anchors, whose macros only make sense within a model.
    declared = {field.alias for field in SwapSettings.model_fields.values()}
    expanded = {}
    for key, value in written.items():
        try:
            expanded[key] = macros.expand(value) if key in declared else value
        except ValueError as error:
            raise SettingError((key,), str(error)) from None
    return SwapSettings.model_validate(expanded)


def _engines(settings: SwapSettings) -> Engines:
    router = settings.routing.router
    if settings.groups or settings.matrix:
        return settings
    if router.use == "matrix":
        return Engines(matrix=router.settings.matrix)
    return Engines(groups=router.settings.groups)


def _ran_together(engines: Engines) -> Callable[[str, str], bool]:
    if engines.matrix is None:
        return swap_routing.by_groups(engines.groups)
    try:
        return swap_routing.by_matrix(engines.matrix)
    except ValueError as error:
        raise SettingError(("matrix", "sets"), str(error)) from None


def _add_peers(draft: Draft, settings: SwapSettings) -> None:
    # A peer's model also answers to its bare name, if nothing else does.
    uses = Counter(model for peer in settings.peers.values() for model in set(peer.models))
    uses.update([*draft.holders(), *settings.selectors])
    for peer_name, peer in settings.peers.items():
        subject = f"peers.{peer_name}"
        for model in peer.models:
            ours = {"url": our_variables(peer.proxy), "served_name": model}
            if peer.api_key:
                ours["api_key"] = our_variables(peer.api_key)
            name, aliases = f"{peer_name}/{model}", [model] if uses[model] == 1 else []
            filters = convert_filters(name, peer.filters, aliases, partial(draft.note, subject))
            draft.models[name] = ours | filters
        draft.note_dropped(subject, peer.undeclared())


def _add_preloads(draft: Draft, names: list[str]) -> None:
    holders = draft.holders()
    for name in names:
        if name in holders:
            draft.models[holders[name]]["preload"] = True
        else:
            draft.note(name, "is to be preloaded, but is no model")


def _pools(draft: Draft, settings: SwapSettings) -> dict[str, list[str]]:
    pools = {}
    for name, selector in settings.selectors.items():
        subject = f"selectors.{name}"
        pools[name] = selector.targets[:1] if selector.strategy == "pin" else selector.targets
        if selector.strategy not in ("pin", "warm"):
            draft.note(subject, "became a pool, which prefers a loaded model; see also replicas")
        draft.note_dropped(subject, selector.undeclared())
    return pools
