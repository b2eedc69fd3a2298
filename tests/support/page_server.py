"""A stand-in for a llama-server with no model: hashed names, folders and gzip only.

It logs its start to `starts`, next to the file of paths and texts that PAGE_FILES names.
"""

import gzip
import json
import mimetypes
import os
import sys
from pathlib import Path

from aiohttp import web


async def answer(request):
    if request.path in ("/health", "/props"):
        return web.json_response({"status": "ok"})
    files = json.loads(Path(os.environ["PAGE_FILES"]).read_text())
    if request.path not in files:
        raise web.HTTPNotFound
    if "gzip" not in request.headers.get("Accept-Encoding", ""):
        raise web.HTTPUnsupportedMediaType
    return web.Response(
        body=gzip.compress(files[request.path].encode()),
        content_type=mimetypes.guess_type(request.path)[0] or "text/html",
        headers={"Content-Encoding": "gzip", "Access-Control-Allow-Origin": "*"},
    )


if __name__ == "__main__" and "--host" in sys.argv:
    start = {"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)}
    with Path(os.environ["PAGE_FILES"]).with_name("starts").open("a") as log:
        log.write(json.dumps(start) + "\n")
    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    web.run_app(application, path=sys.argv[sys.argv.index("--host") + 1], print=None)
