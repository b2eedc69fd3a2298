"""Slots, priorities and holds."""

import math
import random

from bench import day
from proxy.records import Priority, Reason
from proxy.scheduler import events
from proxy.scheduler.commands import Waited
from proxy.scheduler.specs import Policy
from tests.support.rig import Rig

HIGH, LOW = Priority.HIGH, Priority.LOW


def test_slots_go_by_priority_then_age_and_other_requests_pass_the_queue():
    rig = Rig(slots=1, chat="0")
    rig.request("title", "chat", priority=LOW)
    rig.request("first", "chat")
    rig.request("second", "chat")
    assert rig.ready("chat") == ["grant first"]
    assert rig.request("tokenize", "chat", needs_slot=False) == ["grant tokenize"]
    assert rig.request("person", "chat", priority=HIGH) == []
    assert rig.release("tokenize") == []
    assert rig.release("first") == ["grant person"]
    assert rig.release("person") == ["grant second"]
    assert rig.release("second") == ["grant title"]


def test_a_low_request_gets_a_slot_in_spite_of_unceasing_normal_ones():
    rig = Rig(slots=1, chat="0")
    rig.load("chat")
    rig.request("0", "chat")
    rig.request("title", "chat", priority=LOW)
    for n in range(3):
        rig.wait(110)
        rig.request(f"{n + 1}", "chat")
        assert rig.release(f"{n}") == [f"grant {n + 1}" if n < 2 else "grant title"]


def test_a_wait_is_split_into_cards_load_and_slot():
    rig = Rig(slots=1, old="0", new="0")
    rig.load("old")
    rig.request("a", "new")
    rig.wait(1)
    rig.request("b", "new")
    rig.wait(2)
    rig.stopped("old")
    rig.ready("new", after=10)
    rig.wait(5)
    view = rig.scheduler.ticket_view(rig.ticket("b"), rig.now)
    assert (view.phase, view.cause) == ("slot", "its slots are busy with 1 reply")
    rig.release("a")
    assert rig.waited["a"] == Waited(cards=3, load=10, slot=0)
    assert rig.waited["b"] == view.waited == Waited(cards=2, load=10, slot=5)
    assert rig.scheduler.ticket_view(rig.ticket("b"), rig.now) is None


def test_a_batch_may_outlast_the_queue_timeout_for_as_long_as_it_moves():
    rig = Rig(Policy(queue_timeout=100), slots=1, chat="0")
    rig.load("chat")
    for n in range(6):
        rig.request(f"{n}", "chat")
    for n in range(4):
        assert rig.wait(90) == []
        assert rig.release(f"{n}") == [f"grant {n + 1}"]
    assert rig.wait(101) == ["refuse 5: deadline"]
    assert "its slots are busy" in rig.messages["5"]


def test_a_batch_keeps_its_cards_for_a_time_slice_and_then_goes_to_the_back():
    rig = Rig(slots=1, batch="0", chat="0", third="0")
    rig.load("batch")
    for n in range(5):
        rig.request(f"{n}", "batch")
    rig.request("person", "chat")
    rig.request("later", "third")
    assert rig.release("0") == ["grant 1"]
    rig.wait(41)
    assert rig.release("1") == ["evict batch: conflict"]
    assert rig.stopped("batch") == ["launch chat on 0"]
    assert rig.ready("chat") == ["grant person"]
    assert rig.release("person") == ["evict chat: conflict"]
    assert rig.stopped("chat") == ["launch third on 0"]


def test_a_conversation_waits_for_its_own_replica_and_holds_up_no_other():
    rig = Rig(slots=1, agent=("0 1", {"replicas": 2}))
    rig.load("agent")
    rig.request("a", "agent", "first")
    assert rig.request("b", "agent", "second") == ["launch agent on 1"]
    assert rig.ready("agent@1") == ["grant b on 1"]
    assert rig.request("c", "agent", "first") == []
    assert rig.request("d", "agent", "third") == []
    assert rig.release("b") == ["grant d on 1"]
    assert rig.release("a") == ["grant c on 0"]


