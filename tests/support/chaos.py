"""A crowd of clients and a saboteur for the chaos run. Each keeps a record of what it did."""

import asyncio
import contextlib
import json
import os
import random
import resource
import signal
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import psutil

from tests.support.sysfs import four_cards

CLIENTS = 40
PLACES = {"a": ["0", "1"], "b": ["1"], "c": ["23"], "e": ["12", "3"]}
MODELS = [*PLACES, "d"]  # d names no card, and its binary gets rebuilt
WORDS = "w0 w1 w2 w3 w4 "
TIMEOUTS = {"health": 6, "stall": 4, "batch": 6, "stop": 1}
_REQUEST_FAULTS = [{"crash_after": 2}, {"cut_after": 2}, {"stall_after": 2}, {"drop": 1}]


@dataclass
class Failure:
    """A request that got no whole reply, though its client waited for one."""

    number: int
    model: str
    message: str
    began: float
    ended: float


class Crowd:
    """Clients that ask random models, hold long conversations, and sometimes hang up."""

    def __init__(self, dealer, seed):
        self.dealer, self.seed = dealer, seed
        self.endings, self.failures = Counter(), []
        self.faults = {}  # what was scripted into a request, by its number
        self.numbers, self.is_faulty = iter(()), False

    async def run(self, numbers, is_faulty):
        self.numbers, self.is_faulty = iter(numbers), is_faulty
        await self.ask_together(CLIENTS, each=None)

    async def ask_together(self, clients, each):
        async def client(session):
            for _, number in zip(range(each or 10**9), self.numbers, strict=False):
                self.endings[await self._ask(session, number)] += 1

        async with aiohttp.ClientSession(
            self.dealer.url,
            timeout=aiohttp.ClientTimeout(total=240),
            connector=aiohttp.TCPConnector(limit=0),
        ) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    async def _ask(self, session, number):
        """Anything between a whole reply and a clear failure is an assertion."""
        rng = random.Random(f"{self.seed} {number}")
        # Most ask for models that run together, or the run would consist of nothing but loads.
        in_fashion = random.Random(f"{self.seed} {number // 400}").choice(["abc", "bc", "ae", "d"])
        model, stream = (
            rng.choice(in_fashion if rng.random() > 0.03 else MODELS),
            rng.random() < 0.6,
        )
        script = {"id": number, "tokens": 5, "pause": rng.choice([0, 0, 0.005])}
        if self.is_faulty and rng.random() < 0.001:
            script |= self.faults.setdefault(number, rng.choice(_REQUEST_FAULTS))
        gives_up_after = rng.choice([0.002, 0.02, 0.5]) if rng.random() < 0.2 else None
        body = {"model": model, "stream": stream, "messages": _conversation(rng), "x": script}
        began = time.monotonic()
        try:
            async with (
                asyncio.timeout(gives_up_after),
                session.post("/v1/chat/completions", json=body) as reply,
            ):
                error = _error_in(reply.status, await reply.text(), body)
        except TimeoutError:
            assert gives_up_after, f"request {number} was never answered"
            return "hung up"
        except aiohttp.ClientError as broken:
            error = f"connection: {broken!r}"
        if error is None:
            return "answered"
        self.failures.append(Failure(number, model, error, began, time.monotonic()))
        return "failed"


def _conversation(rng):
    """One request in twenty is a turn of one of six conversations that are long enough to save."""
    if rng.random() > 0.05:
        return []
    topic = rng.randrange(6)
    return [
        {"role": "user", "content": f"topic{topic} turn{n} " * 60} for n in range(rng.randint(2, 4))
    ]


def _error_in(status, text, body):
    if status != 200:
        return json.loads(text)["error"]["message"]
    if not body["stream"]:
        answer = json.loads(text)
        assert (answer["model"], answer["echo"]["fields"]["x"]) == (body["model"], body["x"])
        assert answer["choices"][0]["message"]["content"] == WORDS
        return None
    *chunks, done = [event[6:] for event in text.split("\n\n") if event.startswith("data: ")]
    chunks = list(map(json.loads, chunks))
    assert done == "[DONE]"
    if "error" in chunks[-1]:
        return chunks[-1]["error"]["message"]
    assert {chunk["model"] for chunk in chunks} == {body["model"]}
    assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == WORDS
    return None


