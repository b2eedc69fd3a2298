"""A long prompt is prefilled on idle cards, and answered on the model's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dealer import eventually
from tests.support.kv_box import HYBRID, Box, Conversation, prose


@pytest.fixture
def start(dealer, llama_server, models):
    def start(args):
        box = Box(dealer, llama_server, models)
        prefill = {"groups": ["idle"], "args": args, "min_tokens": 800}
        main = box.model(HYBRID, "-fa off", groups=["main"], prefill=prefill)
        return box.start({"m": main, "rival": box.model(HYBRID, groups=["idle"])})

    return start


def prompt_tokens(dealer, group):
    return dealer.metric("dealer_prompt_tokens_total", model="m", group=group) or 0


def test_a_handed_over_turn_predicts_what_a_local_one_does(dealer, start):
    box = start("-ub 256")
    Conversation(box, "m").send(prose(100))
    assert dealer.metric("dealer_launches_total") == 1
    Conversation(box, "m").assert_predicts_as_if_cold(question=prose(1500))
    assert prompt_tokens(dealer, "idle") == pytest.approx(1500, abs=50)
    dealer.post("/api/unload", {"model": "m"})
    assert not box.pids("m")


def test_the_cards_are_only_taken_when_free_and_given_up_in_mid_prefill(dealer, start):
    box = start("-ub 1 -b 32")  # slow enough to be interrupted
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(Conversation(box, "m").send, prose(3000))
        eventually(lambda: "loaded m on CPU0" in dealer.log())
        Conversation(box, "rival").send()
        turn.result()
    Conversation(box, "m").send(prose(1000))
    assert dealer.loaded() == {"m", "rival"}
    assert (prompt_tokens(dealer, "idle"), prompt_tokens(dealer, "main") > 4000) == (0, True)


def test_a_prefill_group_that_is_slower_or_broken_is_left_out(dealer, start):
    box = start("-ub 1 -b 32")
    for words in (600, 900, 900):
        Conversation(box, "m").send(prose(words))
    assert prompt_tokens(dealer, "idle") == pytest.approx(900, abs=50)

    broken = box.model(HYBRID, groups=["main"], prefill={"groups": ["idle"], "min_tokens": 800})
    broken["prefill"]["args"] = "--lora /dev/null"
    dealer.stop()  # so that no speed is known, and the group is tried
    box.start({"m": broken, "rival": box.model(HYBRID, groups=["idle"])})
    Conversation(box, "m").send(prose(900))
    assert "m failed to load" in dealer.log()


def test_a_forced_hold_on_the_prefill_cards_does_not_end_the_request(dealer, start):
    box = start("-ub 1 -b 32")
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(Conversation(box, "m").send, prose(3000))
        eventually(lambda: "loaded m on CPU0" in dealer.log())
        dealer.post("/api/holds", {"cards": ["CPU0"], "force": True})
        turn.result()
    assert prompt_tokens(dealer, "main") >= 3000


def test_a_request_that_a_hold_will_refuse_is_not_prefilled_first(dealer, start):
    conversation = Conversation(start(""), "m")
    conversation.messages = [{"role": "user", "content": prose(1500)}]
    dealer.post("/api/holds", {"cards": ["CPU1"]})
    assert dealer.post(conversation.route, conversation.body(1)).status == 503
    assert not dealer.metric("dealer_launches_total", model="m")
