"""The operator's control over requests and cards: seeing, ranking, cancelling and holding."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.dealer import Dealer, eventually
from tests.support.status import GROUPS, layout, on

CHAT = "/v1/chat/completions"


def live(dealer):
    return dealer.get("/api/requests").json()["requests"]


def ended(dealer):
    return dealer.get("/api/history").json()["requests"]


def last_line(response):
    return json.loads(response.data.splitlines()[-1])


def test_requests_queue_for_a_slot_by_priority_and_can_be_cancelled(dealer):
    dealer.start(layout(dealer, {"one": on(dealer, "solo", "--x-slots 1")}))
    running = dealer.chat("one", stream=True, id="running", stall_after=2)
    with ThreadPoolExecutor() as pool:
        replies = {}
        for name, headers in [
            ("title", {"X-Dealer-Task": "title_generation"}),
            ("agent", {"User-Agent": "agent/1"}),
            ("unwanted", {}),
            ("person", {"X-Dealer-Priority": "High"}),
        ]:
            replies[name] = pool.submit(dealer.chat, "one", headers=headers, id=name)
            eventually(lambda: len(live(dealer)) == len(replies) + 1)
        first, person, agent, unwanted, title = live(dealer)
        assert first["phase"] == "output" and first["generated_tokens"] >= 2
        assert {r["phase"] for r in (title, agent, person)} == {"slot"}
        assert [r["priority"] for r in (title, agent, person)] == ["low", "normal", "high"]
        assert agent["client"] == "agent/1 127.0.0.1"
        for request in (unwanted, first):
            assert dealer.post(f"/api/requests/{request['id']}/cancel").status == 200
        assert replies["unwanted"].result().status == 499
    assert b"the operator cancelled this request" in running.data
    assert [e["id"] for e in dealer.events("request")] == ["running", "person", "agent", "title"]
    shown = dealer.get(f"/api/requests/{title['id']}").json()
    assert shown["seconds"]["slot"] > 0 == shown["seconds"]["load"]
    assert dealer.post(f"/api/requests/{title['id']}/cancel").status == 404
    assert dealer.chat("one", headers={"X-Dealer-Priority": "urgent"}).status == 400


def test_the_phases_of_a_request_add_up_to_its_time(dealer):
    dealer.start(layout(dealer, {"slow": on(dealer, "solo", "--x-load 0.5")}))
    dealer.chat("slow", stream=True, prefill=0.4, tokens=4, pause=0.1).read()
    [record] = eventually(lambda: ended(dealer))
    seconds = record["seconds"]
    assert seconds["load"] >= 0.5 and seconds["prefill"] >= 0.4 and seconds["output"] >= 0.2
    assert sum(seconds.values()) - seconds["output"] == pytest.approx(
        record["first_token_seconds"], abs=0.001
    )


def test_refused_requests_are_accounted_for_without_free_text(dealer):
    dealer.start(layout(dealer))
    for path, body in [(CHAT, {"model": "gpt-4o"}), (CHAT, {}), ("/v2/chat", {})]:
        dealer.post(path, body)
    dealer.post(CHAT, {"model": 'it\'s my "secret"; really'})
    unknown, unnamed, no_route, _ = records = ended(dealer)
    assert {record["outcome"] for record in records} == {"refused"}
    assert "gpt-4o" in unknown["error"] and "gpt-4o" in dealer.log()
    assert (unnamed["status"], no_route["status"], no_route["route"]) == (400, 404, "/v2/chat")
    assert "secret" not in json.dumps(records) + dealer.log()


def test_a_guest_may_only_list_models_and_ask_them_at_its_own_priority(dealer):
    guest = {"name": "guest", "key": "guest-key", "role": "use", "priority": "low"}
    dealer.start(layout(dealer, api_keys=["own-key", guest]))
    as_guest = {"Authorization": "Bearer guest-key", "X-Dealer-Priority": "high"}
    assert dealer.chat("solo", headers=as_guest).status == 200
    assert dealer.get("/v1/models", headers=as_guest).status == 200
    [record] = eventually(lambda: ended(dealer))
    assert (record["client"], record["priority"]) == ("guest", "low")
    reads = ("/api/logs", "/api/history", "/api/status", "/api/requests/1", "/metrics")
    for path in (*reads, "/upstream/solo/props", "/slots?model=solo"):
        assert dealer.get(path, headers=as_guest).status == 403, path
    writes = ("/api/unload", "/models/unload", "/api/holds", "/api/claims", "/lora-adapters")
    for path in (*writes, "/api/requests/1/cancel", "/upstream/solo/tokenize"):
        assert dealer.post(path, {"model": "solo"}, headers=as_guest).status == 403, path


def test_a_capture_shows_both_bodies_and_the_first_difference(dealer):
    def ask(time):
        messages = [
            {"role": "system", "content": f"It is {time}."},
            {"role": "user", "content": "?"},
        ]
        dealer.post(CHAT, {"model": "alias", "messages": messages})
        return dealer.get(f"/api/requests/{ended(dealer)[-1]['id']}").json()

    config = layout(dealer, {"named": on(dealer, "solo", aliases=["alias"])})
    dealer.start(config)
    assert ask("9:00")["capture"] is None
    dealer.reload(config | {"capture": "1MiB"})
    earlier, capture = ask("10:00"), ask("10:01")["capture"]
    assert [json.loads(capture[k])["model"] for k in ("sent", "forwarded")] == ["alias", "named"]
    assert capture["first_difference"] == {
        "earlier_request": earlier["id"],
        "path": "messages[0].content",
        "earlier": "It is 10:00.",
        "later": "It is 10:01.",
    }
    dealer.reload(config)
    assert dealer.get(f"/api/requests/{earlier['id']}").json()["capture"] is None


def test_a_hold_refuses_at_once_spares_other_groups_and_outlasts_a_restart(dealer):
    either = {"groups": ["solo", "spare"], "cmd": dealer.standin()}
    models = {"solo": on(dealer, "solo", preload=True), "either": either}
    config = {"groups": GROUPS, "models": models}
    dealer.start(config)
    endless = dealer.chat("solo", stream=True, stall_after=1)
    held = last_line(dealer.post("/api/holds", {"cards": ["rocm0"], "force": True}))
    assert (held["event"], held["cards"]) == ("held", ["ROCm0"])
    assert b"the operator ended this reply" in endless.data
    dealer.stop()
    dealer.start(config)
    refused = dealer.chat("solo")
    assert refused.status == 503 and "until `llama-dealer release`" in refused.data.decode()
    assert dealer.chat("either").status == 200
    assert [event["cards"] for event in dealer.events("start")] == [["ROCm0"], ["ROCm1"]]
    assert dealer.post("/api/holds/release", {"id": held["id"] + 1}).status == 404
    assert len(dealer.post("/api/holds/release", {}).json()["released"]) == 1
    assert dealer.chat("solo").status == 200

    assert last_line(dealer.post("/api/holds", {"seconds": 2}))["event"] == "held"
    assert dealer.chat("either").status == 503
    eventually(lambda: dealer.chat("either").status == 200)
    for body in ({"seconds": -1}, {"cards": ["ROCm9"]}, {"cards": []}, {"cmd": "true"}):
        assert dealer.post("/api/holds", body).status == 400


def test_a_forced_unload_ends_the_replies_with_an_error(dealer):
    dealer.start(layout(dealer))
    doomed, spared = (dealer.chat(name, stream=True, stall_after=1) for name in ("solo", "pair"))
    assert last_line(dealer.post("/api/unload", {"model": "solo", "force": True}))["models"]
    assert b"the operator ended this reply" in doomed.data
    assert [request["model"] for request in live(dealer)] == ["pair"]
    spared.close()


def test_holds_belong_to_one_proxy_and_an_unreadable_file_is_kept(dealer):
    config = {"groups": GROUPS, "models": {"solo": on(dealer, "solo")}}
    dealer.start(config).post("/api/holds", {})
    state = Path(dealer.env["XDG_STATE_HOME"])
    [file] = state.glob("llama-dealer/holds/*.json")
    with Dealer(dealer.folder / "second", {"XDG_STATE_HOME": str(state)}) as second:
        assert second.start(config).post("/api/holds/release", {}).json() == {"released": []}
    assert len(json.loads(file.read_text())["holds"]) == 1
    file.write_text('{"format": 2}')
    dealer.post("/api/holds/release", {})
    assert Path(f"{file}.unreadable").read_text() == '{"format": 2}'


def test_a_file_name_that_is_not_utf_8_does_not_spoil_the_log(dealer):
    (folder := dealer.folder / "models").mkdir()
    (folder / os.fsdecode(b"caf\xe9.gguf")).write_text("cut off")
    config = {"folders": [{"path": str(folder), "cmd": dealer.standin()}], "groups": GROUPS}
    dealer.start(config | {"models": {"solo": on(dealer, "solo")}})
    assert b"caf" in dealer.get("/api/logs").data
