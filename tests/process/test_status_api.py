import json

import pytest

from tests.support.dealer import eventually
from tests.support.status import layout, model_status, on
from tests.support.sysfs import GIB, four_cards


def test_the_data_needs_a_key_and_the_page_does_not(dealer):
    dealer.start(layout(dealer, api_keys=["the-key"]))
    for path in ("/api/status", "/api/history", "/api/logs", "/api/logs?model=solo"):
        assert dealer.get(path, headers={}).status == 401
        assert dealer.get(path).status == 200
    for path in ("/api/load", "/api/unload"):
        assert dealer.post(path, {"model": "solo"}, headers={}).status == 401
    for path in ("/ui", "/ui/main.js"):
        answer = dealer.get(path, headers={})
        policy = answer.headers["Content-Security-Policy"]
        assert answer.status == 200
        assert "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert dealer.get("/ui/..%2fstatus.py").status == 404
    assert dealer.get("/api/load?model=solo").status == 405
    assert dealer.get("/api/history?after=-1").status == 400
    assert dealer.get("/api/logs?model=nobody").status == 404
    for body in ({}, {"model": 1}, {"all": "false"}):
        assert dealer.post("/api/unload", body).status == 400
    assert not dealer.events("start")


def test_the_forecast_is_what_a_load_then_does(dealer):
    either = {"groups": ["solo", "spare"], "cmd": dealer.standin()}
    dealer.start(layout(dealer, {"either": either, "pin": on(dealer, "spare", pinned=True)}))
    dealer.chat("solo")
    for name, cards, evicts in [
        ("either", ["ROCm1"], set()),
        ("all", ["ROCm3", "ROCm2", "ROCm1", "ROCm0"], {"solo", "either"}),
        ("pin", ["ROCm1"], {"all"}),
    ]:
        before, forecast = dealer.loaded(), model_status(dealer, name)["load"]
        assert (forecast["cards"], set(forecast["evicts"])) == (cards, evicts)
        end = json.loads(dealer.post("/api/load", {"model": name}).data.splitlines()[-1])
        assert (end["event"], end["cards"]) == ("loaded", cards)
        assert before - dealer.loaded() == evicts
    assert model_status(dealer, "all")["load"]["blocked_by"] == ["pin"]
    assert dealer.post("/api/load", {"model": "all"}).status == 503

    history = dealer.get("/api/history").json()
    ends = {span["model"]: span["stop_reason"] for span in history["spans"]}
    assert ends == {"solo": "conflict", "either": "conflict", "all": "conflict", "pin": None}
    news = dealer.get(f"/api/history?after={history['latest']}").json()
    assert news["spans"] == news["requests"] == []


def test_a_sweep_shows_as_a_holder_and_is_left_alone(dealer):
    dealer.start(layout(dealer))
    dealer.chat("solo")
    claim = dealer.post("/api/claims", {"cards": ["ROCm1"]}, preload_content=False)
    [owner] = eventually(lambda: dealer.get("/api/status").json()["cards"][1]["owners"])
    assert owner["model"] == "(sweep 1)"
    assert "would wait for (sweep 1); would evict solo" in (
        dealer.run("status", "--url", dealer.url).stdout
    )
    assert json.loads(dealer.post("/api/unload", {"all": True}).data.splitlines()[-1])[
        "models"
    ] == ["solo"]
    dealer.post("/models/load", {"model": "all"})
    [wait] = dealer.get("/api/status").json()["waiting"]
    assert wait["cause"] == "its cards are held for (sweep 1)"
    claim.close()


def test_energy_counts_only_where_every_card_has_a_meter(dealer, tmp_path):
    machine = four_cards(tmp_path / "machine")
    machine.gpus[0].set(vram_used=20 * GIB, busy_percent=90, watts=180, celsius=70)
    (machine.gpus[3].folder / "hwmon/hwmon3/power1_average").unlink()
    dealer.start(layout(dealer), machine.env)
    dealer.chat("pair")
    dealer.chat("solo", tokens=50)
    eventually(lambda: dealer.metric("dealer_energy_joules_total", model="pair"))

    def joules():
        return dealer.metric("dealer_energy_joules_total", model="solo")

    before, shown, after = eventually(joules), model_status(dealer, "solo"), joules()
    assert before - 1e-6 <= 50 / shown["tokens_per_watt_hour"] * 3600 <= after + 1e-6
    assert model_status(dealer, "pair")["tokens_per_watt_hour"] is None
    cards = dealer.get("/api/status").json()["cards"]
    readings = [cards[0][key] for key in ("vram_used", "busy", "watts", "celsius")]
    assert readings == pytest.approx([20 * GIB, 0.9, 180, 70])
    assert cards[3]["watts"] is None
    printed = dealer.run("status", "--url", dealer.url).stdout
    assert "ROCm0 solo 20.0/32.0 90% 180 W 70 °C" in " ".join(printed.split())
    assert "Tok/Wh" in printed


def test_a_load_that_nobody_reads_does_not_hold_up_the_shutdown(dealer):
    dealer.start(layout(dealer, {"slow": on(dealer, "solo", "--x-load 600")}))
    unread = dealer.post("/api/load", {"model": "slow"}, preload_content=False)
    assert dealer.stop() == 0
    assert json.loads(unread.read().splitlines()[-1])["event"] == "failed"


def test_a_reply_that_broke_off_is_not_said_to_have_had_no_tokens(dealer):
    dealer.start(layout(dealer))
    body = {"model": "solo", "messages": [], "stream": True, "x": {"cut_after": 2}}
    assert b"w1" in dealer.post("/v1/messages", body).data
    [request] = dealer.get("/api/history").json()["requests"]
    assert (request["prompt_tokens"], request["generated_tokens"]) == (10, None)
    assert "12 in (2 cached)" in dealer.log() and " 0 out" not in dealer.log()
