"""Who may use the proxy: keys and their roles, web origins and host names."""

import hmac
import ipaddress
import socket
from functools import lru_cache

from aiohttp import web

from proxy.api.responses import Access
from proxy.config.schema import ApiKey, Config
from proxy.errors import ApiError, forbidden

KEY = web.RequestKey("api_key", ApiKey)  # absent where no key was needed

# Desktop apps send these origins. No web page can.
_APP_ORIGINS = (
    "app://",
    "file://",
    "tauri://",
    "capacitor://",
    "vscode-webview://",
    "vscode-file://",
)
_TAURI_ORIGINS = ("http://tauri.localhost", "https://tauri.localhost")
_LONGEST_USER_AGENT = 60


def check_access(request: web.Request, access: Access, config: Config) -> None:
    """Raise ApiError unless the request may use a route of this kind, and note its KEY."""
    if request.path != "/health":
        _check_host(request, config)
    _check_origin(request, config, is_open=access is Access.OPEN)
    if config.api_keys and access is not Access.OPEN and request.method != "OPTIONS":
        request[KEY] = _find_key(request, config.api_keys)
        if access is Access.ADMIN and is_guest(request):
            raise forbidden("this key may only list models and ask them (its role is `use`)")


def is_guest(request: web.Request) -> bool:
    return KEY in request and request[KEY].role == "use"


def describe_client(request: web.Request) -> str:
    """Return the name of the request's key, or else its user agent and address."""
    if (key := request.get(KEY)) and key.name:
        return str(key.name)
    agent = request.headers.get("User-Agent", "")[:_LONGEST_USER_AGENT]
    return f"{agent if agent.isprintable() else ''} {request.remote}".strip()


def preflight_response(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", "*"),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def add_cors_headers(request: web.Request, response: web.StreamResponse, config: Config) -> None:
    origin = request.headers.get("Origin")
    if origin and _is_allowed(origin, config):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Should-Retry"
        response.headers.add("Vary", "Origin")


def _find_key(request: web.Request, keys: list[ApiKey]) -> ApiKey:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (
        token.strip() if scheme.lower() == "bearer" else "",
        request.headers.get("x-api-key", ""),
    )
    matches = [
        key
        for key in keys
        for offer in offered
        if hmac.compare_digest(key.key.encode(), offer.encode(errors="surrogateescape"))
    ]
    if not matches:
        what = "the API key is wrong" if any(offered) else "an API key is required"
        message = f"401 Unauthorized: {what}; send one as a Bearer token or in x-api-key"
        raise ApiError(401, "authentication_error", message, {"WWW-Authenticate": "Bearer"})
    return matches[0]


def _check_host(request: web.Request, config: Config) -> None:
    """Refuse a page that has rebound its own DNS name to this machine: it still sends that name."""
    if config.api_keys and not config.allowed_hosts:
        return  # such a page has no key
    name = _host_name(request.headers.get("Host", "localhost"))
    if not (
        _is_local(name) or any(h == "*" or _host_name(h) == name for h in config.allowed_hosts)
    ):
        raise forbidden(f"the host name {name[:200]!r} is not known here; add it to allowed_hosts")


def _check_origin(request: web.Request, config: Config, is_open: bool) -> None:
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    if origin is None:
        # Browsers send no Origin for images, scripts and links. A link to a page is fine.
        if site in ("cross-site", "same-site") and not is_open:
            raise forbidden("a page on another site cannot use this")
    elif not (is_own_page(request) or _is_allowed(origin, config)):
        raise forbidden(f"the origin {origin[:200]!r} may not use this; add it to allowed_origins")


def is_own_page(request: web.Request) -> bool:
    """Return whether a page that the proxy serves has sent the request."""
    headers = request.headers
    origin_host = headers.get("Origin", "").partition("://")[2]
    return headers.get("Sec-Fetch-Site") == "same-origin" or origin_host == headers.get("Host")


def _is_allowed(origin: str, config: Config) -> bool:
    if origin.startswith(_APP_ORIGINS) or origin in _TAURI_ORIGINS:
        return True
    return any(o == "*" or o.rstrip("/").lower() == origin for o in config.allowed_origins)


@lru_cache(maxsize=64)
def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


@lru_cache(maxsize=64)
def _is_local(name: str) -> bool:
    """Return whether no outsider can own this host name."""
    own = socket.gethostname().lower().partition(".")[0]
    containers = ("host.docker.internal", "host.containers.internal")
    if name in ("localhost", own, f"{own}.local", *containers) or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
