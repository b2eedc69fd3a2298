"""Swaps, time slices, lingering, failures and reloads, each as a short conversation."""

import math

import pytest

from proxy.records import Reason
from proxy.scheduler import events
from proxy.scheduler.specs import Policy, can_coexist
from proxy.scheduler.timeslice import linger_seconds
from tests.support.rig import Rig, spec


def test_waiters_share_one_load_and_disjoint_models_load_side_by_side():
    rig = Rig(chat="01", coder="23")
    assert rig.request("a", "chat") == ["launch chat on 01"]
    assert rig.request("b", "chat") == []
    assert rig.request("c", "coder") == ["launch coder on 23"]
    assert rig.ready("chat") == ["grant a", "grant b"]
    assert rig.request("d", "chat") == ["grant d"]


def test_only_conflicting_models_go_and_the_launch_waits_for_all_of_them():
    rig = Rig(a="0", b="1", c="3", wide="012")
    for model in "abc":
        rig.load(model)
    assert sorted(rig.request("r", "wide")) == ["evict a: conflict", "evict b: conflict"]
    assert rig.stopped("a") == []
    assert rig.stopped("b") == ["launch wide on 012"]


def test_a_busy_model_keeps_its_cards_for_a_time_slice_and_no_longer():
    rig = Rig(chat="01", coder="12")
    rig.load("chat", seconds=10)
    rig.request("a", "chat")
    assert rig.request("b", "coder") == []
    rig.wait(39)  # there and back costs 20 s, and a time slice is twice that
    assert rig.request("c", "chat") == ["grant c"]
    rig.wait(2)
    assert rig.request("d", "chat") == []
    assert rig.release("a") == []
    assert rig.release("c") == ["evict chat: conflict"]
    assert rig.stopped("chat") == ["launch coder on 12"]
    assert rig.ready("coder") == ["grant b"]


def test_a_time_slice_is_capped():
    rig = Rig(Policy(max_time_slice=300), chat="0", coder="0")
    rig.load("chat", seconds=120)
    rig.request("a", "chat")
    rig.request("b", "coder")
    rig.wait(301)
    assert rig.request("c", "chat") == []


def test_draining_ends_when_the_rival_leaves():
    rig = Rig(chat="0", coder="0")
    rig.load("chat")
    rig.request("a", "chat")
    rig.wait(100)
    rig.request("b", "coder")
    assert rig.request("c", "chat") == []
    assert rig.release("b") == ["grant c"]


def test_an_idle_victim_serves_on_while_another_has_its_time_slice():
    rig = Rig(a="0", b="1", wide="01")
    rig.load("a")
    rig.load("b")
    rig.request("busy", "b")
    assert rig.request("w", "wide") == []
    assert rig.request("quick", "a") == ["grant quick"]


def follow_ups(rig, model, gap, count=3):
    for _ in range(count):
        assert rig.request("step", model) == ["grant step"]
        rig.release("step")
        rig.wait(gap)


def test_it_lingers_for_a_follow_up_only_where_they_have_been_coming():
    for gap, lingers in ((1, True), (60, False)):
        rig = Rig(agent="0", other="0")
        rig.load("agent", seconds=100 if lingers else 20)
        follow_ups(rig, "agent", gap, count=1)
        rig.request("a", "agent")
        rig.request("b", "other")
        assert rig.release("a") == ([] if lingers else ["evict agent: conflict"])


def test_a_linger_ends_soon_when_no_follow_up_comes():
    rig = Rig(agent="0", other="0")
    rig.load("agent", seconds=10)
    follow_ups(rig, "agent", gap=1)
    assert rig.request("b", "other") == []
    assert rig.wait(3) == ["evict agent: conflict"]


def test_a_linger_never_outlasts_the_cost_of_the_swap():
    assert linger_seconds([9, 9, 9], cost=10, waiters=1) == 10
    assert linger_seconds([9, 9, 9], cost=10, waiters=5) == 0
    assert linger_seconds([math.inf] * 3, cost=10, waiters=1) == 0


def test_one_client_that_alternates_is_never_held_up():
    rig = Rig(a="0", b="0")
    rig.load("b")
    for model, other in ["ab", "ba"] * 4:
        assert rig.request("r", model) == [f"evict {other}: conflict"]
        rig.stopped(other)
        rig.ready(model)
        rig.release("r")


def test_a_load_that_nobody_waits_for_is_aborted_once_its_cards_are_wanted():
    rig = Rig(a="0", b="0")
    rig.request("r", "a")
    assert rig.release("r") == []
    assert rig.request("s", "b") == ["evict a: abandoned"]