class Saboteur:
    """Sets the machine up, and then does one thing after another to it."""

    def __init__(self, dealer, crowd, seed):
        self.dealer, self.crowd, self.rng = dealer, crowd, random.Random(seed)
        self.done = Counter()
        self.killed, self.frozen = {}, {}  # the models of backends, by process id
        self.shortages = []  # the spans of time in which the proxy lacked file descriptors
        self.bursts, self.rounds = [], 0
        self._revisions = Counter()
        self._machine = four_cards(dealer.folder / "machine")
        dealer.env |= self._machine.env
        os.mkfifo(dealer.folder / "asleep.gguf")  # it blocks in open(), as on a sleeping NAS
        self._binary = dealer.folder / "llama-server"
        standin = dealer.standin("--x-cards ROCm0,ROCm1,ROCm2,ROCm3")
        self._binary.write_text(f'#!/bin/sh\n[ "$1" = --help ] && exit 1\nexec {standin} "$@"\n')
        self._binary.chmod(0o755)

    def configuration(self):
        dealer, revisions = self.dealer, self._revisions
        groups = {g: {"cards": [f"ROCm{n}" for n in g]} for gs in PLACES.values() for g in gs}
        models = {name: {"groups": gs, "cmd": dealer.standin()} for name, gs in PLACES.items()}
        models["d"] = {"cmd": f"{self._binary} -m {__file__}"}
        for name, model in models.items():
            model |= {"cmd": f"{model['cmd']} --seed {revisions[name]}", "load_timeout": 20}
        models["a"]["replicas"] = 2
        models["e"]["ttl"] = 0.5
        models["unused"] = {
            "groups": ["3"],
            "cmd": dealer.standin(f"-m {dealer.folder}/asleep.gguf"),
        }
        kv_cache = {"min_tokens": 100}
        return {"groups": groups, "models": models, "timeouts": TIMEOUTS, "kv_cache": kv_cache}

    async def run(self, until):
        """Take every action in turn, in ever new orders, until the event is set."""
        actions = [self.kill, self.freeze_process, self.freeze_card, self.reload, self.rebuild]
        actions += [self.unload, self.burst, self.hang_sensor, self.list_models, self.starve]
        while True:
            for action in self.rng.sample(actions, len(actions)):
                await asyncio.sleep(self.rng.uniform(0.5, 3))
                if until.is_set():
                    await asyncio.gather(*self.bursts)
                    return
                with contextlib.suppress(
                    psutil.NoSuchProcess, IndexError, ValueError
                ):  # it has just gone
                    await action()
                    self.done[action.__name__] += 1
            self.rounds += 1

    async def kill(self):
        self._victim(self.killed).kill()

    async def freeze_process(self):
        self._victim(self.frozen).send_signal(signal.SIGSTOP)

    async def freeze_card(self):
        argv = self._victim(self.frozen).cmdline()
        connector = aiohttp.UnixConnector(argv[argv.index("--host") + 1])
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # it is loading, or frozen
            async with asyncio.timeout(2), aiohttp.ClientSession(connector=connector) as session:
                await session.post("http://localhost/x/freeze")

    async def reload(self):
        self._revisions[self.rng.choice(MODELS)] += 1
        self.dealer.write_config(self.configuration())
        self.dealer.process.send_signal(signal.SIGHUP)

    async def rebuild(self):
        aside = self._binary.rename(self._binary.with_name("being-built"))
        await self.reload()
        await asyncio.sleep(1)
        aside.rename(self._binary)

    async def unload(self):
        model = self.rng.choice(MODELS)
        await asyncio.to_thread(self.dealer.post, "/models/unload", {"model": model})

    async def burst(self):
        self.bursts.append(asyncio.create_task(self.crowd.ask_together(100, each=1)))

    async def hang_sensor(self):
        with self.rng.choice(self._machine.gpus).hung():
            await asyncio.sleep(3)

    async def list_models(self):
        assert (await asyncio.to_thread(self.dealer.get, "/v1/models")).status == 200

    async def starve(self):
        proxy, began = psutil.Process(self.dealer.process.pid), time.monotonic()
        limits = proxy.rlimit(resource.RLIMIT_NOFILE)
        proxy.rlimit(resource.RLIMIT_NOFILE, (proxy.num_fds() - 2, limits[1]))
        await asyncio.sleep(0.3)
        proxy.rlimit(resource.RLIMIT_NOFILE, limits)
        self.shortages.append((began, time.monotonic()))

    def _victim(self, record):
        children = psutil.Process(self.dealer.process.pid).children()
        backend = self.rng.choice([child for child in children if "--alias" in child.cmdline()])
        argv = backend.cmdline()
        record[backend.pid] = argv[argv.index("--alias") + 1]
        return backend
