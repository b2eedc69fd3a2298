"""A sweep beside a running proxy. The `dealer` fixture fails a test if a card had two owners."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from proxy.process import procfs
from tests.support.dealer import eventually, is_alive
from tests.support.sweeping import QUICK, backend, configure, finish, rows, sweep, sweeping

TWO = f"m {QUICK} --vary --x-speed 30"


@pytest.fixture
def hold(dealer):
    """While this file exists, the swept model does not answer."""
    path = dealer.folder / "hold"
    path.touch()
    return path


def two_models(dealer, other=None, **settings):
    models = {
        "m": {"cmd": backend(dealer, f"--device ROCm0 --x-hold {dealer.folder / 'hold'}")},
        "other": {"cmd": dealer.standin(cards="ROCm0"), **(other or {})},
    }
    return configure(dealer, models, **settings)


def measuring(dealer):
    return eventually(lambda: dealer.events("completion"), 60)[0]["pid"]


def claim(dealer):
    stream = dealer.post("/api/claims", {"cards": ["rocm0"]}, preload_content=False)
    return stream, (json.loads(chunk) for chunk in stream.read_chunked())


def test_it_takes_turns_with_real_traffic(dealer, hold):
    dealer.start(two_models(dealer, api_keys=["the-right-key"]))
    assert dealer.chat("other").status == 200
    with sweeping(dealer, TWO) as process, ThreadPoolExecutor() as pool:
        measuring(dealer)
        reply = pool.submit(dealer.chat, "other")
        eventually(lambda: dealer.states()["other"] == "loading")
        hold.unlink()
        assert reply.result().status == 200
        assert "through the proxy" in finish(process)
    assert [event["model"] for event in dealer.events("start")] == ["other", "m", "other", "m"]

    output = sweep(dealer, f"--api-key wrong {TWO}", status=1)
    assert "refused the API key" in output and len(dealer.events("start")) == 4


def test_a_pinned_model_in_the_way_is_named(dealer):
    dealer.start(two_models(dealer, {"pinned": True}))
    dealer.chat("other")
    assert "cannot get ROCm0: pinned other holds ROCm0; unload" in sweep(dealer, TWO, status=1)
    assert dealer.post("/api/claims", {"cards": ["ROCm0"]}).status == 503
    assert dealer.loaded() == {"other"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_stops_its_process_when_the_proxy_goes(dealer, hold, number):
    dealer.start(two_models(dealer))
    with sweeping(dealer, TWO) as process:
        pid = measuring(dealer)
        dealer.process.send_signal(number)
        assert "gave up ROCm0" in finish(process, 1)
    assert not is_alive(pid)
    dealer.process.wait(30)  # well short of timeouts.drain


def test_a_killed_sweeps_cards_wait_for_its_process(dealer, hold):
    dealer.start(two_models(dealer))
    with sweeping(dealer, TWO) as process, ThreadPoolExecutor() as pool:
        pid = measuring(dealer)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        [guardian] = set(map(int, children)) - {pid}
        os.kill(guardian, signal.SIGSTOP)  # so that the process outlives the sweep
        try:
            process.kill()
            reply = pool.submit(dealer.chat, "other")
            time.sleep(3)
            assert is_alive(pid) and not dealer.events("start", "other")
        finally:
            os.kill(guardian, signal.SIGCONT)
        assert reply.result().status == 200


def test_a_proxy_that_starts_in_mid_sweep_is_used(dealer, hold):
    config = two_models(dealer)
    with sweeping(dealer, TWO) as process:
        measuring(dealer)
        dealer.start(config)
        hold.unlink()
        output = finish(process)
    assert output.index("works alone") < output.index("through the proxy")
    assert len(dealer.events("start", "m")) == 3  # the launch that it overlapped is run again
    assert [row["launches"] for row in rows(dealer)] == ["1", "1"]


def test_the_claims_route(dealer):
    dealer.start(two_models(dealer))
    for body in ({}, {"cards": "ROCm0"}, {"cards": [0]}, {"cards": ["ROCm0"], "cmd": "true"}):
        assert dealer.post("/api/claims", body).status == 400
    unknown = dealer.post("/api/claims", {"cards": ["ROCm7"]})
    assert unknown.status == 400 and "did you mean ROCm0" in unknown.json()["error"]["message"]
    assert dealer.post("/api/claims/none/release", {}).status == 404

    first, lines = claim(dealer)
    granted = next(line for line in lines if line["state"] == "granted")
    assert granted["cards"] == ["ROCm0"]
    impatient, impatient_lines = claim(dealer)
    assert next(impatient_lines) == {"state": "waiting", "holders": ["(sweep 1)"]}
    impatient.close()

    with subprocess.Popen(["sleep", "60"]) as sleeper:
        path, started = f"/api/claims/{granted['id']}/process", procfs.stat(sleeper.pid).started
        assert dealer.post(path, {"pid": "1", "started": 1}).status == 400
        assert not dealer.post(path, {"pid": sleeper.pid, "started": started + 1}).json()["watched"]
        sleeper.kill()
    # A process that cannot be watched gets time to go, unless the claim is released.
    first.close()
    _second, lines = claim(dealer)
    assert [next(lines)["state"] for _ in range(6)] == ["waiting"] * 6
    assert dealer.post(f"/api/claims/{granted['id']}/release", {}).status == 200
    granted = next(line for line in lines if line["state"] == "granted")
    dealer.post(f"/api/claims/{granted['id']}/release", {})
    assert list(lines)[-1] == {"state": "released"}
    assert dealer.chat("other").status == 200
