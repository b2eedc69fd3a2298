"""Works out what a request asks for: its model, its priority, and what the backend is to get."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from proxy.api.access import KEY, describe_client, is_guest, is_own_page
from proxy.api.bodies import parse_object
from proxy.api.headers import PRIORITY
from proxy.catalog.models import Model, Target
from proxy.config.schema import Parameters
from proxy.errors import bad_request
from proxy.records import Priority, Reason

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
# The routes that generate text in a slot, each with the name that stands for all its spellings.
GENERATING_ROUTES = {
    CHAT: CHAT,
    "/chat/completions": CHAT,
    MESSAGES: MESSAGES,
    RESPONSES: RESPONSES,
    "/responses": RESPONSES,
    "/v1/completions": "/v1/completions",
    "/completion": "/completion",
    "/completions": "/completion",
    "/infill": "/infill",
}
_TAKE_LISTS = ("/completion", "/v1/completions")

Choose = Callable[[str | None], Target]

# As in llama-swap, these prefixes only lead to the proxy, and the backend gets the rest.
_ROUTING_PREFIX = re.compile(r"^/(?:v|audioapi)(?=/)")
_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)
_MODEL_PART = (
    rb"\r\n(?:[^\r\n]+\r\n){0,8}?"  # other headers of the part
    rb'(?i:content-disposition:) *form-data; *name="?model"?\r\n'
    rb"(?:[^\r\n]+\r\n){0,8}\r\n"  # further headers, and the empty line
    rb"([^\r\n]*)\r\n"  # the value
)
_PLAIN_NAME = re.compile(r"[\w./:@+-]{1,80}")


@dataclass(slots=True)
class Call:
    """A request as the backend is to get it, with what the proxy needs to know of it."""

    model: Model
    client: str
    priority: Priority
    route: str  # for the log, so never free text of the client's
    path: str  # at the backend, with the query, percent-encoded
    body: bytes
    generates: str | None = None  # its value in GENERATING_ROUTES
    fields: dict[str, Any] | None = None  # the parsed body, until the KV cache has hashed it
    sent_body: bytes | None = None  # the client's own, until it has been captured
    content_type: str | None = None  # None keeps the client's
    streams: bool = False
    prompts: int = 1  # a completion may have a list of them, and has an answer for each
    takes_slot: bool = False
    answers_in_json: bool = True  # False where the reply may be audio, or anything else
    chat_page_name: str | None = None  # the model's name in llama.cpp's chat page, if that asks


def routed_call(request: web.Request, body: bytes, choose: Choose, answers_in_json: bool) -> Call:
    """Return the call for a request that names its model in its body or its query."""
    content_type = request.headers.get("Content-Type", "")
    route = _ROUTING_PREFIX.sub("", request.path)
    if content_type.lower().startswith("multipart/form-data"):
        if route in GENERATING_ROUTES:  # a form would get past the slots and `overrides`
            raise bad_request(f"{request.path} takes JSON, not a form")
        target, body = _route_form(content_type, body, request.query.get("model"), choose)
        return plain_call(request, target, route, body, answers_in_json)

    fields = parse_object(body)
    name = fields.get("model") or request.query.get("model")
    if not isinstance(name, str | None):
        raise bad_request('"model" must be a name; GET /v1/models lists them')
    target = choose(name)
    served = target.model.served_name
    if target.parameters or fields.get("model") != served:
        fields, body = _rewritten(body, target.parameters, served)
    call = plain_call(request, target, route, body, answers_in_json, fields)
    call.content_type = "application/json"  # curl -d says form data, which llama-server limits
    if call.generates == CHAT and fields.get("return_progress") and is_own_page(request):
        call.chat_page_name = name or target.model.name
        call.priority = priority_of(request, target, usual=Priority.HIGH)
    return call


def plain_call(
    request: web.Request,
    target: Target,
    route: str,
    body: bytes,
    answers_in_json: bool,
    fields: dict[str, Any] | None = None,
) -> Call:
    """Return the call that sends this body to a route of the backend, with the request's query."""
    generates = GENERATING_ROUTES.get(route) if fields is not None else None
    return Call(
        target.model,
        describe_client(request),
        priority_of(request, target),
        loggable(route),
        backend_path(request, route),
        body,
        generates=generates,
        takes_slot=generates is not None,
        fields=fields,
        prompts=_count_prompts(fields) if fields and generates in _TAKE_LISTS else 1,
        streams=fields is not None and fields.get("stream") is True,
        answers_in_json=answers_in_json,
    )


def _count_prompts(fields: dict[str, Any]) -> int:
    """Return the number of prompts. A list that has a token in it is a single one."""
    prompt = fields.get("prompt")
    return len(prompt) if isinstance(prompt, list) and int not in map(type, prompt) else 1


def backend_path(request: web.Request, route: str) -> str:
    url = request.rel_url
    return (
        url.raw_path_qs if route == url.path else url.with_path(route, keep_query=True).raw_path_qs
    )


def loggable(name: str) -> str:
    """Return a client's path or model name if it looks like one. Free text could be a prompt."""
    return name if _PLAIN_NAME.fullmatch(name) else "(not shown)"


def priority_of(
    request: web.Request, target: Target, usual: Priority = Priority.NORMAL
) -> Priority:
    """Return the header's priority, else the alias's or model's, else the key's, else `usual`."""
    key, asked = request.get(KEY), request.headers.get(PRIORITY, "").strip()
    if asked and asked.upper() not in Priority.__members__:
        raise bad_request("X-Dealer-Priority must be low, normal or high")
    stated = (
        Priority[asked.upper()] if asked else None,
        Priority.LOW if request.headers.get("X-Dealer-Task") else None,
        target.priority,
        key.priority if key and "priority" in key.model_fields_set else None,
    )
    priority = next((priority for priority in stated if priority is not None), usual)
    return min(priority, key.priority) if key and is_guest(request) else priority


def reason_for_load(request: web.Request, has_failed: bool) -> Reason:
    """Return how a request to /models/load counts.

    A load by hand ends the back-off after a failure. A guest's must not, or it could evict working
    models for a broken one without a pause.
    """
    return Reason.PRELOAD if has_failed and is_guest(request) else Reason.MANUAL


def _route_form(
    content_type: str, body: bytes, name_in_query: str | None, choose: Choose
) -> tuple[Target, bytes]:
    """Find and rename a form's `model` field, and leave every other byte as it is."""
    boundary = _BOUNDARY.search(content_type)
    delimiter = boundary and re.escape(b"--" + boundary[1].encode(errors="surrogateescape"))
    part = delimiter and re.search(delimiter + _MODEL_PART, body)
    if not part:
        return choose(name_in_query), body
    target = choose(part[1].decode(errors="replace"))
    served = target.model.served_name.encode()
    if served != part[1]:
        body = b"".join((body[: part.start(1)], served, body[part.end(1) :]))
    return target, body


def _rewritten(
    body: bytes, parameters: tuple[Parameters, ...], name: str
) -> tuple[dict[str, Any], bytes]:
    """Return the fields and the body with the parameters applied and the model renamed.

    This uses the standard library, since orjson would turn integers beyond 64 bits into floats.
    """
    try:
        fields = json.loads(body)
        _apply(parameters, fields)
        fields["model"] = name
        return fields, json.dumps(fields, separators=(",", ":")).encode()
    except RecursionError:
        raise bad_request("the body is nested too deeply") from None


def _apply(layers: tuple[Parameters, ...], fields: dict[str, Any]) -> None:
    """Apply `remove`, then `defaults`, then `overrides`. In each, a later layer wins."""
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
