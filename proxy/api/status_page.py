"""The status page's files. They hold no data, so they need no key."""

from functools import partial
from pathlib import Path

from aiohttp import web

from proxy.api.responses import Access, Route

_FOLDER = Path(__file__).with_name("ui")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def status_page_routes() -> list[Route]:
    files = {f"/ui/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in _TYPES}
    files["/ui"] = files.pop("/ui/index.html")
    return [
        Route("GET", "/ui/", _without_slash, Access.OPEN),
        *(Route("GET", url, partial(_file, path), Access.OPEN) for url, path in files.items()),
    ]


async def _file(path: Path, request: web.Request) -> web.FileResponse:
    content_type = f"{_TYPES[path.suffix]}; charset=utf-8"
    return web.FileResponse(path, headers=_HEADERS | {"Content-Type": content_type})


async def _without_slash(request: web.Request) -> web.Response:
    """Redirect to /ui, on which the page's relative links rely. They work under any prefix."""
    return web.Response(status=302, headers={"Location": "../ui"})
