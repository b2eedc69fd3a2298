import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import urllib3

from tests.support.dealer import eventually, free_port, is_alive
from tests.support.sysfs import four_cards


def two_models(dealer, flags="", timeouts=None, **settings):
    """`a` has the flags and settings, and shares its card with `b`."""
    a = {"cmd": dealer.standin(flags, "ROCm0"), **settings}
    models = {"a": a, "b": {"cmd": dealer.standin(cards="ROCm0")}}
    return dealer.start({"models": models, "timeouts": timeouts or {}})


def message(reply):
    return reply.json()["error"]["message"]


def script(dealer, text):
    path = dealer.folder / "wrapper.sh"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return f"{path} --device ROCm0"


def test_what_is_missing_is_found_before_anything_is_evicted(dealer):
    port = free_port()
    (dealer.folder / "m-00001-of-00002.gguf").touch()
    commands = {
        "good": dealer.standin(cards="ROCm0"),
        "/nowhere/llama-server": "/nowhere/llama-server --device ROCm0",
        "m-00002-of-00002.gguf": dealer.standin(
            f"-m {dealer.folder}/m-00001-of-00002.gguf", "ROCm0"
        ),
        f"127.0.0.1:{port}": dealer.standin(f"--rpc 127.0.0.1:{port}", "ROCm0,RPC0"),
    }
    dealer.start({"models": {name: {"cmd": cmd} for name, cmd in commands.items()}})
    dealer.chat("good")
    for name in list(commands)[1:]:
        reply = dealer.chat(name)
        assert reply.status == 503
        assert name in message(reply).removeprefix(name)
    assert dealer.loaded() == {"good"}
    with socket.create_server(("127.0.0.1", port)):
        assert dealer.chat(f"127.0.0.1:{port}").status == 200


def test_a_failed_load_tells_every_waiter_why_and_is_tried_again(dealer):
    switch = dealer.folder / "broken"
    switch.touch()
    two_models(dealer, f"--x-load 1 --x-fail 'error: unknown architecture' --x-fail-if {switch}")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(dealer.chat, "aaa"))
    for reply in replies:
        assert reply.status == 503
        assert "exit status 1" in message(reply)
        assert "unknown architecture" in message(reply)
    assert len(dealer.events("start")) == 1
    assert dealer.get("/v1/models/a").json()["status"]["failed"]
    assert dealer.chat("b").status == 200
    switch.unlink()
    time.sleep(1.1)
    assert dealer.chat("a").status == 200
    assert dealer.metric("dealer_requests_total", outcome="load_failed") == 3


def test_a_load_that_never_ends_times_out_and_frees_its_cards(dealer):
    two_models(dealer, "--x-load 999", load_timeout=1)
    assert "timed out" in message(dealer.chat("a"))
    assert dealer.chat("b").status == 200


def test_the_next_model_waits_for_vram_to_come_back_but_not_for_ever(dealer):
    machine = four_cards(dealer.folder / "machine")
    dealer.env |= machine.env
    two_models(dealer)
    for leaving, coming, comes_back in (("a", "b", True), ("b", "a", False)):
        dealer.chat(leaving)
        machine.gpus[0].set(vram_used=20 << 30)
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(dealer.chat, coming)
            eventually(lambda: not is_alive(dealer.events("start")[-1]["pid"]))
            time.sleep(0.5)
            assert dealer.metric("dealer_card_owner", model=leaving) == 1
            if comes_back:
                machine.gpus[0].set(vram_used=16 << 20)
            assert reply.result().status == 200


def test_running_out_of_memory_just_after_an_eviction_is_tried_again(dealer):
    switch = dealer.folder / "not yet released"
    switch.touch()
    two_models(dealer, f"--x-fail 'cudaMalloc failed: out of memory' --x-fail-if '{switch}'")
    assert "does not fit in ROCm0" in message(dealer.chat("a"))
    dealer.chat("b")
    time.sleep(1.1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.chat, "a")
        eventually(lambda: "just after an eviction" in dealer.log())
        switch.unlink()
        assert reply.result().status == 200


