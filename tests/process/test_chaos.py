"""Many clients over stand-ins that lock their cards. CHAOS_REQUESTS and CHAOS_SEED vary the run."""

import asyncio
import os
import re
from collections import Counter
from itertools import count, takewhile

import psutil
import pytest

from tests.support.chaos import MODELS, Crowd, Saboteur
from tests.support.dealer import eventually, is_alive

REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "1500"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
HUNG = r"stalled|has not answered|timed out: not loaded"
NO_BINARY = r"llama-server is not there|cannot run \S+llama-server|exit status (2|127)\)"
NO_DESCRIPTOR = r"no file descriptor|Too many open files"


def settle(dealer):
    """Unloads everything, and returns the proxy's open descriptors and memory."""
    dealer.post("/api/unload", {"all": True})
    eventually(lambda: dealer.metric("dealer_backends") == 0)
    assert dealer.metric("dealer_running_requests") == dealer.metric("dealer_queued_requests") == 0
    assert not [start for start in dealer.events("start")[-50:] if is_alive(start["pid"])]
    return dealer.metric("process_open_fds"), int(dealer.metric("process_resident_memory_bytes"))


def backends_of_requests(dealer):
    requests = dealer.events("request")
    assert len({event["id"] for event in requests}) == len(requests), "a request ran twice"
    return {event["id"]: event for event in requests}


def assert_every_failure_was_injected(dealer, crowd, saboteur):
    ran = backends_of_requests(dealer)

    def scripted(fault):
        hit = (ran[n] for n, script in crowd.faults.items() if fault in script and n in ran)
        return {event["pid"]: event["model"] for event in hit}

    frozen, dead = (
        saboteur.frozen | scripted("stall_after"),
        saboteur.killed | scripted("crash_after"),
    )

    def is_explained(failure):
        if failure.number in ran:
            return failure.number in crowd.faults or ran[failure.number]["pid"] in frozen | dead
        # It never reached a stand-in, so it must have been told of a fault that its model had.
        causes = {
            r"signal SIGKILL|exit status 134": failure.model in dead.values(),
            HUNG: failure.model in frozen.values(),
            NO_BINARY: failure.model == "d" and saboteur.done["rebuild"],
            NO_DESCRIPTOR: saboteur.shortages,
            r"^connection": any(
                failure.began < b and a < failure.ended for a, b in saboteur.shortages
            ),
        }
        return any(had and re.search(words, failure.message) for words, had in causes.items())

    assert [failure for failure in crowd.failures if not is_explained(failure)][:5] == []
    stopped_as_hung = Counter(re.findall(rf"ERROR (\w) (?:{HUNG})", dealer.log()))
    assert stopped_as_hung <= Counter(frozen.values()), "a healthy backend was killed"
    return stopped_as_hung.total()


async def test_a_storm_with_hang_ups_loses_no_reply(dealer):
    crowd = Crowd(dealer, SEED)
    dealer.start(Saboteur(dealer, crowd, SEED).configuration() | {"timeouts": {}})
    await crowd.run(range(0, 4000, 10), is_faulty=False)  # through several fashions
    assert not crowd.failures and crowd.endings["answered"] >= 300
    assert len(dealer.events("start")) > len(MODELS)
    assert len(backends_of_requests(dealer)) >= crowd.endings["answered"]


@pytest.mark.timeout(300 + REQUESTS / 5)
async def test_chaos_accounts_for_every_request_and_leaves_nothing(dealer):
    crowd, over = Crowd(dealer, SEED), asyncio.Event()
    saboteur = Saboteur(dealer, crowd, SEED)
    dealer.start(saboteur.configuration())
    await crowd.run(range(REQUESTS // 10), is_faulty=False)
    descriptors, memory = settle(dealer)

    sabotage = asyncio.create_task(saboteur.run(until=over))
    numbers = takewhile(lambda n: n < REQUESTS or not saboteur.rounds, count(REQUESTS // 10))
    await crowd.run(numbers, is_faulty=True)
    over.set()
    await sabotage

    _, memory_after = settle(dealer)
    hung = assert_every_failure_was_injected(dealer, crowd, saboteur)
    saves, hits = (dealer.metric(f"dealer_kv_{name}_total") for name in ("saves", "hits"))
    print(dict(crowd.endings), dict(saboteur.done), f"{hung} hung, {saves} saves, {hits} hits,")
    print(f"{len(dealer.events('start'))} loads, {memory >> 20} to {memory_after >> 20} MiB")
    assert crowd.endings.total() >= REQUESTS
    assert saves and hits, "the KV store was off"
    assert memory_after < memory + (15 << 20)
    eventually(lambda: dealer.metric("process_open_fds") <= descriptors)
    assert len(psutil.Process(dealer.process.pid).children()) == 1  # the guardian