def test_high_ends_a_time_slice_at_the_next_gap_and_goes_ahead_of_other_models():
    rig = Rig(agent="0", other="0", chat="0")
    rig.load("agent", seconds=100)
    rig.request("step", "agent")
    rig.request("earlier", "other")
    assert rig.request("person", "chat", priority=HIGH) == []
    assert rig.request("next step", "agent") == []
    assert rig.release("step") == ["evict agent: conflict"]
    assert rig.stopped("agent") == ["launch chat on 0"]


def test_high_leaves_another_high_its_time_slice():
    rig = Rig(a="0", b="0")
    rig.load("a")
    rig.request("first", "a", priority=HIGH)
    rig.request("rival", "b", priority=HIGH)
    assert rig.request("second", "a", priority=HIGH) == ["grant second"]


def test_high_does_not_undo_a_swap_that_is_under_way():
    rig = Rig(chat="0", agent="0")
    rig.load("chat")
    assert rig.request("step", "agent") == ["evict chat: conflict"]
    rig.request("person", "chat", priority=HIGH)
    assert rig.stopped("chat") == ["launch agent on 0"]


def test_low_takes_free_cards_at_once_but_swaps_only_at_a_quiet_moment():
    rig = Rig(chat="0", titles="0", tags="1")
    rig.load("chat")
    rig.wait(100)
    rig.request("answer", "chat")
    assert rig.request("tag", "tags", priority=LOW) == ["launch tags on 1"]
    assert rig.request("title", "titles", priority=LOW) == []
    assert rig.release("answer") + rig.wait(25) == []
    assert "low priority" in rig.model("titles").wait.cause
    assert rig.request("follow-up", "chat") == ["grant follow-up"]
    assert rig.release("follow-up") + rig.wait(25) == []
    assert rig.wait(6) == ["evict chat: conflict"]


def test_low_gets_its_swap_even_if_no_quiet_moment_comes():
    rig = Rig(chat="0", titles="0")
    rig.load("chat")
    rig.request("answer", "chat")
    rig.request("title", "titles", priority=LOW)
    rig.wait(301)
    assert rig.request("more", "chat") == []
    assert rig.release("answer") == ["evict chat: conflict"]


def mixed_workload(rng):
    """The benchmark's `mixed` row: three agents and a person on four cards."""
    loads = {"large": (1.5, 2.5), "coder": (0.7, 1.3), "writer": (0.7, 1.3), "chat": (0.3, 0.7)}
    cards = {"large": "0123", "coder": "23", "writer": "23", "chat": "0"}
    server = day.Server(cards, {name: rng.uniform(*span) for name, span in loads.items()}, 0.01)

    def agent_step():
        return rng.uniform(0.1, 0.4), min(2, rng.lognormvariate(math.log(0.06), 1.25))

    agents = [
        day.Task(rng.uniform(0, 0.1), model, [agent_step() for _ in range(12)], is_chat=False)
        for model in ("large", "coder", "writer")
    ]
    turns = [(rng.uniform(0.3, 0.8), rng.uniform(1, 4)) for _ in range(6)]
    return server, [*agents, day.Task(rng.uniform(1, 4), "chat", turns, True, HIGH)]


def test_a_high_person_waits_no_longer_than_under_the_baseline_and_everyone_half_as_long():
    longest = {day.Baseline: [], day.dealer: []}
    total = dict.fromkeys(longest, 0)
    for seed in range(20):
        server, tasks = mixed_workload(random.Random(seed))
        for scheduler in longest:
            waits, _ = day.replay(server, tasks, scheduler)
            total[scheduler] += sum(seconds for _, seconds in waits)
            longest[scheduler].append(max(seconds for task, seconds in waits if task.is_chat))
    assert total[day.dealer] <= total[day.Baseline] / 2
    assert max(longest[day.dealer]) <= max(longest[day.Baseline])
    assert sum(longest[day.dealer]) <= 0.75 * sum(longest[day.Baseline])


