"""What particular clients need, above all to learn of a failure once a 200 has gone out.

A special case in what a client is sent belongs here, with the client's name.
"""

import contextlib
import re
import socket
import struct
from typing import Any

import orjson
from aiohttp import HttpVersion10, web

from proxy.api.access import is_own_page
from proxy.api.responses import data_event
from proxy.api.routing import CHAT, MESSAGES, RESPONSES, Call
from proxy.catalog.models import SLASH_SUBSTITUTE
from proxy.config.schema import Timeouts
from proxy.errors import ApiError
from proxy.records import Outcome

_DONE = b"data: [DONE]\n\n"
_OVERFLOW = "exceed_context_size_error"
_LOGGED_ERROR = re.compile(r"[\d.]+ E (.+)")  # "0.00.754.360 E gguf_init: invalid magic"
_SET_BY_REVERSE_PROXIES = ("X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Forwarded", "Via")


class BackendReplyError(ApiError):
    """A backend's own error, whose status came too late to pass on. It may quote the prompt."""

    def __init__(self, status: int, body: bytes) -> None:
        kind, text = "server_error", re.sub(r"\s+", " ", body[:500].decode(errors="replace"))
        message = f"the backend answered {status}: {text}"
        with contextlib.suppress(orjson.JSONDecodeError):
            match orjson.loads(body):
                case {"error": {"type": str(own_kind), "message": str(own_message)}}:
                    kind, message = own_kind, own_message
        status = status if status >= 400 else 502
        super().__init__(status, kind, message, outcome=outcome_of_status(status))
        self.summary = summarize_error(status, body)


def summarize_error(status: int, body: bytes) -> str:
    """Return a backend's error in the proxy's own words, which cannot quote the prompt."""
    with contextlib.suppress(orjson.JSONDecodeError):
        match orjson.loads(body):
            case {"error": {"n_prompt_tokens": int(tokens), "n_ctx": int(context)}}:
                return f"the prompt has {tokens} tokens, and the context holds {context}"
    return f"the backend answered {status}; the client got its message"


def outcome_of_status(status: int) -> Outcome:
    if status < 400:
        return Outcome.OK
    return Outcome.CLIENT_ERROR if status < 500 else Outcome.BACKEND_ERROR


def came_through_reverse_proxy(request: web.Request) -> bool:
    # Unless it is told otherwise, nginx adds no header but speaks HTTP/1.0.
    return request.version == HttpVersion10 or any(
        name in request.headers for name in _SET_BY_REVERSE_PROXIES
    )


def longest_wait_for_status(request: web.Request, timeouts: Timeouts) -> float:
    """Return how long the client can be left without a status line."""
    if came_through_reverse_proxy(request):
        return min(timeouts.hold_status, timeouts.hold_status_proxied)
    return timeouts.hold_status


def takes_interim_responses(request: web.Request) -> bool:
    """Return whether `102 Processing` keeps this client waiting with the status still open.

    That holds for OpenAI's and Anthropic's Python and JavaScript SDKs, which name their language in
    a header. Python's http.client, and so `requests`, would take a 102 for the answer.
    """
    is_sdk = request.headers.get("X-Stainless-Lang") in ("python", "js")
    return is_sdk and not came_through_reverse_proxy(request)


def set_reset_on_close(request: web.Request, resets: bool) -> None:
    """Make a close of the connection a TCP reset, or an orderly one again.

    In HTTP/1.0, which nginx speaks by default, an orderly close says that the reply is complete.
    """
    if request.transport and not request.transport.is_closing():
        sock = request.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def is_chat_page(request: web.Request) -> bool:
    """Return whether a request in the router's dialect comes from llama.cpp's chat page.

    Over plain HTTP to another machine, a browser's GET names its page only in the Referer.
    """
    referring_host = request.headers.get("Referer", "").partition("://")[2].partition("/")[0]
    return is_own_page(request) or referring_host == request.headers.get("Host")


