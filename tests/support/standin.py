"""A stand-in for llama-server, for faults and timing. Run it as a program.

It takes llama-server's --host, --port, --alias, --device, --slot-save-path and --cache-ram 0,
ignores other flags, and has these:

    --x-dir DIR         lock DIR/CARD for each of its cards, and log events to DIR/events
    --x-cards A,B       its cards, where --device does not name them
    --x-load SECONDS    how long the load takes
    --x-fail TEXT       print this and exit 1 instead of loading; only while --x-fail-if FILE exists
    --x-slots N         the slots that it reports; 4 by default
    --x-save SECONDS    how long saving a slot takes
    --x-break ACTION    `save` fails with 500; `restore` crashes it, but for the proxy's short test;
                        `slow-restore` hangs there
    --x-ignore-term     ignore SIGTERM
    --x-spew BYTES      print this much, some of it not UTF-8, while loading and with each request

A request's "x" object sets: id, tokens, pause (between tokens), prefill (seconds), timings, status
with error, token_size, crash_after, stall_after, cut_after, mid_event, error_after, drop, say
(a line for its output), and block (seconds in which it answers nothing else, like a server with one
thread). POST /x/sick makes /health hang. As in today's llama-server, /slots answers at any time and
moves during a prefill, and a stalled stream gets pings. POST /x/freeze stops /slots moving, as a
frozen card does. A WebSocket on any path echoes its messages, but for `think`.

Its slots cache prompts and can be saved (standin_slots.py). For a prompt of 20 words or more, the
timings count what was really cached, and claim a prefill of 100 tokens a second.
"""

import argparse
import asyncio
import fcntl
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from aiohttp import web
from standin_slots import Slots

DEVICES = [f"ROCm{n}" for n in range(4)]


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in ("--host", "--alias", "--device", "--cache-ram"):
        parser.add_argument(name, default="")
    for name in ("--x-cards", "--x-fail", "--x-break"):
        parser.add_argument(name, default="")
    for name in ("--x-dir", "--x-fail-if", "--slot-save-path"):
        parser.add_argument(name, type=Path)
    for name in ("--port", "--x-spew"):
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--x-slots", type=int, default=4)
    for name in ("--x-load", "--x-save"):
        parser.add_argument(name, type=float, default=0)
    for name in ("--x-ignore-term", "--list-devices"):
        parser.add_argument(name, action="store_true")
    return parser.parse_known_args()[0]


def event(value, name=None):
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(value)}\n\n".encode()