def test_a_short_load_may_use_reserved_cards_until_they_are_needed():
    rig = Rig(small="0", busy="1", wide="01")
    rig.load("small", seconds=5)
    rig.send(events.UnloadAsked("small"))
    rig.stopped("small")
    rig.load("busy", seconds=50)
    rig.request("a", "busy")
    rig.request("w", "wide")
    assert rig.request("s", "small") == ["launch small on 0"]
    assert rig.ready("small", after=5) == ["grant s"]
    rig.wait(200)
    assert rig.request("t", "small") == []


def test_placement_prefers_a_free_card_then_the_cheaper_victim():
    rig = Rig(roamer="0 1", fixed="0")
    rig.load("roamer")
    rig.request("a", "fixed")
    rig.stopped("roamer")
    rig.ready("fixed")
    rig.release("a")
    assert rig.request("b", "roamer") == ["launch roamer on 1"]

    rig = Rig(roamer="0 1", slow="0", quick="1")
    rig.load("slow", seconds=100)
    rig.load("quick", seconds=5)
    assert rig.request("a", "roamer") == ["evict quick: conflict"]


def test_placement_spares_the_model_that_was_used_last():
    rig = Rig(roamer="0 1", a="0", b="1")
    rig.load("b")
    rig.wait(600)
    rig.load("a")
    assert rig.request("r", "roamer") == ["evict b: conflict"]


def test_ttl_counts_from_the_end_of_the_last_reply():
    rig = Rig(chat=("0", {"ttl": 60}))
    rig.load("chat")
    rig.request("a", "chat")
    assert rig.wait(500) == []
    rig.release("a")
    assert rig.wait(59) == []
    assert rig.wait(2) == ["evict chat: ttl"]


def test_a_conflict_with_a_pinned_model_is_refused_at_once_or_goes_elsewhere():
    rig = Rig(pin=("0", {"pinned": True}), wide="01", roamer="0 1")
    rig.load("pin")
    assert rig.request("a", "wide") == ["refuse a: pinned"]
    assert "pin holds 0" in rig.messages["a"]
    assert rig.request("b", "roamer") == ["launch roamer on 1"]


def test_the_deadline_names_who_holds_the_cards():
    rig = Rig(chat="01", coder="1")
    rig.load("chat")
    rig.request("endless", "chat")
    rig.request("b", "coder")
    assert rig.wait(1799) == []
    assert rig.wait(2) == ["refuse b: deadline"]
    assert "chat holds 0, 1" in rig.messages["b"]


def test_nothing_is_evicted_for_a_model_that_cannot_start():
    rig = Rig(good="0", bad="0")
    rig.load("good")
    rig.broken.add("bad")
    assert rig.request("a", "bad") == ["refuse a: load_failed"]
    rig.broken.clear()
    rig.wait(0.001)
    assert rig.request("b", "bad") == ["evict good: conflict"]


def test_a_group_that_fails_inspection_gives_way_to_the_next():
    rig = Rig(a="0", b="1", roamer="0 1")
    rig.load("a")
    rig.load("b")
    rig.broken.add("roamer@0")
    assert rig.request("r", "roamer") == ["evict b: conflict"]


def test_failed_loads_back_off_further_where_they_would_evict():
    rig = Rig(good="0", bad="0")
    for pause in (1.1, 4.1, 8.1):
        assert rig.request("a", "bad") == ["launch bad on 0"]
        assert rig.fail("bad") == ["evict bad: load_failed", "refuse a: load_failed"]
        rig.stopped("bad")
        assert rig.request("early", "bad") == ["refuse early: load_failed"]
        rig.wait(pause)
    rig.load("good", seconds=1)
    assert rig.request("b", "bad") == ["refuse b: load_failed"]
    rig.wait(8)
    assert rig.request("c", "bad") == ["evict good: conflict"]


def test_after_a_crash_the_next_request_relaunches_once_the_process_has_gone():
    rig = Rig(chat="0")
    rig.load("chat")
    assert rig.fail("chat") == ["evict chat: crash"]
    assert rig.request("a", "chat") == []
    assert rig.stopped("chat") == ["launch chat on 0"]
    assert rig.send(events.Failed(1, "late news of the first launch")) == []


def test_a_model_that_crashes_on_every_request_stops_evicting_others():
    rig = Rig(good="0", bad="0")
    for _ in range(3):
        assert rig.request("a", "bad") == ["launch bad on 0"]
        rig.ready("bad")
        rig.fail("bad")
        rig.release("a")
        rig.stopped("bad")
    rig.load("good", seconds=1)
    assert rig.request("b", "bad") == ["refuse b: load_failed"]
    rig.wait(16)
    assert rig.request("c", "bad") == ["evict good: conflict"]
    rig.stopped("good")
    rig.ready("bad")
    rig.release("c")
    rig.fail("bad")
    rig.stopped("bad")
    rig.load("good", seconds=1)
    assert rig.request("d", "bad") == ["evict good: conflict"]  # one good reply ended the back-off


