"""Many clients over stand-ins that lock their cards. CHAOS_REQUESTS and CHAOS_SEED vary the run."""

import asyncio
import contextlib
import json
import os
import random
import signal
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from tests.support.dealer import eventually, is_alive

REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "1500"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
CLIENTS = 40
PLACES = {"a": ["0", "1"], "b": ["1"], "c": ["23"], "d": ["0123"], "e": ["12", "3"]}
WORDS = "w0 w1 w2 w3 w4 "


def configuration(dealer, revisions):
    groups = {g: {"cards": [f"ROCm{n}" for n in g]} for place in PLACES.values() for g in place}
    models = {
        name: {"groups": place, "cmd": dealer.standin(f"--seed {revisions[name]}")}
        for name, place in PLACES.items()
    }
    models["a"]["replicas"] = 2
    models["e"]["ttl"] = 0.5
    return {"groups": groups, "models": models, "timeouts": {"health": 5, "stall": 3, "stop": 1}}


async def ask(session, rng, number, faulty):
    """Returns how it ended. Anything between a whole reply and a clear failure is an assertion."""
    model, stream = rng.choice(list(PLACES)), rng.random() < 0.6
    script = {"id": number, "tokens": 5, "pause": rng.choice([0, 0, 0.005])}
    if faulty and rng.random() < 0.003:
        script |= rng.choice(
            [{"crash_after": 2}, {"cut_after": 2}, {"stall_after": 2}, {"drop": 1}]
        )
    timeout = rng.choice([0.002, 0.02, 0.5]) if rng.random() < 0.2 else None
    body = {"model": model, "stream": stream, "x": script}
    try:
        async with (
            asyncio.timeout(timeout),
            session.post("/v1/chat/completions", json=body) as reply,
        ):
            text = await reply.text()
    except TimeoutError:
        assert timeout, "a request was never answered"
        return "hung up"
    except aiohttp.ClientPayloadError:
        return "failed"
    if reply.status != 200:
        assert json.loads(text)["error"]["message"]
        return "failed"
    if not stream:
        answer = json.loads(text)
        assert (answer["model"], answer["echo"]["fields"]["x"]["id"]) == (model, number)
        return "answered"
    *chunks, done = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    chunks = list(map(json.loads, chunks))
    assert done == "[DONE]"
    if "error" in chunks[-1]:
        return "failed"
    assert {chunk["model"] for chunk in chunks} == {model}
    assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == WORDS
    return "answered"


async def crowd(dealer, numbers, faulty):
    timeout, endings = aiohttp.ClientTimeout(total=120), Counter()

    async def client(session):
        for number in numbers:
            endings[await ask(session, random.Random(f"{SEED} {number}"), number, faulty)] += 1

    async with aiohttp.ClientSession(dealer.url, timeout=timeout) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return endings


def children(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for task in tasks for child in (task / "children").read_text().split()}


async def make_trouble(dealer, rng, done):
    revisions = Counter()
    while True:
        await asyncio.sleep(rng.uniform(0.5, 3))
        action = rng.choice(["kill", "freeze", "reload", "unload"])
        if action == "reload":
            revisions[rng.choice(list(PLACES))] += 1
            dealer.write_config(configuration(dealer, revisions))
            dealer.process.send_signal(signal.SIGHUP)
        elif action == "unload":
            await asyncio.to_thread(dealer.post, "/models/unload", {"model": rng.choice("abcde")})
        else:
            with contextlib.suppress(OSError, IndexError):  # it has just gone
                mine = sorted(children(dealer.process.pid))
                backends = [
                    p for p in mine if b"standin" in Path(f"/proc/{p}/cmdline").read_bytes()
                ]
                os.kill(
                    rng.choice(backends), signal.SIGKILL if action == "kill" else signal.SIGSTOP
                )
        done[action] += 1


def settle(dealer):
    """Unloads everything, and returns the proxy's open descriptors and memory."""
    for name in PLACES:
        dealer.post("/models/unload", {"model": name})
    eventually(lambda: dealer.metric("dealer_backends") == 0)
    assert dealer.metric("dealer_running_requests") == dealer.metric("dealer_queued_requests") == 0
    assert not [start for start in dealer.events("start")[-50:] if is_alive(start["pid"])]
    return dealer.metric("process_open_fds"), dealer.metric("process_resident_memory_bytes")


def assert_nothing_ran_twice(dealer):
    assert Counter(event["id"] for event in dealer.events("request")).most_common(1)[0][1] == 1


async def test_a_storm_with_hang_ups_loses_no_reply(dealer):
    dealer.start(configuration(dealer, Counter()) | {"timeouts": {}})
    endings = await crowd(dealer, iter(range(400)), faulty=False)
    assert set(endings) == {"answered", "hung up"}
    assert endings["answered"] >= 300
    assert len(dealer.events("start")) > len(PLACES)
    assert_nothing_ran_twice(dealer)


@pytest.mark.timeout(300 + REQUESTS / 5)
async def test_chaos_ends_with_everything_answered_and_nothing_left(dealer):
    dealer.start(configuration(dealer, Counter()))
    warm_up = REQUESTS // 10
    await crowd(dealer, iter(range(warm_up)), faulty=False)
    descriptors, memory = settle(dealer)

    trouble = Counter()
    maker = asyncio.create_task(make_trouble(dealer, random.Random(SEED), trouble))
    endings = await crowd(dealer, iter(range(warm_up, REQUESTS)), faulty=True)
    assert not maker.done()
    maker.cancel()

    _, memory_after = settle(dealer)
    print(dict(endings), dict(trouble), f"{memory / 2**20:.1f} to {memory_after / 2**20:.1f} MiB")
    assert endings["answered"] > endings["failed"] > 0
    assert memory_after < memory + (10 << 20)
    eventually(lambda: dealer.metric("process_open_fds") <= descriptors)
    assert len(children(dealer.process.pid)) == 1  # the guardian
    assert_nothing_ran_twice(dealer)
