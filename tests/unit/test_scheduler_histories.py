"""Thousands of random histories, judged by a world that keeps its own books."""

import heapq
import itertools
import math
import random
from collections import Counter

import pytest

from proxy.records import Reason
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import Policy
from tests.support.rig import spec

CARD_SIZE = 10
LONGEST = {"load": 20, "stop": 3, "reply": 15}


def random_models(rng, faults):
    models = {}
    for name in rng.sample("abcde", rng.randint(2, 5)) if faults else "abcd":
        groups = {"".join(rng.sample("0123", rng.choice([0, 1, 1, 1, 2, 2, 4]))) for _ in range(2)}
        models[name] = spec(
            name,
            " ".join(sorted(groups)[: rng.randint(1, 2)]),
            ttl=rng.choice([0, 0, 7]),
            pinned=faults and rng.random() < 0.1,
            replicas=rng.choice([1, 1, 2]),
            vram=rng.choice([None, None, 3, 6]),
        )
    return models


class World:
    def __init__(self, seed, faults, policy):
        self.rng = random.Random(seed)
        self.faults, self.policy = faults, policy
        self.scheduler = Scheduler()
        self.agenda, self.order = [], itertools.count()
        self.now, self.wake = 0.0, math.inf
        self.models = {}
        self.processes = {}  # launch -> (spec, cards)
        self.serving, self.evicted = set(), set()
        self.waiting, self.replies = {}, {}
        self.longest_wait = 0
        self.seen = Counter()
        self.at(0, self.configuration(random_models(self.rng, faults)))

    def configuration(self, models):
        return events.Configured(models, dict.fromkeys("0123", CARD_SIZE), self.policy)

    def at(self, delay, event):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), event))

    def after(self, step, event):
        self.at(self.rng.uniform(0, LONGEST[step]), event)

    def chance(self, probability):
        return self.faults and self.rng.random() < probability

    def run(self):
        while self.agenda or self.wake < math.inf:
            if not self.agenda or self.wake < self.agenda[0][0]:
                assert self.wake > self.now, "a timer in the past would spin"
                self.now, self.wake, event = self.wake, math.inf, events.Woke()
            else:
                self.now, _, event = heapq.heappop(self.agenda)
            event = self.happen(event)
            for command in self.scheduler.handle(event, self.now):
                self.obey(command)
        assert not self.waiting, "rule 3: a request was never answered"
        assert set(self.processes) == set(self.scheduler.view(self.now).backends) == self.serving

    def happen(self, event):
        match event:
            case str(model):
                event = events.Requested(
                    next(self.order), model, conversation=self.rng.randrange(3)
                )
                self.waiting[event.ticket] = model, self.now
                if self.chance(0.15):
                    self.after("load", events.Released(event.ticket))
            case events.Released(ticket):
                self.waiting.pop(ticket, None)
                self.replies.pop(ticket, None)
            case events.Configured(models):
                self.models = models
                for launch, (old, cards) in self.processes.items():
                    if old.name in models and models[old.name].pinned != old.pinned:
                        self.processes[launch] = spec(old.name, "", vram=old.vram), cards
            case events.Ready(launch) if launch not in self.evicted:
                self.serving.add(launch)
            case events.Failed(launch):
                self.serving.discard(launch)
                self.replies = {t: at for t, at in self.replies.items() if at != launch}
            case events.Stopped(launch):
                del self.processes[launch]
        return event

    def obey(self, command):
        self.seen[getattr(command, "reason", getattr(command, "refusal", type(command)))] += 1
        match command:
            case commands.Launch(launch, name, group):
                model = self.models[name]
                self.processes[launch] = model, group
                for card in group:
                    vrams = [m.vram for m, cards in self.processes.values() if card in cards]
                    shared = None not in vrams and sum(vrams) <= CARD_SIZE
                    assert len(vrams) == 1 or shared, "rule 1: a card has two owners"
                    self.seen["shared"] += len(vrams) > 1
                assert sum(m.name == name for m, _ in self.processes.values()) <= model.replicas
                self.after(
                    "load", events.Failed(launch, "") if self.chance(0.1) else events.Ready(launch)
                )
                if self.chance(0.1):
                    self.at(self.rng.uniform(0, 100), events.Failed(launch, ""))
            case commands.Evict(launch, reason):
                assert launch not in self.replies.values(), "rule 2: a reply was cut"
                assert launch not in self.evicted
                model = self.processes[launch][0]
                assert not (model.pinned and model.replicas == 1 and reason is Reason.CONFLICT)
                self.evicted.add(launch)
                self.serving.discard(launch)
                self.after("stop", events.Stopped(launch))
            case commands.Grant(ticket, launch):
                assert launch in self.serving
                assert self.processes[launch][0].name == self.answered(ticket)
                self.replies[ticket] = launch
                self.after("reply", events.Released(ticket))
            case commands.Refuse(ticket, refusal):
                assert self.faults, f"refused ({refusal}) though nothing went wrong"
                self.answered(ticket)
            case commands.Inspect(model, group):
                self.at(0.01, events.Inspected(model, group, "gone" if self.chance(0.1) else None))
            case commands.Wake(at):
                self.wake = at

    def answered(self, ticket):
        model, since = self.waiting.pop(ticket)
        assert self.now - since <= self.policy.queue_timeout + 1e-6, "rule 3: past the deadline"
        self.longest_wait = max(self.longest_wait, self.now - since)
        return model


@pytest.mark.parametrize("batch", range(4))
def test_the_rules_hold_through_faults_hang_ups_and_reloads(batch):
    seen = Counter()
    for seed in range(batch * 500, (batch + 1) * 500):
        world = World(seed, faults=True, policy=Policy(queue_timeout=70, max_time_slice=40))
        rng = world.rng
        for _ in range(30):
            world.at(rng.uniform(0, 200), rng.choice("abcde"))
        world.at(rng.uniform(0, 200), events.UnloadAsked(rng.choice("abcde")))
        world.at(rng.uniform(0, 400), world.configuration(random_models(rng, faults=True)))
        world.run()
        seen += world.seen
    # The histories must reach every kind of decision, or they prove little.
    expected = {*Reason, *commands.Refusal, "shared"}
    unreached = {
        Reason.PRELOAD,
        Reason.SHUTDOWN,
        *(
            commands.Refusal[n]
            for n in "CLOSING QUEUE_FULL HELD TOO_LARGE NO_FREE_CARDS WITHDRAWN".split()
        ),
    }
    assert expected - set(seen) == unreached


def test_unceasing_traffic_starves_nobody():
    turn = 40
    # Each of the three other models may come first, with a load, a turn, a last reply and a stop.
    bound = 4 * (turn + sum(LONGEST.values()))
    for seed in range(100):
        world = World(seed, faults=False, policy=Policy(queue_timeout=1e9, max_time_slice=turn))
        for _ in range(300):
            world.at(world.rng.uniform(0, 3 * bound), world.rng.choices("abcd", [20, 6, 1, 1])[0])
        world.run()
        assert world.longest_wait < bound, seed