def test_models_that_state_vram_share_a_card_while_they_fit():
    rig = Rig(
        chat=("0", {"vram": 20}), embed=("0", {"vram": 2}), big=("0", {"vram": 25}), whole="0"
    )
    rig.load("chat")
    rig.load("embed")
    assert rig.request("a", "big") == ["evict chat: conflict"]
    rig.stopped("chat")
    rig.ready("big")
    rig.release("a")
    assert sorted(rig.request("b", "whole")) == ["evict big: conflict", "evict embed: conflict"]


def test_replicas_start_on_free_cards_only_and_conversations_stay_put():
    rig = Rig(agent=("0 1 2", {"replicas": 3}), other="2")
    rig.load("other")
    rig.load("agent")
    assert rig.request("a", "agent", "first") == ["grant a"]
    assert rig.request("b", "agent", "second") == ["launch agent on 1"]
    assert rig.request("c", "agent", "third") == ["grant c on 0"]
    assert rig.ready("agent@1") == ["grant b on 1"]
    rig.release("b")
    assert rig.request("d", "agent", "first") == ["grant d on 0"]
    assert rig.request("e", "agent", "second") == ["grant e on 1"]


def test_a_reload_drains_only_what_changed():
    rig = Rig(same="0", changed="1", removed="2", queued="2")
    for model in ("same", "changed", "removed"):
        rig.load(model)
    rig.request("a", "changed")
    rig.request("b", "removed")
    rig.request("q", "queued")
    assert rig.configure(same=("0", {"ttl": 999}), changed=("1", {"revision": 2})) == [
        "refuse q: removed"
    ]
    assert rig.request("c", "changed") == []
    assert rig.release("a") == ["evict changed: reload"]
    assert rig.release("b") == ["evict removed: reload"]
    assert rig.stopped("changed") == ["launch changed on 1"]
    assert rig.request("d", "same") == ["grant d"]


def test_an_unload_during_a_load_lets_its_waiters_have_their_replies():
    rig = Rig(chat="0")
    rig.request("a", "chat")
    assert rig.send(events.UnloadAsked("chat")) == []
    assert rig.ready("chat") == ["grant a"]
    assert rig.release("a") == ["evict chat: manual"]


def test_a_pool_prefers_what_is_loaded_then_what_evicts_nobody():
    rig = Rig(first="0", second="1", other="0")
    assert rig.scheduler.readiest(["first", "second"], rig.now) == "first"
    rig.load("other")
    assert rig.scheduler.readiest(["first", "second"], rig.now) == "second"
    assert rig.scheduler.readiest(["second", "other"], rig.now) == "other"


def test_a_request_that_finds_the_queue_full_starts_no_load():
    rig = Rig(Policy(max_waiting=1), loaded="0", slow="1", free="2")
    rig.load("loaded")
    rig.request("a", "slow")
    assert rig.request("b", "free") == ["refuse b: queue_full"]
    assert rig.request("c", "loaded") == ["grant c"]
    assert rig.request("d", "free", reason=Reason.MANUAL) == ["launch free on 2"]


def test_waiters_for_other_cards_do_not_end_a_linger():
    rig = Rig(agent="0", other="0", elsewhere="1")
    rig.load("agent")
    follow_ups(rig, "agent", gap=2)
    for _ in range(15):
        rig.request("crowd", "elsewhere")
    assert rig.request("b", "other") == []
    for _ in range(15):
        said = rig.request("crowd", "other")
        if said:
            break
    assert said == ["evict agent: conflict"]


def test_a_new_or_changed_group_restarts_only_a_backend_on_that_group():
    rig = Rig(chat=("0", {"revision": 1}))
    rig.load("chat")
    assert rig.configure(chat=("1 0", {"revision": 1})) == []
    assert rig.configure(chat=("1 0", {"revision": 2})) == ["evict chat: reload"]


@pytest.mark.parametrize(("first", "second"), [("0", "all"), ("all", "0"), ("all", "all")])
def test_unlisted_cards_overlap_every_card(first, second):
    small = {"vram": 1}
    rig = Rig(a=(first, small), b=(second, small), url="")
    rig.load("a")
    rig.load("url")
    assert rig.request("r", "b") == ["evict a: conflict"]
    assert not can_coexist(spec("a", first, **small), spec("b", second, **small), rig.sizes)


