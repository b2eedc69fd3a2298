"""Reads a llama-swap file."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from proxy.config.document import json_value
from proxy.config.load import explain
from proxy.config.schema import FIXED_FIELDS
from proxy.config.shell import PORT, split_command, take_assignments
from proxy.config.values import Address
from proxy.errors import SettingError
from proxy.llama import flags
from proxy.llama.binary import read_help
from proxy.llama.devices import ALL_CARDS
from proxy.llama.flags import CommandLine
from proxy.llama.settings import has_model
from proxy.tools.importers.draft import Draft
from proxy.tools.importers.swap_file import (
    Filters,
    SwapModel,
    Swapping,
    SwapSettings,
    UnexpandedFile,
    UnexpandedModel,
    Unquoted,
    together_by_groups,
    together_by_matrix,
)
from proxy.tools.importers.swap_macros import VARIABLE, Macros, our_variables

_Note = Callable[[str], None]

_EVERY_CARD = "every-card"
_USUAL_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0")
# Each of our keys is written where the key that it comes from stood.
_COMES_FROM = {
    **dict.fromkeys(("engine", "groups"), "cmd"),
    **dict.fromkeys(("remove", "defaults", "overrides"), "filters"),
    "url": "proxy",
    "stop_cmd": "cmdStop",
    "health": "checkEndpoint",
    "served_name": "useModelName",
}
_OUR_SHORTEST_LOAD_TIMEOUT = 600
_IF_MISSING = "?"  # after a parameter's name: set it only if the request does not


def convert_swap(data: Any, env: Mapping[str, str]) -> Draft:
    """Raises SettingError or ValidationError, with keys of the llama-swap file."""
    if not isinstance(data, dict) or not (data.get("models") or data.get("peers")):
        raise SettingError((), "expected llama-swap's `models:`, or a preset file's [sections]")
    file = UnexpandedFile.model_validate(data)
    macros = Macros(_texts(file.macros, "macros"))
    settings = _settings(file.model_extra or {}, macros)
    swapping = settings.swapping()
    draft = Draft("llama-swap", _ran_together(swapping))
    fragments = macros.fragments(taken=set(VARIABLE.findall(str(data))))

    for name, written in file.models.items():
        try:
            if written is None:
                raise ValueError("it has no cmd")
            own = macros.within(name, _texts(written.macros, "models", name, "macros"))
            model = SwapModel.model_validate(own.expand(written.model_extra))
            note = partial(draft.note, name)
            ours = _ModelReader(name, written, model, own, fragments, env, note).convert()
        except ValidationError as error:
            path, message = explain(error.errors()[0])
            raise SettingError(("models", name, *path), message) from None
        except ValueError as error:
            draft.note(name, f"left out, because {error}")
            draft.rejected[name] = data["models"][name]
            continue
        if (ttl := settings.global_ttl if model.ttl < 0 else model.ttl) > 0:
            ours["ttl"] = ttl
        if settings.health_check_timeout > _OUR_SHORTEST_LOAD_TIMEOUT:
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
        draft.settings["groups"] = {_EVERY_CARD: {"cards": [ALL_CARDS]}}
    draft.persistent = {m for g in swapping.groups.values() if g.persistent for m in g.members}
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


def _ran_together(swapping: Swapping) -> Callable[[str, str], bool]:
    if swapping.matrix is None:
        return together_by_groups(swapping.groups)
    try:
        return together_by_matrix(swapping.matrix)
    except ValueError as error:
        raise SettingError(("matrix", "sets"), str(error)) from None


def _add_peers(draft: Draft, settings: SwapSettings) -> None:
    # A peer's model also answers to its bare name, if nothing else does.
    uses = Counter(model for peer in settings.peers.values() for model in set(peer.models))
    uses.update([*draft.model_by_name(), *settings.selectors])
    for peer_name, peer in settings.peers.items():
        subject = f"peers.{peer_name}"
        for model in peer.models:
            ours = {"url": our_variables(peer.proxy), "served_name": model}
            if peer.api_key:
                ours["api_key"] = our_variables(peer.api_key)
            name, aliases = f"{peer_name}/{model}", [model] if uses[model] == 1 else []
            filters = _filters(name, peer.filters, aliases, partial(draft.note, subject))
            draft.models[name] = ours | filters
        draft.note_dropped(subject, peer.undeclared())


def _add_preloads(draft: Draft, names: list[str]) -> None:
    models = draft.model_by_name()
    for name in names:
        if name in models:
            draft.models[models[name]]["preload"] = True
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


@dataclass(frozen=True)
class _ModelReader:
    """Turns one llama-swap model into one of ours."""

    name: str
    written: UnexpandedModel
    model: SwapModel
    macros: Macros
    fragments: Mapping[str, str]
    env: Mapping[str, str]
    note: _Note

    def convert(self) -> dict[str, Any]:
        """Raises ValueError if the model cannot be converted."""
        model, macros = self.model, self.macros
        command = macros.command(self.written.cmd, {})
        _, words = take_assignments(split_command(command, {}, self.env))
        if not words:
            raise ValueError("it has no cmd")
        own_env = dict(our_variables(item).partition("=")[::2] for item in model.env)
        ours: dict[str, Any] = {
            "name": model.name,
            "description": model.description,
            "env": own_env,
        }
        line = CommandLine(words, {**self.env, **own_env})
        ours |= self._llama_server(line) if self._is_llama(line) else self._other_server(command)
        ours["stop_cmd"] = macros.command(self.written.cmd_stop, self.fragments, remote_home=True)
        ours |= {"unlisted": model.unlisted, "context": model.capabilities.context}
        ours |= _filters(self.name, model.filters, model.aliases, self.note)
        return {key: value for key, value in ours.items() if value}

    def _is_llama(self, line: CommandLine) -> bool:
        """Whether the command runs a llama-server or a fork, with flags that reach it directly."""
        host = urlsplit(self.model.proxy.replace(PORT, "0")).hostname or "localhost"
        is_elsewhere = host not in _USUAL_HOSTS and not Address(host, 0).is_loopback
        # A program in front of a server on another host is what gets there, so it must not run.
        if line.barrier or (is_elsewhere and line.program != line.launcher[0]):
            return False
        if line.names_llama_server:
            return True
        # Only a program that is given a model in llama-server's way is asked for its --help.
        if not has_model(line):
            return False
        if read_help(line):
            return True
        if is_named_so := "llama-server" in line.program.rpartition("/")[2].replace("_", "-"):
            self.note(
                "taken for a llama-server by its name, since it could not be asked; "
                "if it does not take llama-server's flags, give it `engine: other` and `groups`"
            )
        return is_named_so

    def _llama_server(self, line: CommandLine) -> dict[str, Any]:
        if self.model.use_model_name:
            self.note("useModelName is dropped: a llama-server's replies carry the model's name")
        if line.is_written(flags.API_KEY) or line.is_written(flags.API_KEY_FILE):
            self.note("its --api-key no longer guards it; clients are checked against api_keys")
        if line.is_written(flags.PORT) and line.get(flags.PORT) != PORT:
            self.note("it no longer listens on its fixed port; only the proxy reaches it")
        if line.is_written(flags.SLOT_FOLDER):
            self.note("clients can no longer save and restore its slots; the proxy does that")
        return {"cmd": self.macros.command(self.written.cmd, self.fragments)}

    def _other_server(self, command: str) -> dict[str, Any]:
        self.note(
            f"its cards cannot be read from its command, so it claims all; replace {_EVERY_CARD} "
            "with a group of its cards, or write `groups: []` if it uses none"
        )
        health = self.model.check_endpoint
        if health == "none":
            self.note("checkEndpoint: none became `health: /`; set a path that answers 200")
        health = "/" if health == "none" else f"/{health.lstrip('/')}"
        # llama-swap passed the client's key on to the server. The proxy sends only api_key.
        key = re.search(r"""--api-key[ =]['"]*([^\s'"]+)""", command)
        if not key and any("API_KEY" in text for text in (command, *self.model.env)):
            self.note("clients' keys no longer reach it; if it checks one, state that as api_key")
        return {
            "engine": "other",
            "groups": [_EVERY_CARD],
            "cmd": self.macros.command(self.written.cmd, self.fragments, remote_home=True),
            "url": self._url(command),
            "health": None if health == "/health" else health,
            "served_name": our_variables(self.model.use_model_name),
            "api_key": key and key[1],
        }

    def _url(self, command: str) -> str | None:
        """Return where the server is reached, or None if that is ${PORT} on this machine."""
        url = our_variables(self.model.proxy)
        if PORT in url and not any(PORT in text for text in (command, *self.model.env)):
            if not (fixed := re.search(r"port[ =](\d{1,5})\b", command)):
                raise ValueError(f"its cmd has no {PORT}, and its proxy names no other port")
            url = url.replace(PORT, fixed[1])
        address = urlsplit(url.replace(PORT, "0"))
        is_local = address.scheme == "http" and address.hostname in _USUAL_HOSTS
        if is_local and address.netloc.endswith(":8080"):
            self.note("its port is 8080, where the proxy listens unless you set `listen`")
        is_usual = is_local and address.netloc.endswith(":0") and not address.path.strip("/")
        return None if is_usual else url


