"""The routes that lead to a backend: by the model that a request names, or under /upstream."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from proxy.api import compat, headers
from proxy.api.access import KEY
from proxy.api.bodies import BodyReader, parse_object
from proxy.api.exchange import Exchange
from proxy.api.relay import Relay
from proxy.api.responses import Access, Route, json_response
from proxy.api.routing import (
    GENERATING_ROUTES,
    Call,
    backend_path,
    plain_call,
    routed_call,
)
from proxy.api.wait_status import WaitStatusExchange
from proxy.api.websocket import WebSocketExchange, is_websocket
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Catalog, Model
from proxy.errors import ApiError, BackendError, backend_failed, bad_request, forbidden
from proxy.llama.client import CONNECTION_ERRORS

# A POST to any of these goes to the model that it names, and loads it.
_JSON_ROUTES = (
    *GENERATING_ROUTES,
    *("/v1/embeddings", "/embeddings", "/embedding"),
    *("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"),
    *("/tokenize", "/detokenize", "/apply-template", "/v1/systemone"),
    *("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"),
    *("/v1/responses/input_tokens", "/responses/input_tokens", "/v1/messages/count_tokens"),
    *("/v/chat/completions", "/v/completions", "/v/responses", "/v/messages"),
    *("/v/messages/count_tokens", "/v/embeddings", "/v/rerank", "/v/reranking"),
    *(r"/v1/images/{rest:[\w-]+}", "/sdapi/v1/txt2img", "/sdapi/v1/img2img"),
)
_AUDIO_ROUTES = (
    *(r"/v1/audio/{rest:[\w-]+}", r"/audio/{rest:[\w-]+}"),
    *("/tts", "/audioapi/v1/tasks/run"),
)
# A GET of these goes to the model in its query, and only while that is loaded.
_GET_ROUTES = (
    *("/v1/audio/voices", "/lora-adapters"),
    "/sdapi/v1/{list:loras|samplers|schedulers|sd-models|upscalers}",
)
# The other routes of an image server set its options, and show or stop anybody's picture.
_OTHER_IMAGE_ROUTES = r"/sdapi/v1/{rest:[\w-]+}"
# Vertex AI's route, whose body names other routes of llama-server. `overrides` miss those.
_PREDICT = "/predict"
# llama-server's routes that run shell commands, read files, or fetch any address for their caller.
_TOOL_ROUTES = {"tools", "cors-proxy"}
_SLOT_FILES = "slot files belong to the proxy, which saves and restores conversations by itself"


class InferenceRoutes:
    """Turns a request into a call for the relay, or passes a GET to a loaded backend."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        relay: Relay,
        bodies: BodyReader,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._relay = relay
        self._bodies = bodies

    def routes(self) -> list[Route]:
        routed = partial(routed_call, choose=self._dispatcher.choose)
        in_json = partial(self._post, make_call=partial(routed, answers_in_json=True))
        in_audio = partial(self._post, make_call=partial(routed, answers_in_json=False))
        return [
            *(Route("POST", path, in_json, Access.USE) for path in _JSON_ROUTES),
            *(Route("POST", path, in_audio, Access.USE) for path in _AUDIO_ROUTES),
            *(Route("GET", path, self.get_by_query, Access.USE) for path in _GET_ROUTES),
            Route("POST", "/v1/chat/completions/control", self._control, Access.USE),
            Route("GET", "/v1/realtime", self._realtime, Access.USE),
            Route("POST", _OTHER_IMAGE_ROUTES, in_json),
            Route("GET", _OTHER_IMAGE_ROUTES, self.get_by_query),
            Route("POST", _PREDICT, in_json),
            Route("POST", "/props", in_json),
            Route("GET", "/slots", self.get_by_query),
            Route("POST", "/slots/{slot}", _refuse_slot_files),
            Route("POST", "/lora-adapters", self._post_by_query),
            *(Route("*", f"/{name}", _refuse_tools, Access.USE) for name in _TOOL_ROUTES),
            Route("*", "/upstream/{rest:.+}", self._upstream),
        ]

    async def get_by_query(self, request: web.Request) -> web.StreamResponse:
        model = self._dispatcher.choose(request.query.get("model")).model
        url = request.rel_url.update_query(model=model.served_name, autoload="false")
        return await self._get(request, model, url.raw_path_qs)

    async def _post(
        self, request: web.Request, make_call: Callable[[web.Request, bytes], Call]
    ) -> web.StreamResponse:
        body = await self._bodies.read(request)
        size = len(body)
        try:
            call = make_call(request, body)
            if call.route == _PREDICT:
                _check_predict(call.fields or {})
            call.sent_body = body
            del body  # a rewritten body must not be held twice while its request waits
            kind = WaitStatusExchange if compat.shows_status_events(request, call) else Exchange
            return await self._relay.serve(request, call, kind)
        finally:
            self._bodies.release(size)

    async def _post_by_query(self, request: web.Request) -> web.StreamResponse:
        """Serve a route whose body is a list, and so has no place for a model's name."""
        target = self._dispatcher.choose(request.query.get("model"))
        return await self._post(
            request, lambda _, body: plain_call(request, target, request.path, body, True)
        )

    async def _control(self, request: web.Request) -> web.Response:
        """Steer a reply in progress. In the queue, this could wait for that very reply."""
        fields = await self._bodies.read_object(request)
        name = fields.get("model")
        answer: object = {"success": False, "message": "no such reply is in progress"}
        for target in self._catalog().resolve(name if isinstance(name, str) else None):
            sent = fields | {"model": target.model.served_name}
            for backend in self._dispatcher.ready_backends(target.model.name):
                try:
                    async with asyncio.timeout(self._catalog().config.timeouts.stall):
                        answer = await backend.client.call(request.path, sent)
                except (BackendError, TimeoutError) as error:
                    raise bad_request(f"{target.model.name}: {str(error) or 'timed out'}") from None
                if isinstance(answer, dict) and answer.get("success"):
                    return json_response(answer)
        return json_response(answer)

    async def _realtime(self, request: web.Request) -> web.StreamResponse:
        if not is_websocket(request):
            raise bad_request("/v1/realtime takes only a WebSocket")
        target = self._dispatcher.choose(request.query.get("model"))
        call = plain_call(request, target, request.path, b"", answers_in_json=False)
        call.path = request.rel_url.update_query(model=target.model.served_name).raw_path_qs
        call.takes_slot = True
        return await self._relay.serve(request, call, WebSocketExchange)

    async def _upstream(self, request: web.Request) -> web.StreamResponse:
        name, segments = _split_name(self._catalog(), request.match_info["rest"])
        target = self._dispatcher.choose(name)
        if not segments:
            return web.Response(status=308, headers={"Location": request.rel_url.raw_path + "/"})
        _check_upstream_path(request, segments)
        route = "/" + "/".join(segments)

        def make_call(request: web.Request, body: bytes) -> Call:
            fields = None
            if route in GENERATING_ROUTES or route == _PREDICT:
                with contextlib.suppress(ApiError):  # the backend's own answer to that is passed on
                    fields = parse_object(body)
            return plain_call(request, target, route, body, fields is not None, fields)

        if is_websocket(request):
            return await self._relay.serve(request, make_call(request, b""), WebSocketExchange)
        if request.method in ("GET", "HEAD"):
            return await self._get(request, target.model, backend_path(request, route))
        return await self._post(request, make_call)

    async def _get(self, request: web.Request, model: Model, path: str) -> web.StreamResponse:
        """Pass on a GET, which neither loads the model nor keeps it loaded."""
        if not (backends := self._dispatcher.ready_backends(model.name)):
            raise bad_request(
                f"{model.name} is not loaded, and a GET loads nothing; POST /models/load"
            )
        response = web.StreamResponse()
        try:
            await self._copy(request, backends[0], path, response)
        except (*CONNECTION_ERRORS, ConnectionError, TimeoutError) as error:
            if not response.prepared:
                raise backend_failed(
                    f"{model.name} did not answer ({type(error).__name__})"
                ) from None
            if request.transport:
                request.transport.abort()
        return response

    async def _copy(
        self, request: web.Request, backend: Backend, path: str, response: web.StreamResponse
    ) -> None:
        sent = headers.for_backend(request, has_url=bool(backend.model.settings.url))
        allowed_silence, loop = self._catalog().config.timeouts.stall, asyncio.get_running_loop()
        async with (
            asyncio.timeout(allowed_silence) as timeout,
            await backend.client.send(request.method, path, None, sent) as answer,
        ):
            response.set_status(answer.status)
            response.headers.update(headers.for_client(answer.headers))
            response.content_length = answer.content_length
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                timeout.reschedule(loop.time() + allowed_silence)
                await response.write(chunk)


