"""A card changes hands only when its process is known to be gone. The fixture checks that."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.dealer import Dealer, eventually, is_alive
from tests.support.sysfs import four_cards


def message(reply):
    return reply.json()["error"]["message"]


def rivals(dealer, **a):
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    return {"groups": {"first": {"cards": ["ROCm0"]}}, "models": models | {"a": models["a"] | a}}


def test_a_second_proxy_of_the_same_user_keeps_off_a_card_in_use(dealer):
    dealer.start(rivals(dealer)).chat("a")
    with Dealer(
        dealer.folder / "second", {"XDG_STATE_HOME": dealer.env["XDG_STATE_HOME"]}
    ) as second:
        config = rivals(dealer)
        config["models"]["spare"] = {"cmd": dealer.standin(cards="ROCm1")}
        second.start(config)
        assert f"another llama-dealer or sweep (process {dealer.process.pid})" in message(
            second.chat("b")
        )
        assert second.chat("spare").status == 200
        dealer.post("/api/unload", {"all": True})
        eventually(lambda: second.chat("b").status == 200)


def test_a_stop_without_descriptors_keeps_the_card_and_still_kills(dealer):
    config = rivals(dealer, cmd=dealer.standin("--x-ignore-term", "ROCm0"), ttl=1.5)
    dealer.start(config | {"timeouts": {"stop": 0.3}})
    stubborn = dealer.chat("a").json()["echo"]["pid"]
    proxy = psutil.Process(dealer.process.pid)
    limits = proxy.rlimit(resource.RLIMIT_NOFILE)
    proxy.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    eventually(lambda: not is_alive(stubborn))
    proxy.rlimit(resource.RLIMIT_NOFILE, limits)
    assert dealer.chat("b").status == 200


def test_a_detached_server_whose_stop_cmd_fails_keeps_its_card(dealer):
    allowed, pid_file = dealer.folder / "may-stop", dealer.folder / "pid"
    server = dealer.standin("--port ${PORT} --x-cards ROCm0")
    # Like a container, it is out of the proxy's reach: in another session, and without its mark.
    detach = f"env -u LLAMA_DEALER_LAUNCH setsid {server} >/dev/null 2>&1 & echo $! >{pid_file}"
    stop = f"test -e {allowed} && kill $(cat {pid_file}) && sleep 0.5"
    other = {"engine": "other", "groups": ["first"], "stop_cmd": f"sh -c '{stop}'"}
    dealer.start(rivals(dealer, cmd=f"sh -c '{detach}'", **other)).chat("a")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.chat, "b")
        try:
            eventually(lambda: "keeps its cards until it can" in dealer.log())
            assert not dealer.events("start", "b")
        finally:
            allowed.touch()
        assert reply.result().status == 200


def test_a_stop_cmd_gets_the_process_id(dealer):
    noted = dealer.folder / "noted"
    dealer.start(rivals(dealer, stop_cmd=f"sh -c 'echo $0 >{noted}' ${{PID}}"))
    pid = dealer.chat("a").json()["echo"]["pid"]
    dealer.chat("b")
    assert int(noted.read_text()) == pid


def test_any_load_that_fails_just_after_an_eviction_is_tried_again(dealer):
    busy = dealer.folder / "busy"
    busy.touch()
    dealer.start(rivals(dealer, cmd=dealer.standin(f"--x-fail EBUSY --x-fail-if {busy}", "ROCm0")))
    dealer.chat("b")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.chat, "a")
        eventually(lambda: "just after an eviction" in dealer.log())
        busy.unlink()
        assert reply.result().status == 200


def test_a_changed_model_file_ends_a_back_off(dealer):
    weights, broken = dealer.folder / "m.gguf", dealer.folder / "broken"
    weights.touch()
    broken.touch()
    flags = f"-m {weights} --x-fail truncated --x-fail-if {broken}"
    dealer.start(rivals(dealer, cmd=dealer.standin(flags, "ROCm0")))
    while len(dealer.events("start")) < 3:  # the back-off is now at its longest, 8 s
        dealer.post("/api/load", {"model": "a"})
    broken.unlink()
    assert "tried again in" in message(dealer.chat("a"))
    weights.write_bytes(b"whole")
    assert dealer.chat("a").status == 200


def test_a_hung_sensor_and_a_file_that_blocks_delay_no_swap(dealer):
    machine, sleeping = four_cards(dealer.folder / "machine"), dealer.folder / "nas.gguf"
    os.mkfifo(sleeping)
    config = rivals(dealer)
    config["models"]["unused"] = {"cmd": dealer.standin(f"-m {sleeping}", "ROCm1")}
    with machine.gpus[0].hung():
        dealer.start(config, machine.env)
        for name in "ab" * 5:
            assert dealer.get("/v1/models").status == dealer.chat(name).status == 200
        assert dealer.metric("dealer_launches_total") == 10
        assert psutil.Process(dealer.process.pid).num_threads() < 10
        assert dealer.stop() == 0


def test_a_request_that_is_refused_with_429_starts_no_load(dealer):
    config = rivals(dealer)
    config["models"]["free"] = {"cmd": dealer.standin(cards="ROCm1")}
    dealer.start(config | {"limits": {"queue": 1}})
    running = dealer.chat("a", stream=True, stall_after=1)
    with ThreadPoolExecutor() as pool:
        pool.submit(dealer.chat, "b")
        eventually(lambda: dealer.metric("dealer_queued_requests"))
        assert dealer.chat("free").status == 429
        running.close()
    assert "loading free" not in dealer.log()


def test_adding_a_group_leaves_the_running_backend_alone(dealer):
    groups = {"first": {"cards": ["ROCm0"]}, "second": {"cards": ["ROCm1"]}}

    def config(*names):
        return {"groups": groups, "models": {"a": {"cmd": dealer.standin(), "groups": list(names)}}}

    pid = dealer.start(config("first")).chat("a").json()["echo"]["pid"]
    dealer.reload(config("first", "second"))
    assert dealer.chat("a").json()["echo"]["pid"] == pid
