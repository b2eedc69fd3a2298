"""A working day on a four-card server, replayed through the pure scheduler without sleeping.

Three models load in 20 s (one card), 35 s (two cards) and 120 s (all four). Through eight hours,
tasks begin at random times: an agent's run of 10 to 40 steps, sometimes with parallel subagents,
or a chat whose answers are each followed by a web UI's two quick requests. Every client waits for
its reply and pauses before it asks again. Waiting is the time from a request to its grant.

The baseline does what llama-swap does, without any overhead of its own: a request for a loaded
model is served at once, other requests wait in order of arrival, and a swap begins as soon as its
victims have no reply in progress. Models on disjoint cards run side by side. Replies take equally
long under both, which leaves out what carrying the KV cache saves.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, replace

from proxy.records import Priority, Reason
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import ModelSpec, Placement

DAYS = 20


@dataclass(frozen=True)
class Server:
    """The simulated models. Each character of a model's `cards` is one card."""

    cards: dict[str, str]
    load_seconds: dict[str, float]
    stop_seconds: float


FOUR_CARDS = Server(
    cards={"gemma": "0", "qwen": "23", "deepseek": "0123"},
    load_seconds={"gemma": 20, "qwen": 35, "deepseek": 120},
    stop_seconds=2,
)


@dataclass
class Task:
    """One client's run of requests to one model."""

    start: float
    model: str
    steps: list[tuple[float, float]]  # the reply's length, then the client's pause
    is_chat: bool
    priority: Priority = Priority.NORMAL


def working_day(seed: int, tasks_per_hour: float = 4) -> list[Task]:
    rng, tasks, start = random.Random(seed), [], 0.0
    while (start := start + rng.expovariate(tasks_per_hour / 3600)) < 8 * 3600:
        model = rng.choice(list(FOUR_CARDS.cards))
        if rng.random() < 0.4:
            steps = []
            for _ in range(rng.randint(2, 8)):
                steps += [(rng.uniform(10, 40), 0.1), (2, 0.1), (2, rng.lognormvariate(4, 0.7))]
            tasks.append(Task(start, model, steps, is_chat=True))
            continue
        for _ in range(rng.choice([1, 1, 1, 3])):
            count = rng.randint(10, 40)
            steps = [
                (rng.lognormvariate(2.2, 0.7), rng.lognormvariate(0.5, 1.3)) for _ in range(count)
            ]
            tasks.append(Task(start, model, steps, is_chat=False))
    return tasks


class Baseline:
    """Serves loaded models at once, and swaps in order of arrival. It stands in for a Scheduler."""

    def __init__(self, server: Server) -> None:
        self.names = list(server.cards)  # a model's index serves as its backend's id
        self.rivals = {
            model: {m for m, c in server.cards.items() if m != model and set(c) & set(cards)}
            for model, cards in server.cards.items()
        }
        self.queue: dict[int, str] = {}
        self.running: dict[int, str] = {}
        self.phases: dict[str, str] = {}

    def handle(self, event, now):
        match event:
            case events.Requested(ticket, model):
                self.queue[ticket] = model
            case events.Released(ticket):
                del self.running[ticket]
            case events.Ready(backend):
                self.phases[self.names[backend]] = "ready"
            case events.Stopped(backend):
                del self.phases[self.names[backend]]
        issued, ahead = [], set()
        for ticket, model in list(self.queue.items()):
            if self.phases.get(model) == "ready":
                self.running[ticket] = self.queue.pop(ticket)
                issued.append(commands.Grant(ticket, self.names.index(model), commands.Waited()))
        for model in dict.fromkeys(self.queue.values()):
            if not self.rivals[model] & ahead:
                issued += self.swap_to(model)
            ahead.add(model)
        return issued

    def swap_to(self, model):
        victims = sorted(self.rivals[model] & set(self.phases))
        if model in self.phases or any(victim in self.running.values() for victim in victims):
            return []
        if not victims:
            self.phases[model] = "loading"
            return [commands.Launch(self.names.index(model), model, "", Reason.REQUEST)]
        idle = [victim for victim in victims if self.phases[victim] == "ready"]
        self.phases.update(dict.fromkeys(idle, "stopping"))
        return [commands.Evict(self.names.index(victim), Reason.CONFLICT) for victim in idle]


def dealer(server: Server) -> Scheduler:
    scheduler = Scheduler()
    specs = {name: ModelSpec(name, (Placement("", tuple(c)),)) for name, c in server.cards.items()}
    scheduler.handle(events.Configured(specs), 0)
    return scheduler


def with_high_chats(tasks: list[Task]) -> list[Task]:
    return [replace(task, priority=Priority.HIGH) if task.is_chat else task for task in tasks]


def replay(server: Server, tasks: list[Task], make) -> tuple[list[tuple[Task, float]], int]:
    """Return each request's wait under the scheduler `make(server)`, and the number of loads."""
    scheduler = make(server)
    order, agenda, asked, waits, loads = itertools.count(), [], {}, [], 0

    def at(time, what):
        heapq.heappush(agenda, (time, next(order), what))

    for task in tasks:
        at(task.start, (task, 0))
    while agenda:
        now, _, event = heapq.heappop(agenda)
        if isinstance(event, tuple):
            ticket = next(order)
            asked[ticket] = (*event, now)
            event = events.Requested(ticket, event[0].model, priority=event[0].priority)
        for command in scheduler.handle(event, now):
            match command:
                case commands.Grant(ticket):
                    task, step, since = asked.pop(ticket)
                    reply, pause = task.steps[step]
                    waits.append((task, now - since))
                    at(now + reply, events.Released(ticket))
                    if step + 1 < len(task.steps):
                        at(now + reply + pause, (task, step + 1))
                case commands.Launch(backend, model):
                    loads += 1
                    at(now + server.load_seconds[model], events.Ready(backend))
                case commands.Evict(backend):
                    at(now + server.stop_seconds, events.Stopped(backend))
                case commands.Inspect(model, group):
                    at(now, events.Inspected(model, group))
                case commands.Wake(time):
                    at(time, events.Woke())
    if len(waits) != sum(len(task.steps) for task in tasks):
        raise RuntimeError("a request was never served")
    return waits, loads
