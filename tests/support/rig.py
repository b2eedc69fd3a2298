"""Lets a test hold a conversation with the scheduler, by model and request names."""

import math

from proxy.records import Priority, Reason
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import ALL_CARDS, ModelSpec, Placement, Policy, Spread

CARDS = "0123"


def cards_of(group):
    return (ALL_CARDS,) if group == ALL_CARDS else tuple(group.replace("+", ""))


def spec(name, groups, revision=None, needs=None, **settings):
    """`groups` is like "01 23": two groups of two cards, each named after its cards.

    With "auto", `needs` is a list: the bytes on each card, for each number of cards.
    """
    if groups == "auto":
        spreads = tuple(Spread(tuple(CARDS), each, revision) for each in needs)
        return ModelSpec(name, (), spreads=spreads, **settings)
    placements = tuple(Placement(g, cards_of(g), revision, needs) for g in groups.split(" "))
    return ModelSpec(name, placements, **settings)


class Rig:
    """Commands come back as short sentences. Inspections pass, unless `broken` names the model.

    A model is given as its groups, or as a pair of its groups and further settings.
    """

    def __init__(self, policy=None, card_size=32, slots=None, **models):
        self.scheduler = Scheduler()
        self.now = 0.0
        self.broken = set()
        self.messages = {}
        self.waited = {}
        self.prefetching = set()
        self.sizes = dict.fromkeys(CARDS, card_size)
        self.exclusive = self.measured = frozenset()
        self._policy = policy or Policy()
        self._slots = slots
        self._tickets = {}
        self._backends = {}
        self._wake = math.inf
        self.configured = self.configure(**models)

    def configure(self, **models):
        specs = {
            name: spec(name, m) if isinstance(m, str) else spec(name, m[0], **m[1])
            for name, m in models.items()
        }
        return self.send(
            events.Configured(specs, self.sizes, self._policy, {}, self.exclusive, self.measured)
        )

    def request(
        self,
        name,
        model,
        conversation=None,
        reason=Reason.REQUEST,
        priority=Priority.NORMAL,
        **more,
    ):
        more.setdefault("needs_slot", reason is Reason.REQUEST)
        ticket = self._new_ticket(name)
        return self.send(events.Requested(ticket, model, reason, conversation, priority, **more))

    def hold(self, name, group, refusal=None):
        return self.send(
            events.HoldRequested(self._new_ticket(name), name, cards_of(group), refusal)
        )

    def release(self, name):
        return self.send(events.Released(self.ticket(name)))

    def ready(self, model, after=10):
        assert self.wait(after) == []
        return self.send(events.Ready(self._backend(model), self._slots))

    def fail(self, model, message="it broke", out_of_memory=False):
        return self.send(events.Failed(self._backend(model), message, out_of_memory))

    def stopped(self, model):
        return self.send(events.Stopped(self._backend(model)))

    def load(self, model, seconds=10):
        """Bring a model onto free cards, as a preload does, and return its group."""
        [launch] = self.request("warm", model, reason=Reason.PRELOAD)
        assert launch.startswith(f"launch {model} on ")
        assert self.ready(model, seconds) == ["grant warm"]
        assert self.release("warm") == []
        return launch.split(" on ")[1]

    def wait(self, seconds):
        end, said = self.now + seconds, []
        while self._wake <= end:
            self.now, self._wake = self._wake, math.inf
            said += self.send(events.Woke())
        self.now = end
        return said

    def model(self, name):
        return self.scheduler.model_view(name, self.now)

    def ticket(self, name):
        return max(ticket for ticket, its_name in self._tickets.items() if its_name == name)

    def send(self, event):
        said, answers = [], []
        for command in self.scheduler.handle(event, self.now):
            match command:
                case commands.Grant(ticket, backend, waited):
                    model, group = self._backends[backend]
                    where = f" on {group}" if len(self.model(model).backends) > 1 else ""
                    self.waited[self._tickets[ticket]] = waited
                    said.append(f"grant {self._tickets[ticket]}{where}")
                case commands.GrantHold(ticket):
                    said.append(f"grant {self._tickets[ticket]}")
                case commands.Refuse(ticket, refusal, message):
                    self.messages[self._tickets[ticket]] = message
                    said.append(f"refuse {self._tickets[ticket]}: {refusal.name.lower()}")
                case commands.Launch(backend, model, group):
                    self._backends[backend] = model, group
                    said.append(f"launch {model} on {group}")
                case commands.Evict(backend, reason):
                    said.append(f"evict {self._backends[backend][0]}: {reason}")
                case commands.Size(model):
                    said.append(f"size {model}")
                case commands.Inspect(model, group):
                    self.prefetching.add(model)
                    missing = {model, f"{model}@{group}"} & self.broken
                    answers.append(events.Inspected(model, group, "missing" if missing else None))
                case commands.PlanEnded(model):
                    self.prefetching.remove(model)
                case commands.Wake(at):
                    self._wake = at
        return said + [sentence for answer in answers for sentence in self.send(answer)]

    def _new_ticket(self, name):
        self._tickets[len(self._tickets)] = name
        return len(self._tickets) - 1

    def _backend(self, name):
        return max(n for n, (m, group) in self._backends.items() if name in (m, f"{m}@{group}"))