class Standin:
    def __init__(self, args):
        self.args = args
        self.loaded_at = time.monotonic() + args.x_load
        self.hung = set()
        self.locks = []
        self.slots = Slots(args.x_slots, args.slot_save_path, args.cache_ram != "0")
        self.is_frozen = False

    def note(self, what, **details):
        if self.args.x_dir:
            entry = {"event": what, "model": self.args.alias, "pid": os.getpid(), **details}
            with (self.args.x_dir / "events").open("a") as file:
                file.write(json.dumps(entry | {"at": time.monotonic()}) + "\n")

    def lock_cards(self):
        cards = [
            c for c in (self.args.x_cards or self.args.device).split(",") if c not in ("", "none")
        ]
        for card in cards if self.args.x_dir else ():
            self.locks.append((self.args.x_dir / card).open("w"))
            try:
                fcntl.flock(self.locks[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.note("doubled", card=card)
        self.note("start", cards=cards, argv=sys.argv[1:])

    def spew(self):
        line = b"noise \xff\xfe " * 20 + b"\n"
        sys.stdout.buffer.write(line * (self.args.x_spew // len(line)))
        sys.stdout.flush()

    async def handle(self, request):
        path = request.path
        if time.monotonic() < self.loaded_at:
            return web.json_response(
                {"error": {"code": 503, "message": "Loading model"}}, status=503
            )
        if path in self.hung:
            await asyncio.Future()
        if path == "/x/sick":
            self.hung.add("/health")
        self.is_frozen |= path == "/x/freeze"
        if (websocket := web.WebSocketResponse(protocols=["echo"])).can_prepare(request):
            return await self.echo(request, websocket)
        if path == "/props":
            modalities = {"vision": False, "audio": False}
            return web.json_response(self.slots.props() | {"modalities": modalities})
        if path == "/slots" and "--no-slots" in sys.argv:
            return web.json_response({"error": {"code": 501, "message": "off"}}, status=501)
        if path in ("/health", "/slots", "/x/sick", "/x/freeze"):
            return web.json_response(self.slots.status() if path == "/slots" else {"status": "ok"})
        body = await request.read()
        if answer := self.slots.answer(path, request.query, body):
            return await self.answer_slot_call(request.query.get("action"), *answer)
        echo = {
            "method": request.method,
            "path": request.raw_path,
            "headers": dict(request.headers),
            "sha256": hashlib.sha256(body).hexdigest(),
            "size": len(body),
            "pid": os.getpid(),
        }
        if path == "/x/env":
            return web.json_response({"env": dict(os.environ), "argv": sys.argv[1:]})
        if path not in ("/v1/chat/completions", "/v1/messages"):
            text = body[:4096].decode(errors="replace")
            return web.json_response({"echo": echo | {"text": text}})
        fields = json.loads(body)
        script = fields.get("x", {})
        if fields.get("n_predict") == fields.get("max_output_tokens") == 1:  # by the KV store
            script = {"tokens": 1, "prefill": script.get("prefill", 0)}
            self.note("prefill")
        else:
            self.note("request", id=script.get("id"))
        self.spew()
        if "say" in script:
            print(script["say"], flush=True)
        try:
            with self.slots.generate(fields) as generation:
                return await self.answer(request, fields, script, echo, generation)
        except (asyncio.CancelledError, ConnectionError):
            self.note("cancelled", id=script.get("id"))
            raise asyncio.CancelledError from None

    async def answer_slot_call(self, action, status, reply):
        if reply.get("n_restored") == 300:
            self.note("check")
        elif action in ("save", "restore") and reply.get("n_saved") != 300:
            self.note(action)
            if action == "save":
                await asyncio.sleep(self.args.x_save)
                reply["timings"] = {"save_ms": 1000 * self.args.x_save}
            if action == self.args.x_break == "restore":
                crash()
            if (action, self.args.x_break) == ("restore", "slow-restore"):
                await asyncio.sleep(999)
            if action == self.args.x_break == "save":
                status, reply = 500, {"error": {"code": 500, "message": "Unable to save slot"}}
        return web.json_response(reply, status=status)

    async def echo(self, request, websocket):
        await websocket.prepare(request)
        async for message in websocket:
            if message.data == "crash":
                crash()
            if message.data == "think":
                continue
            is_text = isinstance(message.data, str)
            await (websocket.send_str if is_text else websocket.send_bytes)(message.data)
        self.note("closed", code=websocket.close_code)
        return websocket

    async def prefill(self, slot, seconds):
        ends_at = time.monotonic() + seconds
        while (left := ends_at - time.monotonic()) > 0 or self.is_frozen:
            await asyncio.sleep(min(abs(left), 0.05))
            slot.processed += not self.is_frozen

    async def answer(self, request, fields, script, echo, generation):
        count = script.get("tokens", 3)
        timings = {"cache_n": 2, "prompt_n": 10, "prompt_ms": 20.0}
        if len(generation.slot.tokens) >= 20:
            timings = generation.timings()
        timings = script.get("timings", timings | {"predicted_n": count, "predicted_ms": 50.0})
        await self.prefill(generation.slot, script.get("prefill", 0))
        if "block" in script:
            time.sleep(script["block"])
        if script.get("drop"):
            request.transport.abort()
        if "status" in script:
            return web.json_response({"error": script["error"]}, status=script["status"])
        words = (f"w{n} ".ljust(script.get("token_size", 0), "x") for n in range(count))
        generation.add_reply(f"w{n}" for n in range(min(count, 1000)))
        cors = {"Access-Control-Allow-Origin": request.headers.get("Origin", "*")}
        if not fields.get("stream"):
            await asyncio.sleep(count * script.get("pause", 0))
            if "crash_after" in script:
                crash()
            message = {"role": "assistant", "content": "".join(words)}
            reply = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
            echo["fields"] = {key: value for key, value in fields.items() if key != "messages"}
            extras = {"model": self.args.alias, "timings": timings, "echo": echo}
            return web.json_response(reply | extras, headers=cors)

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | cors)
        response.force_close()
        await response.prepare(request)
        dialect = Anthropic() if request.path == "/v1/messages" else OpenAI(self.args.alias)
        await response.write(dialect.opening())
        for n, word in enumerate(words):
            if n == script.get("crash_after"):
                await response.write(dialect.token(word)[:20] * script.get("mid_event", False))
                await asyncio.sleep(0.05)
                crash()
            while n == script.get("stall_after"):
                await asyncio.sleep(0.1)
                await response.write(b":\n\n")
            if n == script.get("error_after"):
                await response.write(event({"error": {"code": 500, "message": "pool is full"}}))
            if n in (script.get("cut_after"), script.get("error_after")):
                return response
            await response.write(dialect.token(word))
            await asyncio.sleep(script.get("pause", 0))
        await response.write(dialect.ending(count, timings))
        return response


class OpenAI:
    def __init__(self, model):
        self.model = model

    def chunk(self, delta, finish=None, **extra):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        frame = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": self.model}
        return event(frame | {"choices": [choice]} | extra)

    def opening(self):
        return self.chunk({"role": "assistant", "content": None})

    def token(self, word):
        return self.chunk({"content": word})

    def ending(self, count, timings):
        return self.chunk({}, "stop", timings=timings) + b"data: [DONE]\n\n"


class Anthropic:
    def named(self, kind, **fields):
        return event({"type": kind, **fields}, kind)

    def opening(self):
        usage = {"input_tokens": 10, "cache_read_input_tokens": 2, "output_tokens": 0}
        message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
        block = {"type": "text", "text": ""}
        start = self.named("content_block_start", index=0, content_block=block)
        return self.named("message_start", message=message) + start

    def token(self, word):
        return self.named(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": word}
        )

    def ending(self, count, timings):
        usage = {"output_tokens": count}
        delta = self.named("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        return self.named("content_block_stop", index=0) + delta + self.named("message_stop")


def crash():
    print("ggml.c:1: GGML_ASSERT(stand-in) failed", flush=True)
    os._exit(134)


async def main():
    args = parse()
    if args.list_devices:
        print("Available devices:")
        for name in DEVICES:
            print(f"  {name}: Stand-in card (32768 MiB, 32000 MiB free)")
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN if args.x_ignore_term else signal.SIG_DFL)
    standin = Standin(args)
    standin.lock_cards()
    standin.spew()
    if args.x_fail and (args.x_fail_if is None or args.x_fail_if.exists()):
        await asyncio.sleep(args.x_load)
        sys.exit(f"loading the weights\n{args.x_fail}\ncleaning up")
    application = web.Application(client_max_size=1 << 30)
    application.router.add_route("*", "/{path:.*}", standin.handle)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    if args.host.endswith(".sock"):
        await web.UnixSite(runner, args.host, backlog=2048).start()
    else:
        await web.TCPSite(runner, "127.0.0.1", args.port, backlog=2048).start()
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
