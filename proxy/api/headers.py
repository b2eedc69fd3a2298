"""Which headers cross the proxy."""

import uuid

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.errors import ApiError

CONVERSATION_ID = "X-Conversation-Id"
PRIORITY = "X-Dealer-Priority"

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_CREDENTIALS = {"authorization", "proxy-authorization", "x-api-key", "api-key", "cookie"}
_ABOUT_THE_BODY = {"content-length", "content-encoding", "accept-encoding", "expect"}
_ABOUT_THE_PAGE = {"host", "origin", "referer", "sec-fetch-site"}
_HANDSHAKE = {f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol")}
# With this header llama-server would generate on after a hang-up, on cards that nobody has booked.
# The proxy makes such streams resumable itself.
_DROPPED_FROM_REQUESTS = {
    *(_HOP_BY_HOP | _CREDENTIALS | _ABOUT_THE_BODY | _ABOUT_THE_PAGE | _HANDSHAKE),
    CONVERSATION_ID.lower(),
}
_DROPPED_FROM_REPLIES = _HOP_BY_HOP | {"content-length", "date", "server", "set-cookie"}
_SIGNATURE = f"1.1 llama-dealer-{uuid.uuid4().hex[:8]}"


def for_backend(request: web.Request, has_url: bool) -> CIMultiDict[str]:
    """Return the headers to send on. A request to a url is signed, so that a loop is noticed."""
    headers = CIMultiDict(
        [
            (name, value if value.isascii() else value.encode(errors="replace").decode())
            for name, value in request.headers.items()
            if name.lower() not in _DROPPED_FROM_REQUESTS
        ]
    )
    if has_url:
        if _SIGNATURE in ",".join(headers.getall("Via", ())):
            raise ApiError(508, "server_error", "a model's url leads back to this proxy")
        headers.add("Via", _SIGNATURE)
    return headers


def for_client(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """Return a reply's headers, without those for CORS: llama-server would allow any origin."""
    return CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in _DROPPED_FROM_REPLIES
            and not lower.startswith("access-control-")
        ]
    )