def test_a_process_that_turns_out_to_use_more_cards_keeps_them_until_it_is_gone():
    rig = Rig(bare="0")
    rig.load("bare")
    rig.request("long", "bare")
    rig.configure(bare="01", new="1")  # the same command, and a card that nobody had named
    assert rig.request("r", "new") == []
    assert rig.release("long") == ["evict bare: reload"]
    assert rig.stopped("bare") == ["launch new on 1"]


@pytest.mark.parametrize("change", ["files", "configuration", "by hand"])
def test_a_change_or_a_load_by_hand_ends_a_back_off(change):
    rig = Rig(bad="0")
    rig.request("a", "bad")
    rig.fail("bad")
    rig.stopped("bad")
    assert rig.request("b", "bad") == ["refuse b: load_failed"]
    if change == "files":
        rig.send(events.FailuresCleared("bad"))
    elif change == "configuration":
        rig.configure(bad=("0", {"revision": 2}))
    reason = Reason.MANUAL if change == "by hand" else Reason.REQUEST
    assert rig.request("c", "bad", reason=reason) == ["launch bad on 0"]


def test_a_model_loaded_by_hand_stays_for_the_message_that_follows():
    rig = Rig(picked="0", other="0")
    rig.request("pick", "picked", reason=Reason.MANUAL)
    rig.request("rival", "other")
    assert rig.ready("picked", after=5) == ["grant pick"]
    assert rig.release("pick") == []
    assert rig.wait(10) == []
    assert rig.request("message", "picked") == ["grant message"]
    assert rig.release("message") == ["evict picked: conflict"]


def test_a_model_loaded_by_hand_gives_way_to_the_next_such_load_or_in_time():
    for reason, seconds in ((Reason.MANUAL, 5), (Reason.REQUEST, 30)):
        rig = Rig(first="0", second="0")
        rig.request("pick", "first", reason=Reason.MANUAL)
        rig.ready("first", after=100)
        rig.release("pick")
        assert rig.request("next", "second", reason=reason) + rig.wait(seconds - 1) == []
        assert rig.wait(1) == ["evict first: conflict"]


@pytest.mark.parametrize("tentative", [True, False])
def test_a_pick_is_withdrawn_when_its_message_is_stopped_before_the_swap(tentative):
    rig = Rig(busy="0", picked="0")
    rig.load("busy")
    rig.request("stream", "busy")
    rig.wait(100)
    rig.request("pick", "picked", reason=Reason.MANUAL, tentative=tentative)
    rig.request("message", "picked")
    assert rig.prefetching == {"picked"}
    assert rig.release("message") == (["refuse pick: withdrawn"] if tentative else [])
    assert rig.prefetching == (set() if tentative else {"picked"})
    assert rig.release("stream") == ([] if tentative else ["evict busy: conflict"])


def test_two_busy_models_on_a_shared_card_do_not_drain_in_turn():
    rig = Rig(a=("0", {"vram": 12}), b=("0", {"vram": 12}), new=("0", {"vram": 12}))
    rig.load("a"), rig.load("b"), rig.wait(100)
    rig.request("a1", "a"), rig.request("b1", "b"), rig.request("b2", "b")
    rig.request("r", "new")
    assert rig.request("a2", "a") + rig.request("a3", "a") == []
    assert rig.request("b3", "b") == ["grant b3"]
    assert rig.release("a1") == ["evict a: conflict"]


def test_a_model_keeps_its_time_slice_from_one_that_was_draining_its_predecessor():
    rig = Rig(old="0", busy="1", wide="01", small="0")
    rig.load("old", seconds=60), rig.wait(1000), rig.load("busy", seconds=60)
    rig.request("long", "old"), rig.request("work", "busy")
    rig.request("w", "wide")
    rig.request("s", "small")  # it could load within busy's time slice, so old drains for it
    rig.wait(300)
    rig.release("long"), rig.release("work"), rig.stopped("old")
    assert rig.stopped("busy") == ["launch wide on 01"]
    assert rig.ready("wide", after=60) == ["grant w"]
    assert rig.request("next step", "wide") == ["grant next step"]


def test_a_loading_replica_gives_way_once_the_first_backend_has_taken_its_requests():
    rig = Rig(slots=1, agent=("0 1", {"replicas": 2}), other="1")
    rig.load("agent")
    rig.request("a", "agent")
    assert rig.request("b", "agent") == ["launch agent on 1"]
    assert rig.request("r", "other") == []
    assert rig.release("a") + rig.wait(1) == ["grant b on 0", "evict agent: abandoned"]
