"""A real load's progress, over a link to an RPC card that is slow enough to watch it."""

import json
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.dealer import eventually
from tests.support.status import model_status

BYTES_A_SECOND = 60e6


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 20):
            target.sendall(data)
            if len(data) > 4096:
                time.sleep(len(data) / BYTES_A_SECOND)
        target.shutdown(socket.SHUT_WR)


@pytest.fixture
def slow_card(rpc_cards):
    def relay(client, *_):
        with socket.create_connection(rpc_cards[0].split(":")) as card:
            for end in (client, card):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=copy, args=(card, client), daemon=True).start()
            copy(client, card)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_load_s_progress_is_shown_and_never_goes_back(dealer, slow_card, llama_server, models):
    cmd = (
        f"{llama_server} -t 1 -c 256 -m {models}/smol-q8.gguf --rpc {slow_card} --device RPC0"
        f" --spec-type draft-simple -md {models}/smol-q4.gguf"
    )
    dealer.start({"models": {"smol": {"cmd": cmd, "kv_cache": False}}})

    def is_partly_loaded(items):
        return any(0 < (item["load_progress"] or 0) < 1 for item in items)

    with ThreadPoolExecutor() as pool:
        load = pool.submit(dealer.post, "/api/load", {"model": "smol"})
        pool.submit(dealer.post, "/tokenize", {"model": "smol", "content": "Hello"})
        eventually(lambda: is_partly_loaded(model_status(dealer, "smol")["copies"]), 60)
        eventually(lambda: is_partly_loaded(dealer.get("/api/requests").json()["requests"]))
    *steps, last = map(json.loads, load.result().data.splitlines())
    progress = [step["progress"] for step in steps if step.get("progress") is not None]
    assert last["event"] == "loaded"
    assert progress == sorted(progress) and progress[0] < progress[-1] == 1
