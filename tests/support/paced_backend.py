"""A stand-in for llama-server that takes set times and next to no CPU. The benchmark runs it.

`--model NAME.gguf` takes its times and its size from NAME.json. It loads, and then answers
/v1/chat/completions with `max_tokens` tokens at a set pace. On the wire it copies llama-server: the
headers and events, 503 while loading, 100 Continue, and a keep-alive of 5 s and 100 requests.
Bodies are searched, not parsed, so that a large one costs little more.

It also lists four cards, reports its memory when measured, and can be a child of llama.cpp's
router. It cannot save a slot: a prompt that is long enough for a snapshot makes llama-dealer turn
its KV store off with a warning, which the benchmark prints.
"""

import argparse
import asyncio
import os
import re
import signal
import sys
import time
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import orjson
import uvloop

CARDS, CARD_GIB = [f"ROCm{number}" for number in range(4)], 32
CONTEXT = 131072
KEEP_ALIVE_SECONDS, KEEP_ALIVE_REQUESTS = 5, 100
BYTES_PER_TOKEN = 4
WORDS = [" the", " function", " returns", " a", " list", " of", " open", " files", "."]
LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
CLOSE = re.compile(rb"(?i)\r\nconnection: *close")
EXPECT = re.compile(rb"(?i)\r\nexpect: *100-continue")
MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
STREAM = re.compile(rb'"stream": ?true')
KEEP_ALIVE = f"Keep-Alive: timeout={KEEP_ALIVE_SECONDS}, max={KEEP_ALIVE_REQUESTS}"


@dataclass(frozen=True)
class Profile:
    """What a stand-in's model would take. Its memory is spread evenly over its cards."""

    load_seconds: float  # from the start of the process
    token_seconds: float
    gib: float


def head(status, is_last, *headers):
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "Server: llama.cpp", *headers]
    lines.append("Connection: close" if is_last else KEEP_ALIVE)
    return "\r\n".join([*lines, "Access-Control-Allow-Origin: ", "", ""]).encode()


def chunk(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def error(code, kind, message):
    return {"error": {"message": message, "type": kind, "code": code}}


class Replies:
    """The bodies and events of one model's replies, mostly made in advance."""

    def __init__(self, model, token_seconds):
        self.model, self.token_seconds = model, token_seconds
        self.opening = self._event({"role": "assistant", "content": None})
        self.tokens = [self._event({"content": word}) for word in WORDS]

    def whole(self, prompt, count):
        text = "".join(WORDS[n % len(WORDS)] for n in range(count))
        message = {"role": "assistant", "content": text}
        return self._envelope("chat.completion", "length", message=message) | {
            "usage": {
                "completion_tokens": count,
                "prompt_tokens": prompt,
                "total_tokens": prompt + count,
                "prompt_tokens_details": {"cached_tokens": 0},
            },
            "timings": self._timings(prompt, count),
        }

    def ending(self, prompt, count):
        last = self._event({}, "length", timings=self._timings(prompt, count))
        return last + chunk(b"[DONE]") + b"0\r\n\r\n"

    def _event(self, delta, finish=None, **more):
        envelope = self._envelope("chat.completion.chunk", finish, delta=delta)
        return chunk(orjson.dumps(envelope | more))

    def _envelope(self, kind, finish, **choice):
        return {
            "choices": [{"finish_reason": finish, "index": 0, **choice}],
            "created": int(time.time()),
            "id": "chatcmpl-JGzzLpey8i7sh56YNKU5OnJserjOIp1h",
            "model": self.model,
            "system_fingerprint": "b1-f5e6915",
            "object": kind,
        }

    def _timings(self, prompt, count):
        timings = {"cache_n": 0}
        for name, tokens, seconds in (
            ("prompt", prompt, 0),
            ("predicted", count, self.token_seconds),
        ):
            each = max(seconds, 1e-6)
            timings |= {
                f"{name}_n": tokens,
                f"{name}_ms": tokens * each * 1000,
                f"{name}_per_token_ms": each * 1000,
                f"{name}_per_second": 1 / each,
            }
        return timings


class Connection(asyncio.Protocol):
    """One HTTP connection. It has one timer at a time: for the next token, or to close it."""

    def __init__(self, replies, pages, ready_at):
        self.replies, self.pages, self.ready_at = replies, pages, ready_at
        self.loop = asyncio.get_running_loop()
        self.received = bytearray()
        self.served = 0

    def connection_made(self, transport):
        self.transport = transport
        self.timer = self.loop.call_later(KEEP_ALIVE_SECONDS, transport.close)

    def connection_lost(self, error):
        self.timer.cancel()

    def data_received(self, data):
        self.received += data
        if (end := self.received.find(b"\r\n\r\n")) < 0:
            return
        length = LENGTH.search(self.received, 0, end)
        if len(self.received) < end + 4 + (int(length[1]) if length else 0):
            if len(self.received) == end + 4 and EXPECT.search(self.received):
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        request, self.received = self.received, bytearray()
        self.timer.cancel()
        self.served += 1
        self.last = self.served == KEEP_ALIVE_REQUESTS or CLOSE.search(request, 0, end)
        method, target, _ = request[:end].split(b" ", 2)
        route = bytes(method + b" " + target).partition(b"?")[0]
        if time.monotonic() < self.ready_at:
            self.answer(503, error(503, "unavailable_error", "Loading model"))
        elif route == b"POST /v1/chat/completions":
            self.complete(request, end + 4)
        elif route in self.pages:
            self.answer(200, self.pages[route])
        else:
            self.answer(404, error(404, "not_found_error", "File Not Found"))

    def answer(self, status, document):
        body, kind = orjson.dumps(document), "Content-Type: application/json; charset=utf-8"
        self.last = self.last or status != 200
        self.finish(head(status, self.last, kind, f"Content-Length: {len(body)}") + body)

    def finish(self, data):
        self.transport.write(data)
        if self.last:
            self.transport.close()
        else:
            self.timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self.transport.close)

    def complete(self, request, start):
        options = request[start : start + 200]  # the benchmark's bodies have them first
        count = int(found[1]) if (found := MAX_TOKENS.search(options)) else 16
        prompt = (len(request) - start) // BYTES_PER_TOKEN
        began = time.monotonic()
        if STREAM.search(options):
            kind = "Content-Type: text/event-stream"
            opening = head(200, self.last, kind, "Transfer-Encoding: chunked")
            self.transport.write(opening + self.replies.opening)
            self.stream(began, 0, prompt, count)
        elif seconds := count * self.replies.token_seconds:
            reply = self.replies.whole(prompt, count)
            self.timer = self.loop.call_later(seconds, self.answer, 200, reply)
        else:
            self.answer(200, self.replies.whole(prompt, count))

    def stream(self, began, sent, prompt, count):
        for n in range(sent, count):
            # Each token is due at a fixed time, so a late one does not delay the rest.
            wait = began + (n + 1) * self.replies.token_seconds - time.monotonic()
            if wait > 0.001:  # the loop's timers count whole milliseconds
                self.timer = self.loop.call_later(wait, self.stream, began, n, prompt, count)
                return
            self.transport.write(self.replies.tokens[n % len(WORDS)])
        self.finish(self.replies.ending(prompt, count))


