"""The scheduler's work grows no faster than its queue. Work is counted in function calls."""

import sys

import pytest

from proxy.records import Reason
from proxy.scheduler import commands, events
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import ModelSpec, Placement, Spread

EVENT_SPACING = 0.0002  # about as fast as the proxy can take requests


class Driver:
    """Sends events in quick succession, and the timer's and the inspections' answers too."""

    def __init__(self, specs, card_sizes=None):
        self.scheduler, self.now, self.wake = Scheduler(), 0.0, float("inf")
        self.launches, self.grants = [], []
        self.send(events.Configured({spec.name: spec for spec in specs}, card_sizes or {}))

    def send(self, event):
        self.now += EVENT_SPACING
        answers = []
        for command in self.scheduler.handle(event, self.now):
            match command:
                case commands.Wake(at):
                    self.wake = at
                case commands.Launch():
                    self.launches.append(command)
                case commands.Grant(ticket):
                    self.grants.append(ticket)
                case commands.Inspect(model, group):
                    answers.append(events.Inspected(model, group))
        if self.wake <= self.now:
            self.wake = float("inf")
            answers.append(events.Woke())
        for answer in answers:
            self.send(answer)


def crowd(models, automatic=False):
    """Ten requests for each of many models wait behind a busy one, and then all hang up."""
    cards = tuple(f"card{n}" for n in range(16 if automatic else 1))
    busy = ModelSpec("busy", (Placement("", cards),))
    if automatic:
        spreads = [(Spread(cards, (n + 1,) * (n % 8 + 1)),) for n in range(models)]
        others = [ModelSpec(f"{n}", (), spreads=s, shares=True) for n, s in enumerate(spreads)]
    else:
        others = [ModelSpec(f"{n}", busy.placements) for n in range(models)]
    driver = Driver([busy, *others], dict.fromkeys(cards, 10_000))
    driver.send(events.Requested(0, "busy"))
    driver.send(events.Ready(1))
    tickets = range(1, 10 * models + 1)
    for ticket in tickets:
        driver.send(events.Requested(ticket, f"{ticket % models}", needs_slot=True))
    for ticket in tickets:
        driver.send(events.Released(ticket))
    assert driver.grants == [0]


def automatic_crowd(models):
    crowd(models, automatic=True)


def url_models(count):
    """All are preloaded at the start, and each has a ttl."""
    driver = Driver([ModelSpec(f"{n}", (Placement("", ()),), ttl=600) for n in range(count)])
    for n in range(count):
        driver.send(events.Requested(n, f"{n}", Reason.PRELOAD))
    for n in range(count):
        driver.send(events.Ready(n + 1))
        driver.send(events.Released(n))
    assert len(driver.grants) == count


def batch(tens):
    """Many requests go through one slot."""
    driver = Driver([ModelSpec("m", (Placement("", ("0",)),))])
    for n in range(10 * tens):
        driver.send(events.Requested(n, "m", needs_slot=True))
    driver.send(events.Ready(1, slots=1))
    for n in range(10 * tens):
        driver.send(events.Released(n))
    assert len(driver.grants) == 10 * tens


def calls_in(work):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("job", [crowd, automatic_crowd, url_models, batch])
def test_four_times_the_queue_is_no_more_than_five_times_the_work(job):
    assert calls_in(lambda: job(200)) < 5 * calls_in(lambda: job(50))


def test_choosing_half_of_many_cards_does_not_try_every_combination():
    def place(count):
        cards = tuple(f"card{n}" for n in range(count))
        owners = [ModelSpec(card, (Placement("", (card,)),)) for card in cards]
        new = ModelSpec("new", (), spreads=(Spread(cards, (1,) * (count // 2)),))
        driver = Driver([*owners, new])
        for n, card in enumerate(cards):
            driver.send(events.Requested(n, card))
        driver.now += 1
        driver.send(events.Woke())
        assert len(driver.scheduler.forecast("new", driver.now).evicts) == count // 2
        return calls_in(lambda: driver.scheduler.forecast("new", driver.now))

    assert place(16) < 5 * place(8)