@pytest.mark.parametrize(
    "fault", [{"crash_after": 2}, {"cut_after": 2}, {"crash_after": 2, "mid_event": True}]
)
def test_a_broken_stream_raises_in_both_sdks_and_the_next_request_works(dealer, fault):
    two_models(dealer)
    request = {"model": "a", "messages": [], "max_tokens": 9, "stream": True}
    request["extra_body"] = {"x": {"tokens": 9, **fault}}
    for create in (
        openai.OpenAI(base_url=f"{dealer.url}/v1", api_key="-").chat.completions.create,
        anthropic.Anthropic(base_url=dealer.url, api_key="-").messages.create,
    ):
        stream = create(**request)
        next(stream)
        cause = "exit status 134" if "crash_after" in fault else "before it was complete"
        with pytest.raises(Exception, match="(?i)connection" if "mid_event" in fault else cause):
            list(stream)
    assert dealer.chat("a").status == 200
    assert dealer.metric("dealer_requests_total", outcome="backend_error") == 2


def test_a_crash_or_a_dropped_connection_is_a_502_and_nothing_runs_twice(dealer):
    two_models(dealer)
    crashed = dealer.chat("a", id=1, crash_after=0)
    assert (crashed.status, dealer.chat("a", id=2, drop=True).status) == (502, 502)
    assert "a crashed (exit status 134)" in message(crashed)
    for n in range(3, 9):  # the backend closes its connection after each stream
        assert dealer.chat("a", stream=True, id=n).data.endswith(b"[DONE]\n\n")
    assert [event["id"] for event in dealer.events("request")] == list(range(1, 9))


def test_the_backends_own_error_event_is_passed_on_and_counted(dealer):
    two_models(dealer)
    assert dealer.chat("a", stream=True, error_after=1).data.endswith(b'"pool is full"}}\n\n')
    assert dealer.metric("dealer_requests_total", outcome="backend_error") == 1


def test_an_idle_backends_death_is_noticed(dealer):
    two_models(dealer)
    os.kill(dealer.chat("a").json()["echo"]["pid"], signal.SIGKILL)
    eventually(lambda: dealer.metric("dealer_card_owners", card="ROCm0") == 0)
    assert "a crashed (killed by signal SIGKILL" in dealer.log()
    assert dealer.chat("a").status == 200


@pytest.mark.parametrize("launcher", ["", "setsid"])
def test_the_next_model_waits_until_a_stubborn_wrappers_child_is_killed(dealer, launcher):
    cmd = script(dealer, f'{launcher} {dealer.standin("--x-ignore-term")} "$@" &\nwait')
    two_models(dealer, cmd=cmd, timeouts={"stop": 0.5})
    child = dealer.chat("a").json()["echo"]["pid"]
    assert dealer.chat("b").status == 200
    assert not is_alive(child)


def test_killing_the_proxy_leaves_no_backend_and_runs_stop_cmd(dealer):
    cmd = script(dealer, f'setsid {dealer.standin("--x-ignore-term")} "$@" &\nwait')
    two_models(dealer, cmd=cmd, stop_cmd=f"touch {dealer.folder}/stopped")
    reply = dealer.chat("a", stream=True, stall_after=1)
    [backend] = dealer.events("start")
    dealer.process.kill()
    eventually(lambda: not is_alive(backend["pid"]))
    eventually((dealer.folder / "stopped").exists)
    assert not os.path.exists(backend["argv"][backend["argv"].index("--host") + 1])  # noqa: PTH110
    with pytest.raises(urllib3.exceptions.ProtocolError):
        reply.read()


def test_megabytes_of_output_that_is_not_utf8_block_nothing(dealer):
    two_models(dealer, "--x-spew 8000000")
    assert [dealer.chat("a").status for _ in range(3)] == [200] * 3
    assert len(dealer.log()) < 10_000
