"""The KV store when disks, budgets and backends fail, and when the configuration changes."""

import json
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from tests.support.dealer import eventually

_topics = count()


class Talk:
    """A conversation with a stand-in, of 2,000 words at first."""

    def __init__(self, dealer, model="a"):
        self.dealer, self.model = dealer, model
        self.messages = [{"role": "user", "content": f"topic{next(_topics)} " * 2000}]
        self.ask()

    def ask(self, **more):
        """Send the next turn, and return whether most of it was cached."""
        body = {"model": self.model, "messages": self.messages} | more
        response = self.dealer.post("/v1/chat/completions", body)
        assert response.status == 200, response.data
        reply = response.json()
        self.messages += [reply["choices"][0]["message"], {"role": "user", "content": "more " * 50}]
        return reply["timings"]["cache_n"] > reply["timings"]["prompt_n"]


def config(dealer, flags="", private=False, **kv_cache):
    """`a` and `b` share a card, so each evicts the other."""
    models = {name: {"cmd": dealer.standin(flags, cards="ROCm0")} for name in "ab"}
    models["a"]["kv_cache"] = not private
    kv_cache = {"folder": str(dealer.folder / "kv")} | kv_cache
    return {"models": models, "kv_cache": kv_cache, "timeouts": {"turn": 0}}


def stored(folder, model="a"):
    """The number of a model's conversations in a folder."""
    manifests = [json.loads(path.read_text()) for path in folder.glob("v2/snapshots/*.json")]
    return sum(m["model"] == model and not m["prediction"] for m in manifests)


def last_miss(dealer):
    requests = dealer.get("/api/history").json()["requests"]
    return max(requests, key=lambda request: request["id"])["cache_miss"]


