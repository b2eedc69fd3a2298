"""A hung card and a broken history file, under the running proxy."""

import asyncio

import pytest

from proxy.observe.history_db import FILE_NAME, HistoryDb
from proxy.paths import state_folder
from tests.support.dealer import eventually
from tests.support.sysfs import four_cards


def rivals(dealer):
    model = {"groups": ["solo"], "cmd": dealer.standin()}
    return {"groups": {"solo": {"cards": ["ROCm0"]}}, "models": {"a": model, "b": model}}


def test_a_hung_sensor_holds_up_no_swap_scrape_or_exit(dealer, tmp_path):
    machine = four_cards(tmp_path / "machine")
    dealer.start(rivals(dealer), machine.env)
    eventually(lambda: dealer.metric("dealer_card_power_watts"))
    with machine.gpus[0].hung():
        for model in "ab" * 4:
            assert dealer.chat(model).status == 200
        assert dealer.metric("dealer_card_silent", card="ROCm0") == 1
        assert b"dealer_card_power_watts{" not in dealer.get("/metrics").data
        assert dealer.stop() == 0
    assert dealer.log().count("ROCm0 has no readings") == 1


def test_requests_and_spans_outlast_a_restart_without_their_text(dealer):
    for model in "ab":
        dealer.start(rivals(dealer))
        body = {"model": model, "messages": [{"role": "user", "content": "my-secret-words"}]}
        assert dealer.post("/v1/chat/completions", body).status == 200
        assert dealer.stop() == 0

    async def stored():
        db = HistoryDb(state_folder(dealer.env))
        await db.open()
        found = await db.requests(), await db.timeline(0), db.path
        await db.close()
        return found

    requests, spans, path = asyncio.run(stored())
    assert [(record.id, record.model) for record in requests] == [(2, "b"), (1, "a")]
    assert [(span.model, span.stop_reason) for span in spans] == [(m, "shutdown") for m in "ab"]
    assert b"my-secret-words" not in path.read_bytes()


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("x" * 999), lambda p: p.mkdir()])
def test_a_history_that_cannot_be_used_costs_no_request(dealer, spoil):
    folder = state_folder(dealer.env)
    folder.mkdir(parents=True)
    spoil(folder / FILE_NAME)
    dealer.start(rivals(dealer))
    assert dealer.chat("a").status == 200
    assert len(eventually(lambda: dealer.get("/api/history").json()["requests"])) == 1
    assert dealer.stop() == 0
    assert dealer.log().count("cannot be used") == 1
