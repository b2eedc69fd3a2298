"""Placement by measured memory, models that return by themselves, and prefill groups."""

from proxy.records import Priority, Reason
from proxy.scheduler import events
from proxy.scheduler.specs import Policy, can_coexist
from tests.support.rig import Rig, spec


def auto(*needs, shares=True, **settings):
    return "auto", {"needs": needs, "shares": shares, **settings}


def test_small_models_fill_one_card_and_a_large_one_spans_the_fewest():
    rig = Rig(a=auto((10,)), b=auto((12,)), c=auto((12,)), big=auto((50,), (26, 24), (17, 17, 17)))
    assert [rig.load(model) for model in ("a", "b", "c", "big")] == ["0", "0", "1", "2+3"]


def test_fewer_cards_win_over_fewer_evictions():
    rig = Rig(a="0", b="1", c=("2", {"vram": 16}), d=("3", {"vram": 16}), new=auto((30,), (15, 15)))
    for model in "abcd":
        rig.load(model, seconds=5 if model == "b" else 50)
    assert rig.request("r", "new") == ["evict b: conflict"]


def test_a_victim_on_two_cards_counts_once():
    rig = Rig(pair="23", a="0", b="1", new=auto((20, 20)))
    rig.load("pair", seconds=14)
    rig.load("a", seconds=10)
    rig.load("b", seconds=10)
    assert rig.request("r", "new") == ["evict pair: conflict"]


def test_automatic_placement_avoids_pinned_held_and_written_cards():
    rig = Rig(pin=("0", {"pinned": True}), written="2", new=auto((5,)))
    rig.load("pin")
    rig.hold("game", "1", "held")
    assert rig.load("new") == "3"


def test_a_model_without_vram_auto_or_on_an_rpc_card_shares_nothing():
    rig = Rig(whole=auto((1,), shares=False), small=auto((1,)))
    assert [rig.load("whole"), rig.load("small")] == ["0", "1"]

    models = {name: ("0", {"needs": (1,), "shares": True}) for name in "ab"}
    rig = Rig()
    rig.exclusive = frozenset("0")
    rig.configure(**models)
    rig.load("a")
    assert rig.request("r", "b") == ["evict a: conflict"]


def test_needs_are_matched_to_cards_of_unequal_size():
    rig = Rig()
    rig.sizes = {"0": 12, "1": 24, "2": 4, "3": 4}
    rig.configure(big=auto((20, 10)))
    assert rig.load("big") == "1+0"


def test_sharing_goes_by_the_bytes_on_each_card():
    split = "01", {"needs": (28, 10), "shares": True}
    rig = Rig(split=split, small=("0 1", {"needs": (8,), "shares": True}))
    rig.load("split")
    assert rig.load("small") == "1"
    assert can_coexist(spec("a", split[0], **split[1]), spec("b", "1", vram=22), rig.sizes)
    assert not can_coexist(spec("a", split[0], **split[1]), spec("b", "0", vram=5), rig.sizes)


def test_other_programs_memory_counts_except_among_stated_sizes():
    rig = Rig(new=auto((30,), (15, 15)), a=("3", {"vram": 16}), b=("3", {"vram": 16}))
    rig.send(events.ForeignMemory(dict.fromkeys("0123", 4)))
    assert [rig.load(model) for model in ("new", "a", "b")] == ["0+1", "3", "3"]


def test_a_model_that_fits_nowhere_is_refused_before_any_eviction():
    rig = Rig(other="0123", huge=auto((40,) * 4, too_large="it would fit with a context of 8192"))
    rig.load("other")
    assert rig.request("r", "huge") == ["refuse r: too_large"]
    assert "context of 8192" in rig.messages["r"]


def test_after_running_out_of_memory_beside_others_it_gets_the_card_to_itself():
    small = {"needs": (10,), "shares": True}
    rig = Rig(a=("0", small), b=("0", small))
    rig.load("a")
    rig.request("r", "b")
    assert rig.fail("b", out_of_memory=True) == ["evict b: load_failed"]
    assert rig.stopped("b") == ["evict a: conflict"]
    assert rig.stopped("a") == ["launch b on 0"]
    assert rig.ready("b") == ["grant r"]
    assert rig.request("s", "a") == []
    corrected = spec("b", "0", needs=(20,), shares=True)
    assert rig.send(events.ModelChanged(corrected)) == ["launch a on 0"]


def test_after_running_out_of_memory_alone_it_gets_more_cards_until_there_are_none():
    rig = Rig(big=auto((31,), (16, 16)))
    rig.request("r", "big")
    rig.fail("big", out_of_memory=True)
    assert rig.stopped("big") == ["launch big on 0+1"]
    assert rig.fail("big", out_of_memory=True) == [
        "evict big: load_failed",
        "refuse r: load_failed",
    ]
    rig.stopped("big")
    assert rig.request("s", "big") == ["refuse s: load_failed"]  # and not tried on other cards


