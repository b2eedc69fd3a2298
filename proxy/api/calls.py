"""What a request asks for: its model, and the body that the backend is to get."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from proxy.api.bodies import parse_object
from proxy.catalog.models import Model, Target
from proxy.config.schema import Parameters
from proxy.errors import bad_request

_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)
_MODEL_PART = (
    rb"\r\n(?:[^\r\n]+\r\n){0,8}?"
    rb'(?i:content-disposition:) *form-data; *name="?model"?\r\n(?:[^\r\n]+\r\n){0,8}\r\n'
    rb"([^\r\n]*)\r\n"
)


@dataclass(slots=True)
class Call:
    model: Model
    route: str  # never the client's own text, since it is logged
    path: str  # at the backend, with the query, percent-encoded
    body: bytes
    content_type: str | None = None  # None keeps the client's
    streams: bool = False
    is_llama_ui: bool = False
    conversation: Hashable = None
    asked_as: str | None = None  # the client's name for the model, if the reply has another


def routed_call(request: web.Request, body: bytes, choose: Callable[[str], Target]) -> Call:
    assert request.match_info.route.resource
    route = request.match_info.route.resource.canonical
    content_type = request.headers.get("Content-Type", "")
    if content_type[:19].lower() == "multipart/form-data":
        model, body = _form(content_type, body, choose)
        return Call(model, route, request.rel_url.raw_path_qs, body)

    fields = parse_object(body)
    name = fields.get("model")
    if not isinstance(name, str) or not name:
        raise bad_request('the body needs a "model"; GET /v1/models lists them')
    target = choose(name)
    model = target.model
    served = model.settings.served_name or model.name
    if target.parameters or name != served:
        _apply(target.parameters, fields)
        try:
            body = orjson.dumps(fields | {"model": served})
        except orjson.JSONEncodeError as error:
            raise bad_request(f"the body is nested too deeply: {error}") from None
    return Call(
        model,
        route,
        request.rel_url.raw_path_qs,
        body,
        "application/json",  # curl -d says form data, and llama-server limits that to 8 kB
        streams=fields.get("stream") is True,
        is_llama_ui=fields.get("return_progress") is True,
        asked_as=name if name != served else None,
        conversation=_conversation(request, fields) if model.settings.replicas > 1 else None,
    )


def _form(content_type: str, body: bytes, choose: Callable[[str], Target]) -> tuple[Model, bytes]:
    """Finds the one field that matters, and leaves every other byte as it is."""
    boundary = _BOUNDARY.search(content_type)
    delimiter = boundary and re.escape(b"--" + boundary[1].encode(errors="surrogateescape"))
    part = delimiter and re.search(delimiter + _MODEL_PART, body)
    if not part:
        raise bad_request('the form needs a "model" field; GET /v1/models lists them')
    model = choose(part[1].decode(errors="replace")).model
    served = (model.settings.served_name or model.name).encode()
    if served != part[1]:
        body = b"".join((body[: part.start(1)], served, body[part.end(1) :]))
    return model, body


def _apply(layers: tuple[Parameters, ...], fields: dict[str, Any]) -> None:
    """Later layers win."""
    for layer in layers:
        for dotted in layer.remove:
            *parents, last = dotted.split(".")
            holder: Any = fields
            for key in parents:
                holder = holder.get(key) if isinstance(holder, dict) else None
            if isinstance(holder, dict):
                holder.pop(last, None)
    for layer in reversed(layers):
        _merge(fields, layer.defaults, overwrite=False)
    for layer in layers:
        _merge(fields, layer.overrides, overwrite=True)


def _merge(fields: dict[str, Any], settings: dict[str, Any], overwrite: bool) -> None:
    for key, value in settings.items():
        if not overwrite and fields.get(key) is not None and not isinstance(fields[key], dict):
            continue
        if isinstance(value, dict):
            if not isinstance(fields.get(key), dict):
                fields[key] = {}
            _merge(fields[key], value, overwrite)
        elif overwrite or fields.get(key) is None:
            fields[key] = value


def _conversation(request: web.Request, fields: dict[str, Any]) -> Hashable:
    """The same for every turn of a conversation: the client's own id, or else how it opens."""
    if session := request.headers.get("x-session-id"):
        return hash(session)
    messages = fields.get("messages") or fields.get("input")
    if not isinstance(messages, list):
        prompt = fields.get("prompt")
        return hash(prompt[:4096]) if isinstance(prompt, str) else None
    roles = [m.get("role") if isinstance(m, dict) else None for m in messages[:8]]
    if "user" not in roles:
        return None
    try:
        return hash(orjson.dumps(messages[: roles.index("user") + 1]))
    except orjson.JSONEncodeError:
        return None
