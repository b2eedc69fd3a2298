"""One llama-swap model, as one of ours."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from proxy.config.document import json_value
from proxy.config.schema import FIXED_FIELDS
from proxy.config.shell import PORT, split_command, take_assignments
from proxy.config.values import Address
from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.tools.importers.swap_file import Filters, SwapModel, UnexpandedModel, Unquoted
from proxy.tools.importers.swap_macros import VARIABLE, Macros, our_variables

EVERY_CARD = "every-card"
Note = Callable[[str], None]


def convert_model(
    name: str,
    written: UnexpandedModel,
    model: SwapModel,
    macros: Macros,
    fragments: Mapping[str, str],
    note: Note,
) -> dict[str, Any]:
    """Raises ValueError if the model cannot be converted."""
    flat = macros.command(written.cmd, {})
    _, words = take_assignments(split_command(flat, {}))
    if not words:
        raise ValueError("it has no cmd")
    line = CommandLine(words, {})
    address = urlsplit(model.proxy.replace(PORT, "0"))
    host = address.hostname or "localhost"
    ours: dict[str, Any] = {"name": model.name, "description": model.description}
    ours["env"] = dict(our_variables(item).partition("=")[::2] for item in model.env)

    if flags.is_llama_server(line.launcher[-1]) and not line.barrier:
        ours["cmd"] = macros.command(written.cmd, fragments)
        if model.use_model_name:
            note("useModelName is dropped: a llama-server's replies carry the model's own name")
        if "--api-key" in words or "--api-key-file" in words:
            note("its --api-key no longer guards it; clients are checked against api_keys")
    elif host == "0.0.0.0" or Address(host, 0).is_loopback:
        ours |= {"engine": "other", "groups": [EVERY_CARD]}
        ours["cmd"] = macros.command(written.cmd, fragments, remote_home=True)
        note(
            f"its cards cannot be read from its command, so it claims all; replace {EVERY_CARD} "
            "with a group of its cards, or write `groups: []` if it uses none"
        )
        if address.path.strip("/"):
            note("the path in its proxy is dropped")
        stated = None if PORT in flat else re.search(r"port[ =](\d{1,5})\b", flat)
        port = int(stated[1]) if stated and address.port == 0 else address.port
        if port != 0:
            _free_port(ours, macros.command(written.cmd, {}, remote_home=True), port, note)
        ours |= _foreign_server(model, flat, note)
    else:
        ours |= {"env": {}, "url": our_variables(model.proxy), **_foreign_server(model, flat, note)}
        note("its proxy is on another host, so it became a url; start that server yourself")

    if written.cmd_stop and "url" not in ours:
        stop = macros.command(written.cmd_stop, fragments, remote_home=True)
        if "${PID}" in macros.command(written.cmd_stop, {}):
            note("cmdStop is dropped, since there is no ${PID}; the process gets SIGTERM")
        else:
            ours["stop_cmd"] = stop
    ours |= {"unlisted": model.unlisted, "context": model.capabilities.context}
    ours |= convert_filters(name, model.filters, model.aliases, note)
    return {key: value for key, value in ours.items() if value}


def _free_port(ours: dict[str, Any], command: str, port: int | None, note: Note) -> None:
    # In `-p 8000:8000 --port 8000`, only the first is the host's.
    number = rf"{port or 80}(?![\w.])"
    patterns = (
        rf"((?:-p|--publish|-L)[ =](?:[\d.]+:)?){number}(?=:)",
        rf"((?i:port)[ =]|(?<!\S)-p |[\d.]:){number}",
    )
    for pattern in patterns:
        changed, count = re.subn(pattern, lambda match: match[1] + PORT, command, count=1)
        if count:
            ours["cmd"] = changed
            note(f"its fixed port became {PORT}")
            return
    named = [k for k, value in ours["env"].items() if value == str(port) and "PORT" in k.upper()]
    ours["env"] |= dict.fromkeys(named or ["PORT"], PORT)
    if not named:
        note("its fixed port is not in its command; make the server listen on the variable PORT")


def _foreign_server(model: SwapModel, command: str, note: Note) -> dict[str, str]:
    health = "" if model.check_endpoint == "/health" else model.check_endpoint
    if health == "none":
        note("checkEndpoint: none became `health: /`; set a path that answers 200")
    # llama-swap passed the client's key on. Ours keeps that to itself.
    key = re.search(r"""--api-key[ =]['"]*([^\s'"]+)""", command)
    return {
        "health": "/" if health == "none" else health and f"/{health.lstrip('/')}",
        "served_name": our_variables(model.use_model_name),
        "api_key": key[1] if key else "",
    }


def convert_filters(name: str, filters: Filters, aliases: list[str], note: Note) -> dict[str, Any]:
    by_name = {key: _fields(value or {}, note) for key, value in filters.set_params_by_id.items()}
    own = by_name.pop(name, {})
    names = [alias for alias in dict.fromkeys([*aliases, *by_name]) if alias != name]
    if any(own.keys() - by_name.get(alias, {}).keys() for alias in names):
        note("the setParamsByID of its own name now also apply to its aliases")
    removed = [item.strip() for item in filters.strip_params.split(",") if item.strip()]
    with_fields = {n: {"overrides": by_name[n]} if by_name.get(n) else {} for n in names}
    ours = {
        "aliases": with_fields if any(with_fields.values()) else names,
        "remove": [field for field in removed if _may_change(field, note)],
        "overrides": _fields(filters.set_params, note) | own,
    }
    return {key: value for key, value in ours.items() if value}


def _fields(params: Mapping[str, Any], note: Note) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in params.items():
        if VARIABLE.search(str(value)):
            note(f"the parameter {key} is dropped: request parameters do not expand variables")
        elif _may_change(key, note):
            *parents, last = key.split(".")  # a dot leads into a nested field
            level = fields
            for parent in parents:
                if not isinstance(level.get(parent), dict):
                    level[parent] = {}
                level = level[parent]
            level[last] = _typed(value)
    return fields


def _may_change(field: str, note: Note) -> bool:
    if fixed := field.partition(".")[0] in FIXED_FIELDS:
        note(f"the filter on `{field}` is dropped: that field cannot be changed")
    return not fixed


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    # To llama-swap, yes and no are text.
    is_typed = isinstance(value, Unquoted) and value.lower() not in ("yes", "no")
    return json_value(value) if is_typed else value