def test_a_new_measurement_restarts_nothing_and_counts_at_once():
    rig = Rig(a=auto((10,)), b=auto((10,)))
    rig.load("a")
    assert rig.configure(a=auto((30,)), b=auto((10,))) == []
    assert rig.load("b") == "1"
    assert rig.configure(a=auto((20, 20)), b=auto((10,), shares=False)) == []


def always(groups, **settings):
    return groups, {"always_loaded": True, **settings}


def test_an_always_loaded_model_returns_when_its_cards_fall_free_and_evicts_nothing():
    rig = Rig(favourite=always("0", ttl=5), guest=("0", {"ttl": 60}))
    assert rig.configured == ["launch favourite on 0"]
    rig.ready("favourite")
    assert rig.wait(100) == []
    assert rig.request("r", "guest") == ["evict favourite: conflict"]
    assert rig.stopped("favourite") == ["launch guest on 0"]
    rig.ready("guest")
    assert rig.release("r") + rig.wait(61) == ["evict guest: ttl"]
    assert rig.stopped("guest") + rig.wait(3) == ["launch favourite on 0"]
    assert rig.request("s", "guest") == ["evict favourite: abandoned"]


def test_an_always_loaded_model_delays_not_even_a_low_request():
    rig = Rig(favourite=always("0"), titles="0")
    rig.ready("favourite")
    assert rig.request("r", "titles", priority=Priority.LOW) == ["evict favourite: conflict"]


def test_an_always_loaded_model_keeps_off_reserved_and_held_cards():
    rig = Rig(busy="1", wide="01")
    rig.load("busy")
    rig.request("a", "busy")
    rig.request("w", "wide")
    assert rig.configure(busy="1", wide="01", favourite=always("0")) + rig.wait(5) == []
    rig.hold("game", "0", "held")
    assert rig.wait(5) == []
    assert rig.release("game") + rig.wait(3) == ["launch favourite on 0"]


def test_an_always_loaded_model_backs_off_and_rests_after_an_unload():
    rig = Rig(favourite=always("0"))
    for pause in (4, 16, 64):
        rig.fail("favourite")
        assert rig.stopped("favourite") + rig.wait(pause - 1) == []
        assert rig.wait(1) == ["launch favourite on 0"]
    rig.ready("favourite")
    rig.send(events.UnloadAsked("favourite"))
    assert rig.stopped("favourite") + rig.wait(1000) == []
    rig.load("favourite")
    rig.fail("favourite")
    assert rig.stopped("favourite") + rig.wait(5) == ["launch favourite on 0"]


def test_a_prefill_group_takes_only_free_cards_and_yields_them_in_mid_request():
    rig = Rig(prefill=("23", {"opportunistic": True}), other="3")
    assert rig.request("p", "prefill") == ["launch prefill on 23"]
    assert rig.ready("prefill") == ["grant p"]
    assert rig.request("r", "other", priority=Priority.LOW) == ["evict prefill: conflict"]
    assert rig.request("q", "prefill") == ["refuse q: no_free_cards"]
    assert rig.stopped("prefill") == ["launch other on 3"]
    rig.ready("other")
    assert rig.release("r") + rig.release("p") == []
    assert rig.request("s", "prefill") == ["refuse s: no_free_cards"]


def test_a_prefill_group_yields_while_it_loads_and_is_the_first_victim():
    rig = Rig(prefill=("1", {"opportunistic": True}), idle="0", roamer="0 1")
    rig.load("idle", seconds=1)
    rig.wait(10_000)
    rig.request("p", "prefill")
    said = rig.request("r", "roamer", reason=Reason.MANUAL)
    assert said == ["evict prefill: abandoned", "refuse p: no_free_cards"]


def test_a_small_need_takes_a_small_free_card_instead_of_a_large_one_that_is_taken():
    rig = Rig()
    rig.sizes = {"0": 24, "1": 24, "2": 12, "3": 4}
    rig.configure(pin=("1", {"pinned": True}), big=auto((20, 10)))
    rig.load("pin")
    assert rig.request("r", "big") == ["launch big on 0+2"]


def test_an_automatic_model_waits_for_a_sweep_where_the_other_cards_are_held():
    rig = Rig(new=auto((5,)))
    rig.hold("game", "012", "held")
    rig.hold("sweep", "3")
    assert rig.request("r", "new") == []
    assert rig.release("sweep") == ["launch new on 3"]