def _split_name(catalog: Catalog, rest: str) -> tuple[str, list[str]]:
    """Return the model and the path's segments. A name may hold slashes, so the longest wins."""
    known = (n for n in catalog.names if rest == n or rest.startswith(f"{n}/"))
    name = max(known, key=len, default=rest.partition("/")[0])
    return name, rest[len(name) :].split("/")[1:]


def _check_upstream_path(request: web.Request, segments: list[str]) -> None:
    words = {segment.lower() for segment in segments}
    if words & {".", ".."}:
        raise bad_request("the path must not hold . or ..")
    if "slots" in words and request.method not in ("GET", "HEAD"):
        raise forbidden(_SLOT_FILES)
    # llama-server guards its tools by its own address and key, both of which the proxy replaces.
    # A url or another engine may be a llama-server too.
    if words & _TOOL_ROUTES and KEY not in request:
        raise forbidden("a model's tools can be reached only with a key; set api_keys")


def _check_predict(fields: dict[str, Any]) -> None:
    instances = fields.get("instances")
    for instance in instances if isinstance(instances, list) else ():
        route = instance.get("@requestFormat") if isinstance(instance, dict) else None
        if re.search("tools|cors|slots", str(route)):
            raise forbidden("/predict leads neither to a model's tools nor to its slots")


async def _refuse_slot_files(request: web.Request) -> web.Response:
    raise forbidden(_SLOT_FILES)


async def _refuse_tools(request: web.Request) -> web.Response:
    """Answer as a llama-server without tools does. Its chat page logs an error for a 404."""
    error = {"code": 403, "message": "this feature is disabled", "type": "feature_disabled"}
    return json_response({"error": error}, 403)