def test_a_conversation_outlasts_a_restart_and_only_its_user_can_read_it(dealer):
    for former in ("snapshots/old", "work", "distrusted"):
        (dealer.folder / "kv/v1" / former).mkdir(parents=True)
    talk = Talk(dealer.start(config(dealer)))
    assert dealer.stop() == 0
    dealer.start(config(dealer))
    assert talk.ask()
    assert last_miss(dealer) is None
    assert dealer.metric("dealer_kv_saved_seconds_total", model="a") == pytest.approx(20, abs=1)
    assert dealer.metric("dealer_kv_disk_bytes") > 40_000
    assert [path.name for path in (dealer.folder / "kv").iterdir()] == ["v2"]
    files = [dealer.folder / "kv/v2", *dealer.folder.glob("kv/v2/snapshots/*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o700, 0o600}


def test_the_prediction_check_is_repeated_for_another_command_and_not_for_a_swap(dealer):
    talk = Talk(dealer.start(config(dealer)))
    dealer.chat("b")
    assert talk.ask()
    assert len(dealer.events("check")) == 1
    dealer.reload(config(dealer, "--threads 3"))
    assert talk.ask()
    assert len(dealer.events("check")) == 2


def test_with_room_for_one_of_two_conversations_one_stays_warm(dealer):
    dealer.start(config(dealer, budget=85_000))  # each takes 42 kB, and each reference 6 kB
    first, second = Talk(dealer, "a"), Talk(dealer, "b")
    assert [(first.ask(), second.ask()) for _ in range(2)] == [(True, False)] * 2
    assert "budget has no room" in last_miss(dealer)
    assert not dealer.events("save", "b")
    assert dealer.metric("dealer_kv_disk_bytes") <= 85_000


def test_a_save_that_fails_is_not_repeated(dealer):
    talk = Talk(dealer.start(config(dealer, "--x-break save")))
    for _ in range(2):
        dealer.chat("b")
        assert not talk.ask()
    assert len(dealer.events("save")) == 1
    assert "a save of that size has failed" in last_miss(dealer)
    assert len(list(dealer.folder.glob("kv/v2/snapshots/*.state"))) == 1  # the reference


def test_a_save_that_takes_longer_than_its_prefill_is_not_repeated(dealer):
    talk = Talk(dealer.start(config(dealer, "--x-save 0.6")))
    for _ in range(2):  # each turn's new words take 0.5 s to prefill
        dealer.chat("b")
        assert talk.ask()
    assert len(dealer.events("save")) == 1


def test_a_backend_that_dies_in_a_restore_is_replaced_and_the_request_answered(dealer):
    talk = Talk(dealer.start(config(dealer, "--x-break restore")))
    dealer.chat("b")
    assert not talk.ask()
    assert len(dealer.events("restore")) == 1
    assert len(dealer.events("start", "a")) == 3
    assert last_miss(dealer) == "the server failed while restoring its snapshot"


def test_a_lack_of_descriptors_during_a_restore_costs_no_backend_and_no_snapshot(dealer):
    # The limit falls once the snapshot is chosen, and rises a moment later.
    short_of_descriptors = """
import resource, runpy, threading
from proxy.kv.transfers import Transfers

async def restore(*arguments, restore=Transfers.restore, kind=resource.RLIMIT_NOFILE):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (8, limits[1]))
    threading.Timer(0.5, resource.setrlimit, (kind, limits)).start()
    return await restore(*arguments[:3], None)

Transfers.restore = restore
runpy.run_module("proxy", None, "__main__")
"""
    dealer.program = [sys.executable, "-c", short_of_descriptors]
    talk = Talk(dealer.start(config(dealer)))
    dealer.chat("b")
    assert talk.ask()
    assert len(dealer.events("start", "a")) == 2


@pytest.mark.parametrize("change", [{"private": True}, {"enabled": False}])
def test_turning_it_off_writes_nothing_and_deletes_what_was_stored(dealer, change):
    talk = Talk(dealer.start(config(dealer)))
    Talk(dealer, "b")
    assert talk.ask()
    saves = len(dealer.events("save"))
    dealer.reload(config(dealer, **change))
    dealer.chat("b")
    dealer.stop()
    assert len(dealer.events("save")) == saves
    assert stored(dealer.folder / "kv", "a") == 0
    assert stored(dealer.folder / "kv", "b") == ("private" in change)


def test_a_new_folder_takes_over_at_once_and_the_old_one_is_emptied(dealer):
    old, new = dealer.folder / "kv", dealer.folder / "other"
    talk = Talk(dealer.start(config(dealer)))
    dealer.chat("b")
    assert talk.ask()
    dealer.reload(config(dealer, folder=str(new)))
    assert talk.ask()
    dealer.chat("b")
    eventually(lambda: stored(new) == 1)
    assert not [path for path in old.rglob("*") if path.is_file()]
    assert talk.ask()


@pytest.mark.parametrize("is_the_same", [False, True])
def test_a_folder_that_was_left_while_the_proxy_was_stopped_is_emptied(dealer, is_the_same):
    old, new = dealer.folder / "kv", dealer.folder / "elsewhere"
    talk = Talk(dealer.start(config(dealer)))
    assert dealer.stop() == 0
    assert stored(old) == 1
    if is_the_same:
        new.symlink_to(old)
    dealer.start(config(dealer, folder=str(new)))
    assert talk.ask() == is_the_same
    assert dealer.stop() == 0
    assert stored(old) == is_the_same


def test_odd_requests_among_long_ones_are_passed_on(dealer):
    talk = Talk(dealer.start(config(dealer)))
    for odd in ({"n": 2}, {"id_slot": 2}, {"id_slot": "x"}, {"tools": 7}, {"messages": [1, None]}):
        talk.ask(**odd)
    dealer.chat("b")
    assert talk.ask()


def test_a_batch_of_prompts_that_never_return_stops_being_saved(dealer):
    dealer.start(config(dealer, "--cache-ram 0 --x-slots 1"))
    talks = [Talk(dealer) for _ in range(25)]
    assert len(dealer.events("save")) == 16
    assert talks[0].ask()
    Talk(dealer)
    Talk(dealer)
    assert len(dealer.events("save")) == 18


def new_session(dealer, timeout=120, **script):
    messages = [{"role": "system", "content": "rules " * 2000}, {"role": "user", "content": "Hi"}]
    body = {"model": "a", "messages": messages, "x": script}
    return dealer.post("/v1/chat/completions", body, timeout=timeout)


def test_a_system_prompt_that_was_saved_with_other_flags_says_so(dealer):
    new_session(dealer.start(config(dealer)))
    dealer.reload(config(dealer, "--cache-type-k q8_0"))
    new_session(dealer)
    assert last_miss(dealer) == "saved with other flags"
    assert dealer.metric("dealer_cached_tokens_total") == 0  # though the replies say otherwise


def test_a_system_prompts_own_prefill_is_booked_as_prefill_even_if_it_is_cancelled(dealer):
    dealer.start(config(dealer))
    with ThreadPoolExecutor() as pool:
        pool.submit(new_session, dealer, prefill=100)
        eventually(lambda: dealer.events("prefill"))
        time.sleep(0.3)
        assert dealer.post("/api/requests/1/cancel").status == 200
    (request,) = eventually(lambda: dealer.get("/api/history").json()["requests"])
    assert request["seconds"]["prefill"] >= 0.3


def test_a_request_that_leaves_a_hung_restore_is_not_cut_on_the_next_backend(dealer):
    settings = config(dealer, "--x-break slow-restore")
    settings["timeouts"] |= {"batch": 3, "stop": 0.1}
    talk = Talk(dealer.start(settings))
    dealer.chat("b")
    assert not talk.ask(x={"prefill": 1.5})


def test_what_must_not_be_saved_is_not_saved_under_the_name_of_a_refused_request(dealer):
    dealer.start(config(dealer, "--x-slots 1"))
    private = [{"role": "user", "content": "secret " * 2000}]
    other = [{"role": "user", "content": "other " * 2000}]
    ask = partial(dealer.post, "/v1/messages")
    ask({"model": "a", "messages": private, "extra_params": {"cache_prompt": False}})
    ask({"model": "a", "messages": other, "x": {"status": 400, "error": {"message": "no"}}})
    dealer.chat("b")
    assert not dealer.events("save")


def test_a_body_with_a_byte_order_mark_gets_its_system_prompt_saved(dealer):
    dealer.start(config(dealer))
    messages = [{"role": "system", "content": "rule " * 2000}, {"role": "user", "content": "hi"}]
    body = json.dumps({"model": "a", "messages": messages}).encode("utf-8-sig")
    assert dealer.request("POST", "/v1/chat/completions", body=body).status == 200
    assert dealer.events("save")


def test_one_new_system_prompt_does_not_hold_up_another(dealer):
    def ask(word, prefill):
        system = {"role": "system", "content": f"{word} " * 2000}
        messages = [system, {"role": "user", "content": "hi"}]
        body = {"model": "a", "messages": messages, "x": {"prefill": prefill}}
        return dealer.post("/v1/chat/completions", body).status

    dealer.start(config(dealer))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, "slow", 999)
        eventually(lambda: dealer.events("prefill"))
        assert ask("quick", 0) == 200
        dealer.post("/api/unload", {"all": True, "force": True})
        assert slow.result() == 499