def test_a_request_that_waits_for_a_measurement_is_in_the_queue_like_any_other():
    rig = Rig(Policy(queue_timeout=100, max_waiting=1))
    rig.measured = frozenset({"a", "b"})
    rig.configure(a=auto((0,) * 4), b=auto((0,) * 4))
    assert rig.request("r", "a") == ["size a"]
    assert rig.request("s", "b") == ["refuse s: queue_full"]
    assert rig.wait(101) == ["refuse r: deadline"]
    assert "being measured" in rig.messages["r"]
    assert rig.request("t", "a") == []
    assert rig.send(events.ModelChanged(spec("a", "auto", needs=[(5,)]))) == []
    assert rig.send(events.Sized("a")) == ["launch a on 0"]


def test_a_waiting_model_whose_command_changes_is_measured_again_before_it_evicts():
    rig = Rig()
    rig.measured = frozenset({"a"})
    rig.configure(a=auto((5,)), other="3")
    rig.load("other")
    rig.request("r", "a")
    assert rig.send(events.Sized("a")) == ["launch a on 0"]
    unsized = auto((0,) * 4, shares=False, revision=2)
    assert rig.configure(a=unsized, other="3") == ["size a", "evict a: reload"]
    assert rig.stopped("a") == []
    rig.send(events.ModelChanged(spec("a", "auto", needs=[(6,)], revision=2)))
    assert rig.send(events.Sized("a")) == ["launch a on 0"]


def test_a_pick_is_withdrawn_during_its_measurement_but_a_load_by_hand_is_not():
    rig = Rig()
    rig.measured = frozenset({"a"})
    rig.configure(a=auto((5,)))
    rig.request("pick", "a", reason=Reason.MANUAL, tentative=True)
    rig.request("by hand", "a", reason=Reason.MANUAL)
    assert rig.send(events.Withdrawn("a")) == ["refuse pick: withdrawn"]


def test_an_unused_always_loaded_model_costs_no_other_model_its_cards():
    rig = Rig(favourite=always("0"), busy="1", roamer="0 1")
    rig.ready("favourite", after=90)
    rig.load("busy", seconds=3)
    rig.request("long", "busy")
    assert rig.request("r", "roamer") == ["evict favourite: conflict"]


def test_an_always_loaded_model_leaves_the_disk_to_a_load_that_is_waited_for():
    rig = Rig(favourite=always("1"), wide="01", small="0")
    rig.ready("favourite")
    rig.request("w", "wide"), rig.stopped("favourite"), rig.ready("wide"), rig.release("w")
    rig.request("s", "small")
    assert rig.stopped("wide") + rig.wait(60) == ["launch small on 0"]
    assert rig.ready("small") + rig.wait(3) == ["grant s", "launch favourite on 1"]


def test_of_two_always_loaded_models_the_pinned_one_gets_the_card():
    assert Rig(a=always("0"), b=always("0", pinned=True)).configured == ["launch b on 0"]


def test_a_prefill_group_yields_to_a_replica_and_to_an_always_loaded_model():
    models = {"prefill": ("1", {"opportunistic": True}), "agent": ("0 1", {"replicas": 2})}
    rig = Rig(slots=1, **models)
    rig.load("prefill"), rig.load("agent"), rig.request("a", "agent")
    assert rig.request("b", "agent") == ["evict prefill: conflict"]
    assert rig.stopped("prefill") == ["launch agent on 1"]

    rig = Rig(**models)
    rig.load("prefill")
    assert rig.configure(**models, favourite=always("1")) == ["evict prefill: conflict"]
    assert rig.stopped("prefill") + rig.wait(3) == ["launch favourite on 1"]


def test_a_broken_prefill_group_is_tried_ever_more_rarely():
    rig = Rig(prefill=("1", {"opportunistic": True}))
    for pause in (60, 240, 960):
        assert rig.request("p", "prefill") == ["launch prefill on 1"]
        rig.fail("prefill"), rig.stopped("prefill"), rig.wait(pause - 1)
        assert rig.request("q", "prefill") == ["refuse q: load_failed"]
        rig.wait(2)


def test_a_loading_prefill_group_does_not_take_back_the_card_that_it_gave_a_replica():
    rig = Rig(slots=1, prefill=("1", {"opportunistic": True}), agent=("0 1", {"replicas": 2}))
    rig.load("agent"), rig.request("a", "agent")
    assert rig.request("p", "prefill") == ["launch prefill on 1"]
    said = rig.request("b", "agent")
    assert rig.stopped("prefill") == ["launch agent on 1"]
    assert said == ["evict prefill: abandoned", "refuse p: no_free_cards"]