def test_the_baseline_serves_a_loaded_model_while_a_rival_waits():
    server = day.Server({"a": "0", "b": "0"}, {"a": 1, "b": 1}, 0)
    tasks = [day.Task(start, m, [(10, 0)], False) for start, m in ((0, "a"), (2, "b"), (3, "a"))]
    waits, _ = day.replay(server, tasks, day.Baseline)
    assert [(task.model, seconds) for task, seconds in waits] == [("a", 1), ("a", 0), ("b", 12)]


def test_a_hold_takes_its_cards_after_the_replies_and_refuses_those_with_no_other_group():
    rig = Rig(fixed=("0", {"pinned": True}), roamer="0 1", url="")
    rig.load("fixed")
    rig.request("reply", "fixed")
    assert rig.hold("training", "0", "held until 18:00") == []
    assert rig.scheduler.view(rig.now).holds[rig.ticket("training")].waits_for == ("fixed",)
    assert rig.request("a", "fixed") == ["refuse a: held"]
    assert rig.messages["a"] == "held until 18:00"
    assert rig.request("b", "roamer") == ["launch roamer on 1"]
    assert rig.release("reply") == ["evict fixed: conflict"]
    assert rig.stopped("fixed") == ["grant training"]
    assert rig.hold("game", "0", "held for a game") == ["grant game"]
    assert rig.hold("sweep", "0") == ["refuse sweep: held"]
    assert rig.scheduler.forecast("fixed", rig.now).blocked_by == ("training", "game")
    assert rig.release("training") + rig.release("game") == []
    assert rig.request("c", "fixed") == ["launch fixed on 0"]


def test_a_hold_on_all_cards_aborts_a_load_and_leaves_url_models_alone():
    rig = Rig(chat="2", url="")
    rig.request("a", "chat")
    assert rig.hold("game", "all", "held") == ["evict chat: abandoned", "refuse a: held"]
    assert rig.stopped("chat") == ["grant game"]
    assert rig.load("url") == ""


def test_requests_and_other_sweeps_wait_for_a_sweep():
    rig = Rig(chat="0", pin=("1", {"pinned": True}))
    rig.load("pin")
    assert rig.hold("blocked", "01") == ["refuse blocked: pinned"]
    assert rig.messages["blocked"] == "pinned pin holds 1; unload it, or use other cards"
    assert rig.hold("first", "0") == ["grant first"]
    assert rig.hold("second", "0") == []
    assert rig.request("a", "chat") == []
    assert rig.model("chat").wait.holders == ("first", "second")
    assert rig.release("first") == ["grant second"]
    assert rig.release("second") == ["launch chat on 0"]


def test_a_sweep_that_asks_again_at_once_lets_a_waiting_model_in_first():
    rig = Rig(wide="01", other="1")
    rig.load("other")
    rig.hold("run 1", "0")
    rig.request("a", "wide")
    assert rig.release("run 1") == ["evict other: conflict"]
    assert rig.hold("run 2", "0") == []
    assert rig.stopped("other") == ["launch wide on 01"]
    assert rig.ready("wide") == ["grant a"]
    assert rig.request("b", "wide") == []
    assert rig.release("a") == ["evict wide: conflict"]
    assert rig.stopped("wide") == ["grant run 2"]


def test_a_waiting_hold_ends_at_the_deadline_or_at_shutdown():
    rig = Rig(Policy(queue_timeout=100), chat="0")
    rig.load("chat")
    rig.request("endless", "chat")
    rig.hold("sweep", "0")
    assert rig.wait(101) == ["refuse sweep: deadline"]
    assert rig.request("load", "chat", reason=Reason.MANUAL) == ["grant load"]
    rig.hold("training", "0", "held")
    assert rig.wait(1000) == []
    assert rig.send(events.Closing()) == ["refuse training: closing"]
