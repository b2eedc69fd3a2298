"""Lets a test hold a conversation with the scheduler, by model and request names."""

import math

from proxy.records import Reason
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import ModelSpec, Placement, Policy


def spec(name, groups, **settings):
    """`groups` is like "01 23": two groups of two cards, each named after its cards."""
    placements = tuple(Placement(group, tuple(group)) for group in groups.split(" "))
    return ModelSpec(name, placements, **settings)


class Rig:
    """Commands come back as short sentences. Inspections pass, unless `broken` names the model."""

    def __init__(self, policy=None, card_size=32, **models):
        self.scheduler = Scheduler()
        self.now = 0.0
        self.broken = set()
        self.messages = {}
        self._policy = policy or Policy()
        self._sizes = dict.fromkeys("0123", card_size)
        self._tickets = {}
        self._launches = {}
        self._wake = math.inf
        self.configure(**models)

    def configure(self, **models):
        specs = {
            name: spec(name, m) if isinstance(m, str) else spec(name, m[0], **m[1])
            for name, m in models.items()
        }
        return self.send(events.Configured(specs, self._sizes, self._policy))

    def request(self, name, model, conversation=None, reason=Reason.REQUEST):
        self._tickets[len(self._tickets)] = name
        return self.send(events.Requested(len(self._tickets) - 1, model, reason, conversation))

    def release(self, name):
        return self.send(events.Released(max(t for t, n in self._tickets.items() if n == name)))

    def ready(self, model, after=10):
        assert self.wait(after) == []
        return self.send(events.Ready(self._launch(model)))

    def fail(self, model, message="it broke"):
        return self.send(events.Failed(self._launch(model), message))

    def stopped(self, model):
        return self.send(events.Stopped(self._launch(model)))

    def load(self, model, seconds=10):
        """Brings a model onto free cards, as a preload does."""
        assert self.request("warm", model, reason=Reason.PRELOAD)[0].startswith("launch")
        assert self.ready(model, seconds) == ["grant warm"]
        assert self.release("warm") == []

    def wait(self, seconds):
        end, said = self.now + seconds, []
        while self._wake <= end:
            self.now, self._wake = self._wake, math.inf
            said += self.send(events.Woke())
        self.now = end
        return said

    def send(self, event):
        said = []
        for command in self.scheduler.handle(event, self.now):
            match command:
                case commands.Grant(ticket, launch):
                    model, group = self._launches[launch]
                    copies = self.scheduler.model_view(model, self.now).backends
                    said.append(
                        f"grant {self._tickets[ticket]}" + f" on {group}" * (len(copies) > 1)
                    )
                case commands.Refuse(ticket, refusal, message):
                    self.messages[self._tickets[ticket]] = message
                    said.append(f"refuse {self._tickets[ticket]}: {refusal.name.lower()}")
                case commands.Launch(launch, model, group):
                    self._launches[launch] = model, group
                    said.append(f"launch {model} on {group}")
                case commands.Evict(launch, reason):
                    said.append(f"evict {self._launches[launch][0]}: {reason}")
                case commands.Inspect(model, group):
                    missing = {model, f"{model}@{group}"} & self.broken
                    said += self.send(
                        events.Inspected(model, group, "missing" if missing else None)
                    )
                case commands.Wake(at):
                    self._wake = at
        return said

    def _launch(self, name):
        return max(n for n, (m, group) in self._launches.items() if name in (m, f"{m}@{group}"))