def name_for_chat_page(name: str) -> str:
    """Return a name that the chat page keeps whole. It would cut hf.co/org/name down to `name`."""
    first, slash, rest = name.partition("/")
    return first + slash + rest.replace("/", SLASH_SUBSTITUTE)


def entry_for_chat_page(entry: dict[str, Any]) -> dict[str, Any]:
    """Return an entry of the model list under that name. The real one still works in a link."""
    if (name := name_for_chat_page(entry["id"])) == entry["id"]:
        return entry
    return entry | {"id": name, "aliases": [entry["id"], *entry["aliases"]]}


def in_one_line(message: str) -> str:
    """Shorten a failed load's message for the chat page, which runs lines together.

    Of its indented log lines this keeps the first error, which the others follow from, or else the
    last line. Advice, which is not indented, stays.
    """
    summary, *rest = message.split("\n")
    if not (log_lines := [line.strip() for line in rest if line.startswith(" ")]):
        return " ".join([summary, *rest])
    errors = (match[1] for line in log_lines if (match := _LOGGED_ERROR.match(line)))
    advice = (line for line in rest if not line.startswith(" "))
    return ". ".join([f"{summary}: {next(errors, log_lines[-1])}", *advice])


def opening_event(call: Call) -> bytes:
    """Return the event with which a stream to llama.cpp's chat page begins.

    The page goes on with the first model that a reply names. Without this event, that would be the
    server's own name for it, which may be an unknown model here, or another one.
    """
    if call.chat_page_name is None:
        return b""
    chunk = {"object": "chat.completion.chunk", "model": call.chat_page_name, "choices": []}
    return data_event(chunk)


def shows_status_events(request: web.Request, call: Call) -> bool:
    """Return whether this is a chat in Open WebUI, whose set-up sends an empty task with those."""
    return call.streams and call.generates == CHAT and request.headers.get("X-Dealer-Task") == ""


def status_event(description: str, is_over: bool = False) -> bytes:
    """Return a line that Open WebUI shows above the answer, and hides again once it is over.

    The empty choice is for users of Open WebUI's own API, who get this chunk as it is.
    """
    status = {"description": description, "done": is_over, "hidden": is_over}
    choice = {"index": 0, "delta": {}, "finish_reason": None}
    chunk = {"object": "chat.completion.chunk", "choices": [choice]}
    return data_event(chunk | {"event": {"type": "status", "data": status}})


def failure_events(call: Call, error: ApiError, user_agent: str) -> bytes:
    """Return the events that end a stream as a failure, in the client's dialect."""
    detail = error.detail()
    if call.generates in (MESSAGES, RESPONSES):
        # The anthropic SDK ignores an error that is not also named in the event line.
        event = {"type": "error", "message": str(error), "error": detail}
        return b"event: error\n" + data_event(event)
    if error.kind == _OVERFLOW and user_agent.startswith("opencode"):
        # Only in this form does OpenCode compact the conversation and go on.
        wrapped = {"type": "error", "error": {**detail, "code": "context_length_exceeded"}}
        detail["message"] = orjson.dumps(wrapped).decode()
    ending = b"" if call.generates in ("/completion", "/infill") else _DONE
    return _error_as_content(call, str(error)) + data_event({"error": detail}) + ending


def after_backend_error(call: Call, message: str) -> bytes:
    """Return what has to follow an error event of the backend's own."""
    shown = _error_as_content(call, message)
    return shown + _DONE if shown else b""


def _error_as_content(call: Call, message: str) -> bytes:
    """Return the error as part of the answer, since llama.cpp's chat page shows no error events."""
    if call.chat_page_name is None:
        return b""
    delta = {"content": f"\n\n[Error: {in_one_line(message)}]"}
    choice = {"index": 0, "delta": delta, "finish_reason": None}
    return data_event({"object": "chat.completion.chunk", "choices": [choice]})
