"""Usage, progress and control, where only the real llama-server can say what is right."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.dealer import Dealer, eventually

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory, llama_server, models):
    with Dealer(tmp_path_factory.mktemp("usage")) as dealer:
        base = f"{llama_server} -t 1 --device none -c 32768"
        drafting = f"{base} -m {models}/tiny-qwen35-mtp.gguf --spec-type draft-mtp"
        plain = {"cmd": f"{base} -m {models}/tiny-llama.gguf -b 256", "kv_cache": False}
        yield dealer.start({"models": {"drafting": {"cmd": drafting}, "plain": plain}})


def backend_total(dealer, name):
    text = dealer.get("/upstream/drafting/metrics").data.decode()
    return float(re.search(rf"^llamacpp:{re.escape(name)} (\S+)", text, re.MULTILINE)[1])


def test_the_metrics_of_every_route_add_up_to_the_backends_own_counters(served):
    anthropic = {"messages": MESSAGES, "max_tokens": 20}
    responses = {"input": "Hello", "max_output_tokens": 20, "timings_per_token": True}
    for path, body in [
        ("/v1/messages", anthropic),
        ("/v1/responses", responses),
        (CHAT, anthropic),
    ]:
        for stream in (True, False):
            before = served.metric("dealer_generated_tokens_total")
            body = body | {"model": "drafting", "temperature": 0, "stream": stream}
            assert served.post(path, body).status == 200
            eventually(lambda: served.metric("dealer_generated_tokens_total") > before)  # noqa: B023
    assert served.metric("dealer_generated_tokens_total") == 6 * 20
    for ours, theirs in [
        ("generation_seconds", "tokens_predicted_seconds"),
        ("draft_tokens", "spec_decode_num_draft_tokens"),
        ("draft_accepted_tokens", "spec_decode_num_accepted_tokens"),
    ]:
        expected = backend_total(served, f"{theirs}_total")
        assert served.metric(f"dealer_{ours}_total") == pytest.approx(expected, rel=1e-3) != 0
    records = served.get("/api/history").json()["requests"]
    assert all(r["output_rate"] and r["prefill_rate"] and r["acceptance"] for r in records)


def test_a_long_prefill_shows_its_size_and_progress(served):
    body = {"model": "plain", "messages": [{"role": "user", "content": "word " * 30_000}]}

    def counted_prefill():
        shown = [r for r in served.get("/api/requests").json()["requests"] if r["prefill"]]
        return shown and shown[0]["prefill"]["total"] and shown[0]

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.post, CHAT, body)
        request = eventually(counted_prefill, 60)
        served.post(f"/api/requests/{request['id']}/cancel")
        assert reply.result().status == 499
    assert 0 < request["prefill"]["processed"] < request["prefill"]["total"]
    assert request["prefill"]["total"] == pytest.approx(30_000, abs=100)


def test_control_reaches_a_reply_and_stop_ends_the_generation(served):
    body = {"model": "plain", "messages": MESSAGES, "stream": True, "ignore_eos": True}
    headers = {"X-Conversation-Id": "talk::plain"}
    reply = served.post(CHAT, body, headers=headers, preload_content=False)
    first = json.loads(next(line for line in reply if line.startswith(b"data:"))[5:])
    control = {"model": "plain", "id": first["id"], "action": "reasoning_end"}
    direct = served.post(f"/upstream/plain{CHAT}/control", control)
    assert served.post(f"{CHAT}/control", control).json() == direct.json()
    reply.close()

    def is_generating():
        return any(slot["is_processing"] for slot in served.get("/slots?model=plain").json())

    assert is_generating() and served.metric("dealer_running_requests") == 1
    served.request("DELETE", "/v1/stream?conv_id=talk::plain")
    eventually(lambda: not is_generating())


def test_a_list_of_prompts_that_is_cut_after_its_first_answer(dealer, llama_server, models):
    command = f"{llama_server} -m {models}/tiny-llama.gguf -t 1 --device none -c 32768 -np 1 -b 64"
    dealer.start({"default_model": "a", "models": {"a": {"cmd": command}}})

    def after_first_answer(second_prompt):
        body = {"prompt": ["Hello", second_prompt], "max_tokens": 2, "stream": True}
        reply = dealer.post("/completion", body, preload_content=False)
        lines = iter(reply)
        next(line for line in lines if b'"stop":true' in line)
        return reply, lines

    def outcome(number):
        return eventually(lambda: dealer.get("/api/history").json()["requests"][number:])[0][
            "outcome"
        ]

    rest = b"".join(after_first_answer("Goodbye")[1])
    assert b'"index":1' in rest and b'"error"' not in rest
    assert outcome(0) == "ok"

    after_first_answer("word " * 30_000)[0].close()
    eventually(
        lambda: not dealer.get("/slots").json()[0]["is_processing"], what="the prefill stops"
    )
    assert dealer.get("/slots").json()[0]["n_prompt_tokens"] < 30_000
    assert outcome(1) == "cancelled"

    _, lines = after_first_answer("word " * 30_000)
    files = Path(f"/proc/{dealer.process.pid}/task").glob("*/children")
    children = (int(pid) for file in files for pid in file.read_text().split())
    (server,) = (p for p in children if Path(f"/proc/{p}/exe").resolve() == llama_server.resolve())
    os.kill(server, signal.SIGKILL)
    assert b'"error"' in b"".join(lines)
    assert outcome(2) == "backend_error"


def test_a_cancelled_reply_counts_the_tokens_that_its_slot_last_showed(served):
    body = {"model": "plain", "messages": MESSAGES, "max_tokens": 30_000, "ignore_eos": True}

    def counted_reply():
        live = served.get("/api/requests").json()["requests"]
        return next((request for request in live if request["generated_tokens"]), None)

    before = served.metric("dealer_generated_tokens_total")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.post, CHAT, body)
        seen = eventually(counted_reply, 60)
        served.post(f"/api/requests/{seen['id']}/cancel")
        assert reply.result().status == 499
    ended = served.get(f"/api/requests/{seen['id']}").json()
    counted = served.metric("dealer_generated_tokens_total") - before
    assert counted == ended["generated_tokens"] >= seen["generated_tokens"]
    assert ended["prompt_tokens"] > 0 and ended["output_rate"] is ended["clocked_rate"] is None
    assert (
        f"{ended['generated_tokens']:,}+ out"
        in served.run("requests", seen["id"], "--url", served.url).stdout
    )


def test_an_unstreamed_request_that_is_cancelled_in_its_prefill_has_that_phase(served):
    body = {"model": "plain", "prompt": list(range(1000, 31_000)), "n_predict": 1}

    def prefilling():
        live = served.get("/api/requests").json()["requests"]
        return next((request for request in live if request["prefill"]), None)

    with ThreadPoolExecutor() as pool:
        pool.submit(served.post, "/completion", body)
        number = eventually(prefilling, 60)["id"]
        served.post(f"/api/requests/{number}/cancel")
    assert served.get(f"/api/requests/{number}").json()["seconds"]["prefill"] > 0
