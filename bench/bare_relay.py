"""The least relay that aiohttp's public interface allows: `bare_relay.py PORT BACKEND_SOCKET`.

Like llama-dealer, it runs on uvloop and opens a Unix connection for each request. It does nothing
else, so the difference between the two is llama-dealer's own work.
"""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def application(backend: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(backend, force_close=True))

    async def relay(request: web.Request) -> web.StreamResponse:
        url, body = f"http://localhost{request.path}", await request.read()
        async with session.request(request.method, url, data=body) as answer:
            reply = {"status": answer.status, "headers": {"Content-Type": answer.content_type}}
            if answer.content_length is not None:
                return web.Response(body=await answer.read(), **reply)
            stream = web.StreamResponse(**reply)
            await stream.prepare(request)
            while chunk := await answer.content.readany():
                await stream.write(chunk)
            return stream

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    app.on_cleanup.append(lambda _: session.close())
    return app


if __name__ == "__main__":
    port, app = int(sys.argv[1]), application(sys.argv[2])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())