def _filters(name: str, filters: Filters, aliases: list[str], note: _Note) -> dict[str, Any]:
    """Return the keys `aliases`, `remove`, `defaults` and `overrides`."""
    shared = filters.set_params
    # setParams comes first in llama-swap, so a later `key?` finds its keys set already.
    by_name = {
        alias: {
            key: value
            for key, value in (params or {}).items()
            if not (key.endswith(_IF_MISSING) and (key in shared or key[:-1] in shared))
        }
        for alias, params in filters.set_params_by_id.items()
    }
    own = by_name.pop(name, {})
    names = [alias for alias in dict.fromkeys([*aliases, *by_name]) if alias != name]
    if any(own.keys() - by_name.get(alias, {}).keys() for alias in names):
        note("the setParamsByID of its own name now also apply to its aliases")
    removed = [item.strip() for item in filters.strip_params.split(",") if item.strip()]
    with_fields = {alias: _parameters(by_name.get(alias, {}), note) for alias in names}
    ours = {
        "aliases": with_fields if any(with_fields.values()) else names,
        "remove": [field for field in removed if _may_change(field, note)],
        **_parameters(shared | own, note),
    }
    return {key: value for key, value in ours.items() if value}


def _parameters(params: Mapping[str, Any], note: _Note) -> dict[str, Any]:
    """Return llama-swap's request parameters as `defaults` and `overrides`."""
    ours: dict[str, Any] = {}
    for key, value in params.items():
        field = key.removesuffix(_IF_MISSING)
        if VARIABLE.search(str(value)):
            note(f"the parameter {field} is dropped: request parameters do not expand variables")
        elif _may_change(field, note):
            *parents, last = field.split(".")  # a dot leads into a nested field
            level = ours.setdefault("overrides" if field == key else "defaults", {})
            for parent in parents:
                if not isinstance(level.get(parent), dict):
                    level[parent] = {}
                level = level[parent]
            level[last] = _typed(value)
    return ours


def _may_change(field: str, note: _Note) -> bool:
    if fixed := field.partition(".")[0] in FIXED_FIELDS:
        note(f"the filter on `{field}` is dropped: that field cannot be changed")
    return not fixed


def _typed(value: Any) -> Any:
    """Return a request parameter with its unquoted numbers and truth values as such."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    # To llama-swap, yes and no are text.
    is_typed = isinstance(value, Unquoted) and value.lower() not in ("yes", "no")
    return json_value(value) if is_typed else value
