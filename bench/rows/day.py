"""Simulated working days with loads of 20 to 120 s. bench/day.py has the workload.

No program runs here: our figures are the pure scheduler's, and llama-swap's are those of a model of
its queueing rule. Waiting is the mean of 20 days, and a longest wait is the longest of all of them.
"""

from bench.day import DAYS, FOUR_CARDS, Baseline, dealer, replay, with_high_chats, working_day
from bench.results import OURS, PEER, Line, Target
from bench.run import Run


def measure(run: Run) -> list[Line]:
    lines, count = [], run.size(DAYS, quick=1)
    cases = [("quiet day", 1.5, list), ("busy day", 4, list)]
    cases += [("busy day with chats `high`", 4, with_high_chats)]
    for label, tasks_per_hour, ranked in cases:
        days = [ranked(working_day(run.seed * DAYS + n, tasks_per_hour)) for n in range(count)]
        minutes, longest, in_chats = {}, {}, {}
        for name, scheduler in (OURS, dealer), (PEER, Baseline):
            waits = [wait for day in days for wait in replay(FOUR_CARDS, day, scheduler)[0]]
            minutes[name] = [sum(seconds for _, seconds in waits) / count / 60]
            longest[name] = [max(seconds for _, seconds in waits)]
            in_chats[name] = [max((seconds for task, seconds in waits if task.is_chat), default=0)]
        lines += [
            Line(f"Simulated {label}: total waiting", "min", minutes, [Target(0.5, PEER)]),
            Line("Longest wait", "s", longest),
            Line("Longest wait in a chat", "s", in_chats),
        ]
    return lines