def process_age():
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def memory(profile, cards):
    size, share = CARD_GIB << 30, round(profile.gib * 2**30 / len(cards))
    sizes = {"total": size, "free": size, "model": share, "context": 0, "compute": 0}
    return {"n_ctx": CONTEXT, "devices": [{"kind": "device", "name": c, **sizes} for c in cards]}


def tell_router(state, payload):
    message = orjson.dumps({"state": state, "payload": payload}).decode()
    print(f"cmd_child_to_router:state:{message}", flush=True)


async def serve(args, profile):
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, os._exit, 0)
    ready_at = time.monotonic() - process_age() + profile.load_seconds
    replies = Replies(args.alias, profile.token_seconds)
    props = {"total_slots": args.parallel, "model_path": str(args.model), "is_sleeping": False}
    pages = {
        b"GET /health": {"status": "ok"},
        b"GET /props": props | {"default_generation_settings": {"n_ctx": CONTEXT}},
    }

    def connection():
        return Connection(replies, pages, ready_at)

    if args.host.endswith(".sock"):
        server = await loop.create_unix_server(connection, args.host)
    else:
        server = await loop.create_server(connection, args.host, args.port)
    if "LLAMA_SERVER_ROUTER_PORT" in os.environ:
        loop.add_reader(sys.stdin, os._exit, 0)  # the router's only command is to exit
        await asyncio.sleep(ready_at - time.monotonic() + 0.001)
        tell_router("ready", {})
    await server.serve_forever()


def main():
    if "--list-devices" in sys.argv:
        size = CARD_GIB << 10
        print(*(f"  {card}: paced card ({size} MiB, {size} MiB free)" for card in CARDS), sep="\n")
        return
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version="paced backend")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--alias", default="paced")
    parser.add_argument("--device", type=lambda text: text.split(","), default=CARDS)
    parser.add_argument("--parallel", type=int, default=4)
    parser.add_argument("--log-file", type=Path, default=Path(os.devnull))
    args, _ = parser.parse_known_args()
    profile = Profile(**orjson.loads(args.model.with_suffix(".json").read_bytes()))
    if os.environ.get("LLAMA_SERVER_CHILD_ROLE") == "measure":
        needs = dict.fromkeys(["min", "max"], memory(profile, args.device))
        tell_router("measuring", {"result": "measured", "n_ctx_train": CONTEXT, **needs})
        return
    args.log_file.write_text(f"load_model: loading model '{args.model}'\n")
    uvloop.run(serve(args, profile))


if __name__ == "__main__":
    main()
