"""Faults of the real llama-server, and what only looks like one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.support.dealer import eventually

CHAT = "/v1/chat/completions"
HELLO = {"model": "a", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ENDLESS = HELLO | {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture
def start(dealer, llama_server, models):
    def start(weights=models / "tiny-llama.gguf", flags="--device none", **timeouts):
        cmd = f"{llama_server} -m {weights} -c 32768 -t 1 {flags}"
        dealer.start({"models": {"a": {"cmd": cmd}}, "timeouts": timeouts})

    return start


def send_to_backend(dealer, number):
    tasks = Path(f"/proc/{dealer.process.pid}/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    [pid] = [pid for pid in children if b"--alias" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(int(pid), number)


def test_a_truncated_model_is_named_as_the_cause(dealer, start, models):
    whole = (models / "tiny-llama.gguf").read_bytes()
    (dealer.folder / "half.gguf").write_bytes(whole[: len(whole) // 2])
    start(dealer.folder / "half.gguf")
    reply = dealer.post(CHAT, HELLO)
    assert reply.status == 503
    assert "corrupted or incomplete" in reply.json()["error"]["message"]


def test_the_report_of_a_crash_quotes_no_earlier_request(dealer, start):
    start()
    refused = dealer.post(CHAT, HELLO | {"messages": [{"content": "my diary"}]})
    assert b"my diary" in refused.data
    stream = dealer.post(CHAT, ENDLESS | {"stream": True}, preload_content=False)
    stream.read(100)
    send_to_backend(dealer, signal.SIGKILL)
    rest = stream.read().decode()
    assert "killed by signal SIGKILL" in rest
    assert "my diary" not in rest + dealer.log()
    assert dealer.post(CHAT, HELLO).status == 200


def test_a_frozen_backend_fails_its_request_and_is_replaced(dealer, start):
    start(batch=3, stop=0.2)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.post, CHAT, ENDLESS)
        eventually(lambda: dealer.metric("dealer_running_requests"))
        send_to_backend(dealer, signal.SIGSTOP)
        assert b"a stalled" in reply.result().data
    assert dealer.post(CHAT, HELLO).status == 200


def test_a_backend_that_freezes_while_idle_is_replaced(dealer, start):
    start(health=2, stop=0.2)
    assert dealer.post(CHAT, HELLO).status == 200
    send_to_backend(dealer, signal.SIGSTOP)
    eventually(lambda: "has not answered /health" in dealer.log())
    assert dealer.post(CHAT, HELLO).status == 200


def test_a_hung_card_ends_the_reply_although_the_server_pings(dealer, start, rpc_servers):
    """The server itself lives on: it answers /health and /slots, and pings the stream."""
    address, card = next(iter(rpc_servers.items()))
    start(flags=f"--rpc {address} --device RPC0 --sse-ping-interval 1", stall=3, stop=0.2)
    stream = dealer.post(CHAT, ENDLESS | {"stream": True}, preload_content=False)
    stream.read(1000)
    card.send_signal(signal.SIGSTOP)
    rest = stream.read()
    assert b"\n:\n" in rest
    assert b"a stalled" in rest
    card.send_signal(signal.SIGCONT)
    assert dealer.post(CHAT, HELLO).status == 200


def test_a_model_whose_rpc_card_is_gone_evicts_nothing(dealer, llama_server, models, rpc_servers):
    working, gone, *_ = rpc_servers
    rpc_servers[gone].kill()
    rpc_servers[gone].wait()
    cmd = f"{llama_server} -m {models}/tiny-llama.gguf -c 512 -t 1"
    groups = {"a": {"cards": [working]}, "b": {"cards": [working, gone]}}
    dealer.start({"groups": groups, "models": {n: {"groups": [n], "cmd": cmd} for n in groups}})
    assert dealer.post(CHAT, HELLO).status == 200
    refused = dealer.post(CHAT, HELLO | {"model": "b"})
    assert refused.status == 503
    assert gone in refused.json()["error"]["message"]
    assert dealer.loaded() == {"a"}


def test_text_that_the_server_holds_back_is_no_stall(dealer, start):
    """It holds back a possible stop word, as it does a tool call that it cannot parse yet."""
    start(stall=2, stop=0.2)
    held_back = {
        "grammar": 'root ::= "b" "~"+',
        "logit_bias": [["~", 100]],
        "stop": ["~" * 30_000],
        "ignore_eos": False,
        "stream": True,
    }
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.post, CHAT, ENDLESS | held_back)
        eventually(lambda: dealer.metric("dealer_running_requests"))
        assert not wait([reply], timeout=5).done
        send_to_backend(dealer, signal.SIGSTOP)
        assert b"a stalled" in reply.result().data


def test_layers_kept_off_the_cards_do_not_count_as_on_gpu(dealer, llama_server, models, rpc_cards):
    """Where it sees cards, llama-server logs them as offloaded all the same."""
    cmd = f"{llama_server} -m {models}/tiny-llama.gguf -c 512 -t 1 --device none -ngl 99 -lv 4"
    cmd += f" --rpc {rpc_cards[0]}"
    dealer.start({"models": {"a": {"cmd": cmd}}}).post(CHAT, HELLO)
    eventually(lambda: dealer.metric("dealer_model_layers"))
    assert dealer.metric("dealer_gpu_layers") == 0


def test_a_burst_of_requests_kills_no_server(dealer, start):
    start(health=1)
    with ThreadPoolExecutor(32) as pool:
        body = HELLO | {"max_tokens": 40, "ignore_eos": True}
        assert {r.status for r in pool.map(lambda _: dealer.post(CHAT, body), range(32))} == {200}
    assert dealer.metric("dealer_launches_total") == 1
