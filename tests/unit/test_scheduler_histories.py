"""Thousands of random histories, judged by a world that keeps its own books."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import astuple, dataclass, replace

import pytest

from proxy.records import Priority, Reason
from proxy.scheduler import assignment, commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.queue import HEAD_START_SECONDS
from proxy.scheduler.specs import ALL_CARDS, ModelSpec, Policy
from tests.support.rig import CARDS, cards_of, spec

CARD_SIZE = 10
LONGEST = {"load": 20, "stop": 3, "reply": 15}
LATENESS = 0.02  # of a deadline, when events share a pass


def random_model(rng, name, faults):
    settings = {"ttl": rng.choice([0, 0, 7]), "replicas": rng.choice([1, 1, 2])}
    if faults:
        kind = rng.choice(["pinned", "always_loaded", "opportunistic", *[None] * 7])
        settings |= {kind: True} if kind else {}
    if rng.random() < 0.3:
        total = rng.choice([3, 5, 9, 14, 25, 50 if faults else 30])
        needs = [tuple(total // n + rng.randint(0, 1) for _ in range(n)) for n in (1, 2, 3, 4)]
        return spec(name, "auto", needs=needs, shares=rng.random() < 0.7, **settings)
    groups = {"".join(rng.sample(CARDS, rng.choice([0, 1, 1, 1, 2, 2, 4]))) for _ in range(2)}
    groups = sorted(groups)[: rng.randint(1, 2)]
    if rng.random() < 0.03:
        groups = [ALL_CARDS]
    elif rng.random() < 0.2:
        needs = tuple(rng.randint(1, 8) for _ in groups[0])
        return spec(name, groups[0], needs=needs, shares=True, **settings)
    return spec(name, " ".join(groups), vram=rng.choice([None, None, 3, 6]), **settings)


def random_models(rng, faults):
    names = rng.sample("abcde", rng.randint(2, 5)) if faults else "abcd"
    return {name: random_model(rng, name, faults) for name in names}


def real_cards(cards):
    return set(CARDS if ALL_CARDS in cards else cards)


@dataclass
class Process:
    """A backend as the world knows it."""

    model: ModelSpec
    cards: set
    memory: dict | None  # the bytes on each card, if it may share them
    is_measured: bool
    slots: int | None = None


class World:
    """Plays the clients, the backends and the clock, and checks each command against the rules."""

    def __init__(self, seed, faults, policy, priorities=(Priority.NORMAL,)):
        self.rng = random.Random(seed)
        self.faults, self.policy, self.priorities = faults, policy, priorities
        self.scheduler = Scheduler()
        self.agenda, self.order = [], itertools.count()
        self.now, self.wake = 0.0, math.inf
        self.models, self.foreign, self.processes = {}, {}, {}
        self.serving, self.evicted, self.prefetching = set(), set(), set()
        self.waiting, self.replies = {}, {}
        self.deadlines = {}
        self.holds, self.granted_holds = {}, set()
        self.longest_wait = 0
        self.seen = Counter()
        self.at(0, self.configuration(random_models(self.rng, faults)))

    def configuration(self, models):
        measured = frozenset(name for name, model in models.items() if model.spreads)
        sizes = dict.fromkeys(CARDS, CARD_SIZE)
        return events.Configured(models, sizes, self.policy, measured=measured)

    def at(self, delay, event):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), event))

    def after(self, step, event):
        self.at(self.rng.uniform(0, LONGEST[step]), event)

    def chance(self, probability):
        return self.faults and self.rng.random() < probability

    def run(self):
        while self.agenda or self.wake < math.inf:
            if not self.agenda or self.wake < self.agenda[0][0]:
                self.now, self.wake, event = self.wake, math.inf, events.Woke()
            else:
                self.now, _, event = heapq.heappop(self.agenda)
            event = self.happen(event)
            for command in self.scheduler.handle(event, self.now):
                self.obey(command)
            if self.chance(0.05):
                self.check_view()
        assert not self.waiting, "a request was never answered"
        assert not self.holds, "a hold was never answered"
        assert not self.prefetching
        assert set(self.processes) == set(self.scheduler.view(self.now).backends) == self.serving

    def happen(self, event):
        match event:
            case str(model):
                event = self.request(model)
            case events.HoldRequested():
                event = replace(event, ticket=next(self.order))
                self.holds[event.ticket] = event
            case events.Released(ticket):
                for book in (self.waiting, self.replies, self.holds):
                    book.pop(ticket, None)
                self.granted_holds.discard(ticket)
            case events.Configured(models):
                self.models = models
                for process in self.processes.values():
                    # The backend may be kept, with the new settings and measurements.
                    new = models.get(process.model.name, process.model)
                    if new != process.model:
                        is_prefill = process.model.opportunistic or new.opportunistic
                        process.model = replace(new, pinned=False, opportunistic=is_prefill)
                        if process.is_measured or new.shares:
                            process.memory = dict.fromkeys(process.cards, 0)
            case events.ForeignMemory(held):
                self.foreign = held
            case events.Ready(backend, slots) if backend not in self.evicted:
                self.serving.add(backend)
                self.processes[backend].slots = slots
            case events.Failed(backend):
                self.serving.discard(backend)
                self.replies = {t: at for t, at in self.replies.items() if at[0] != backend}
            case events.Stopped(backend):
                del self.processes[backend]
        return event

    def request(self, model):
        rng, by_hand = self.rng, self.chance(0.1)
        event = events.Requested(
            next(self.order),
            model,
            Reason.MANUAL if by_hand else Reason.REQUEST,
            rng.randrange(3),
            rng.choice(self.priorities),
            needs_slot=not by_hand and rng.random() < 0.9,
            tentative=by_hand,
        )
        self.waiting[event.ticket] = event, self.now
        self.deadlines[event.ticket] = self.now + self.policy.queue_timeout
        if self.chance(0.15):
            self.after("load", events.Released(event.ticket))
        return event

    def obey(self, command):
        self.seen[getattr(command, "reason", getattr(command, "refusal", type(command)))] += 1
        match command:
            case commands.Launch(backend, name, group):
                self.launch(backend, self.models[name], group)
            case commands.Evict(backend, reason):
                self.evict(backend, reason)
            case commands.Grant(ticket, backend, waited):
                self.grant(self.answered(ticket, waited), backend)
            case commands.GrantHold(ticket):
                self.grant_hold(self.holds[ticket])
            case commands.Refuse(ticket, refusal) if ticket in self.holds:
                is_sweep = self.holds.pop(ticket).refusal is None
                assert is_sweep or refusal is commands.Refusal.CLOSING
            case commands.Refuse(ticket, refusal, _, waited):
                assert self.faults, f"refused ({refusal}) though nothing went wrong"
                self.answered(ticket, waited)
            case commands.Size(model):
                self.after("stop", events.Sized(model))
            case commands.Inspect(model, group):
                assert model not in self.prefetching
                self.prefetching.add(model)
                self.at(0.01, events.Inspected(model, group, "gone" if self.chance(0.1) else None))
            case commands.PlanEnded(model):
                self.prefetching.remove(model)
            case commands.Wake(at):
                assert at > self.now, "a timer in the past would spin"
                self.wake = at

    def launch(self, backend, model, group):
        cards = cards_of(group)
        if model.spreads:
            needs = next(s.needs for s in model.spreads if len(s.needs) == len(cards))
            self.seen["spread"] += len(cards) > 1
        else:
            needs = next(p.needs for p in model.placements if p.group == group)
        memory = dict(zip(cards, needs or [model.vram] * len(cards), strict=True))
        may_share = (model.shares or model.vram) and group != ALL_CARDS
        new = Process(model, real_cards(cards), memory if may_share else None, bool(needs))
        assert len(set(cards)) == len(cards)
        self.processes[backend] = new
        for card in new.cards:
            owners = [p for p in self.processes.values() if card in p.cards]
            room = CARD_SIZE - (self.foreign.get(card, 0) if needs else 0)
            assert not needs or memory[card] <= room, "a model does not fit its card"
            if len(owners) > 1:
                assert all(p.memory for p in owners), "a card has two owners"
                assert sum(p.memory[card] for p in owners) <= room, "a card is overbooked"
                self.seen["shared by measure" if needs else "shared"] += 1
        for hold in self.holds.values():
            if hold.refusal or hold.ticket in self.granted_holds:
                assert not new.cards & real_cards(hold.cards), "a launch on held cards"
        assert sum(p.model.name == model.name for p in self.processes.values()) <= model.replicas

        # Without faults there is no limit, since a model could get more work than its slots can do.
        slots = self.rng.choice([None, 1, 2, 4]) if self.faults else None
        if self.chance(0.12):
            self.after("load", events.Failed(backend, "", out_of_memory=self.chance(0.5)))
        else:
            self.after("load", events.Ready(backend, slots))
        if self.chance(0.1):
            self.at(self.rng.uniform(0, 100), events.Failed(backend, ""))

    def evict(self, backend, reason):
        process = self.processes[backend]
        if any(at == backend for at, _ in self.replies.values()):
            assert process.model.opportunistic, "a reply was cut"
            self.seen["prefill cut"] += 1
        assert backend not in self.evicted
        if process.model.pinned and process.model.replicas == 1 and reason is Reason.CONFLICT:
            assert any(hold.refusal for hold in self.holds.values()), "a pinned model was evicted"
        self.evicted.add(backend)
        self.serving.discard(backend)
        self.after("stop", events.Stopped(backend))

    def grant(self, request, backend):
        process = self.processes[backend]
        assert backend in self.serving
        assert process.model.name == request.model
        self.replies[request.ticket] = backend, request.needs_slot
        self.after("reply", events.Released(request.ticket))
        if not request.needs_slot:
            return
        taken = list(self.replies.values()).count((backend, True))
        assert taken <= (process.slots or math.inf), "more requests than slots"
        for other, _ in self.waiting.values():
            if other.model != request.model:
                continue
            if other.ticket > request.ticket:
                self.deadlines[other.ticket] = self.now + self.policy.queue_timeout
            if (
                other.needs_slot
                and sum(p.model.name == other.model for p in self.processes.values()) == 1
            ):
                assert other.priority is not Priority.HIGH or request.priority is Priority.HIGH
                assert other.priority != request.priority or other.ticket > request.ticket

    def grant_hold(self, hold):
        cards = real_cards(hold.cards)
        assert not any(cards & p.cards for p in self.processes.values()), "a hold on busy cards"
        for other in map(self.holds.get, self.granted_holds):
            assert other.refusal or not cards & real_cards(other.cards), "a hold on a sweep's cards"
        self.granted_holds.add(hold.ticket)
        self.after("load", events.Released(hold.ticket))

    def answered(self, ticket, waited):
        request, since = self.waiting.pop(ticket)
        assert self.now <= self.deadlines[ticket] + LATENESS, "past the deadline"
        assert sum(astuple(waited)) == pytest.approx(self.now - since, abs=1e-6)
        assert min(astuple(waited)) >= 0
        self.seen["waited for a slot"] += waited.slot > 0
        self.longest_wait = max(self.longest_wait, self.now - since)
        return request

    def check_view(self):
        view = self.scheduler.view(self.now)
        assert set(view.backends) == set(self.processes)
        assert {n for n, hold in view.holds.items() if hold.granted} == self.granted_holds
        clients = [r.model for r, _ in self.waiting.values() if r.reason is Reason.REQUEST]
        assert len(clients) <= self.policy.max_waiting
        for name, model in view.models.items():
            assert model.waiting == clients.count(name)
            assert name not in self.scheduler.forecast(name, self.now).evicts
        for ticket in self.waiting:
            assert self.scheduler.ticket_view(ticket, self.now).cause


@pytest.mark.parametrize("batch", range(4))
def test_the_rules_hold_through_faults_hang_ups_holds_and_reloads(batch, monkeypatch):
    if batch == 3:  # as when many models wait
        monkeypatch.setattr(assignment, "FEW_WAITING_MODELS", 0)
    policy, seen = Policy(queue_timeout=70, max_time_slice=40, max_waiting=8), Counter()
    for seed in range(batch * 500, (batch + 1) * 500):
        world = World(seed, faults=True, policy=policy, priorities=[*Priority, Priority.NORMAL])
        rng = world.rng
        for _ in range(15):
            # Requests come in pairs, some so close that they share a pass.
            start = rng.uniform(0, 200)
            world.at(start, rng.choice("abcde"))
            world.at(start + rng.choice([0.0005, 1, 10]), rng.choice("abcde"))
        for _ in range(rng.randint(0, 3)):
            cards = cards_of(rng.choice(["0", "1", "23", ALL_CARDS]))
            hold = events.HoldRequested(0, "hold", cards, rng.choice([None, "held"]))
            world.at(rng.uniform(0, 200), hold)
        world.at(rng.uniform(0, 200), events.ForeignMemory({rng.choice(CARDS): rng.randint(1, 9)}))
        world.at(rng.uniform(0, 200), events.UnloadAsked(rng.choice("abcde")))
        world.at(rng.uniform(0, 200), events.FailuresCleared(rng.choice("abcde")))
        world.at(rng.uniform(0, 400), world.configuration(random_models(rng, faults=True)))
        world.at(rng.uniform(150, 1000), events.Closing())
        try:
            world.run()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen += world.seen
    # The histories must reach every kind of decision, or they prove little.
    situations = {"shared", "shared by measure", "spread", "prefill cut", "waited for a slot"}
    assert {*Reason, *commands.Refusal, commands.GrantHold, *situations} - set(seen) == set()


@pytest.mark.parametrize("priorities", [[Priority.NORMAL], [*Priority]], ids=["equal", "mixed"])
def test_unceasing_traffic_starves_nobody(priorities):
    time_slice = 40
    # Each of the three other models may come first: a load, a time slice, a last reply and a stop.
    bound = 4 * (time_slice + sum(LONGEST.values()))
    if len(priorities) > 1:
        bound += 2 * HEAD_START_SECONDS  # a low request lets high ones pass for so long
    for seed in range(25):
        policy = Policy(queue_timeout=1e9, max_time_slice=time_slice)
        world = World(seed, faults=False, policy=policy, priorities=priorities)
        for _ in range(400):
            world.at(world.rng.uniform(0, 2000), world.rng.choices("abcd", [20, 6, 1, 1])[0])
        world.run()
        assert world.longest_wait < bound, seed
